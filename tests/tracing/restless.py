import copy
import random

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Restless(nn.Module):
    """It changes whatever a forward pass can, and draws from every generator."""

    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(3), nn.Dropout()
        self.table = nn.Embedding(6, 3, max_norm=0.1)
        self.layer = nn.utils.spectral_norm(nn.Linear(3, 3))
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("large", torch.zeros(2 << 20))
        self.register_buffer("grown", torch.zeros(0))
        self.calls = 0

    def forward(self, x):
        self.total, self.calls = self.total + 1, self.calls + 1
        self.large.data[5:9] += 1
        self.grown.resize_(2).fill_(self.calls)
        noise = random.random() + np.random.rand()
        x = checkpoint(self.layer, x + self.table(torch.arange(6)), use_reentrant=True)
        return self.drop(self.norm(x * noise))


def everything(model, *others):
    grads = [tensor.grad for tensor in (*model.parameters(), *others)]
    random_state = torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1]
    return copy.deepcopy([model.state_dict(), model.calls, grads, random_state])
