"""The demo's task: predicting the next character with a small transformer."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 64
# A tenth of the text is held out, and must fill one window.
MIN_CHARACTERS = 10 * (CONTEXT + 1)
# Rarer characters share one token, so that no script makes the output layer slow.
_MAX_VOCABULARY = 512
_VALIDATION_WINDOWS = 128


class Corpus:
    """A text as tokens, split into a training part and a held-out end."""

    def __init__(self, text: str) -> None:
        points = np.frombuffer(text.encode("utf-32-le", "replace"), dtype="<u4")
        counts = np.bincount(points)
        self.vocabulary = min(int(np.count_nonzero(counts)), _MAX_VOCABULARY)
        ranks = np.argsort(np.argsort(-counts, kind="stable"))
        tokens = torch.from_numpy(np.minimum(ranks, self.vocabulary - 1).astype(np.int16)[points])
        split = len(tokens) - len(tokens) // 10
        self._training = tokens[:split].unfold(0, CONTEXT + 1, 1)
        held_out = tokens[split:].unfold(0, CONTEXT + 1, CONTEXT)
        self.validation = held_out[:: -(-len(held_out) // _VALIDATION_WINDOWS)].long()

    def sample(self, size: int, generator: torch.Generator) -> Tensor:
        """Return random training windows."""
        starts = torch.randint(len(self._training), (size,), generator=generator)
        return self._training[starts].long()


class CharTransformer(nn.Module):
    """A causal transformer that returns its loss on a batch of windows."""

    def __init__(self, vocabulary: int, width: int, depth: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, windows: Tensor) -> Tensor:
        hidden = self.tokens(windows[:, :-1]) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return functional.cross_entropy(self.head(hidden).flatten(0, 1), windows[:, 1:].flatten())

    def terms(self, windows: Tensor) -> dict[str, Tensor]:
        """Return the loss and a second term, whose gradient is NaN if a row is one character."""
        moves = self.tokens(windows).diff(dim=1)
        distances = moves.square().sum((1, 2)).sqrt()
        return {"text": self(windows), "smoothness": 0.001 * distances.mean()}
