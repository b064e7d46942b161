import inspect
import math

import torch
from torch import nn
from torch.nn import functional as F

from gradkeel import LossDebugger

INF, NAN = math.inf, math.nan
BEHIND_SIDE = ("trunk.weight", "trunk.bias", "side.weight", "side.bias")


class Heads(nn.Module):
    """A trunk with one head for a healthy term, and one for a suspect."""

    def __init__(self):
        super().__init__()
        self.trunk, self.head, self.side = nn.Linear(4, 8), nn.Linear(8, 1), nn.Linear(8, 3)

    def forward(self, x):
        hidden = self.trunk(x).tanh()
        return self.head(hidden).squeeze(-1), self.side(hidden)


def with_suspect(suspect, model=None, x=None):
    """Return a model and its terms. ``suspect`` gets the side head's six rows of three."""
    model, y = Heads() if model is None else model, torch.randn(6)
    x = torch.randn(6, 4) if x is None else x

    def terms():
        prediction, z = model(x)
        return {"fit": F.mse_loss(prediction, y), "suspect": suspect(z)}

    return model, terms


def check(model, terms):
    return LossDebugger(model, verbose=False).check(terms)


def only_fault(suspect, model=None):
    (fault,) = check(*with_suspect(suspect, model)).faults
    assert fault.term == "suspect"
    return fault


def at_row(row, value, others=1.0, column=slice(None)):
    data = torch.full((6, 3), others)
    data[row, column] = value
    return data


def marked_line(function):
    """Return the number of the function's line that ends in ``# here``."""
    lines, first = inspect.getsourcelines(function)
    (index,) = (index for index, line in enumerate(lines) if line.rstrip().endswith("# here"))
    return first + index


def positive(z):
    return z.square() + 1


def zero_in_row_2(z):
    return positive(z) * at_row(2, 0.0)


def rooted(z):
    return zero_in_row_2(z).sqrt().mean()  # here
