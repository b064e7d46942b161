"""Reference models, with their input, parameters, and matmul FLOPs without and with backward."""

import torch
import transformers
from torch import nn


def tokens(length):
    return torch.zeros(1, length, dtype=torch.long)


REFERENCE = {
    "GPT-2": (
        lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)),
        lambda: tokens(128),
        (124_439_808, 32_228_179_968, 96_684_539_904),
    ),
    "ResNet-50": (
        lambda: transformers.ResNetForImageClassification(
            transformers.ResNetConfig(num_labels=1000)
        ),
        lambda: torch.randn(1, 3, 224, 224),
        (25_557_032, 8_178_368_512, 24_299_077_632),
    ),
    "LSTM": (
        lambda: nn.LSTM(128, 256, 2, batch_first=True),
        lambda: torch.randn(4, 64, 128),
        (921_600, 469_762_048, 1_337_982_976),
    ),
    "TransformerEncoder": (
        lambda: nn.TransformerEncoder(
            nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True), 4
        ),
        lambda: torch.randn(2, 128, 256),
        (3_159_040, 1_744_830_464, 5_133_828_096),
    ),
    "Llama 7B": (
        lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig()),
        lambda: tokens(2048),
        (6_738_415_616, 29_261_612_187_648, 87_784_836_562_944),
    ),
}


def small_gpt2():
    config = transformers.GPT2Config(
        vocab_size=999, n_embd=64, n_layer=2, n_head=2, use_cache=False
    )
    return transformers.GPT2LMHeadModel(config).eval()


class Running(nn.Module):
    """A module whose forward is a function of itself and its input."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.randn(8, 8))
        self.register_buffer("table", torch.randn(8, 8))
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def blocks(count, width=32):
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(count)
        )
    )


@torch.library.custom_op("gradkeel_test::gram", mutates_args=())
def gram(x: torch.Tensor, times: int) -> torch.Tensor:
    return x @ x.T * times
