"""An optimizer as it is named on the command line, such as ``sgd:momentum=0.9``."""

import argparse
import ast
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gradkeel.optim import BGEAdam

_KINDS: dict[str, Any] = {
    name.lower(): kind
    for name, kind in [*vars(torch.optim).items(), ("BGEAdam", BGEAdam)]
    if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
}


def read_optimizer(text: str) -> Callable[[nn.Module], Optimizer]:
    """Return a function that builds the optimizer for a model. "muon" is ``BGEAdam.with_muon``."""
    given, _, rest = text.partition(":")
    name = re.sub(r"[\s_-]", "", given.rpartition(".")[2].lower())
    if name not in _KINDS:
        raise argparse.ArgumentTypeError(
            f"unknown optimizer {given!r}. Choose from {', '.join(sorted(_KINDS))}"
        )
    settings: dict[str, Any] = {}
    for setting in filter(str.strip, re.split(r",(?=\s*\w+\s*=)", rest)):
        key, equals, value = (part.strip() for part in setting.partition("="))
        if not equals:
            raise argparse.ArgumentTypeError(
                f"the optimizer setting {setting!r} must be KEY=VALUE, such as state_bits=8"
            )
        settings[key] = _read_value(value)
    if name == "muon":
        return functools.partial(BGEAdam.with_muon, **settings)
    return lambda model: _KINDS[name](model.parameters(), **settings)


def _read_value(text: str) -> object:
    try:
        return ast.literal_eval(text.capitalize() if text.isalpha() else text)
    except (ValueError, SyntaxError):
        return text
