"""Torch's common operations, with samples inside their domains. No verdict is stored here."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradkeel.audit._catalogs.operations import Operation


def _real(*shape: int) -> Tensor:
    return torch.randn(shape or (3, 4))


def _within(low: float, high: float) -> Tensor:
    return torch.empty(3, 4).uniform_(low, high)


def _flags() -> Tensor:
    return _real() > 0


def _invertible() -> Tensor:
    return _real(3, 3) / 3 + 2 * torch.eye(3)


_positive = partial(_within, 0.5, 2)
_probabilities = partial(_within, 0.1, 0.9)
_labels = partial(torch.randint, 3, (3,))

# By category: the names of functions, and the arguments for each of them.
_TABLE: dict[str, dict[str, Callable[[], tuple[Any, ...]]]] = {
    "elementwise": {
        "neg abs exp expm1 sin cos atan sinh cosh asinh erf square": lambda: (_real(),),
        "sign floor ceil round": lambda: (_real(),),
        "log log2 log10 log1p sqrt rsqrt reciprocal lgamma": lambda: (_positive(),),
        "tan asin acos atanh": lambda: (_within(-0.8, 0.8),),
        "acosh": lambda: (_within(1.5, 3),),
        "add sub mul maximum minimum atan2 hypot logaddexp": lambda: (_real(), _real()),
        "div remainder": lambda: (_real(), _positive()),
        "pow": lambda: (_positive(), _real()),
        "clamp": lambda: (_real(), -0.5, 0.5),
        "lerp": lambda: (_real(), _real(), _probabilities()),
        "where": lambda: (_flags(), _real(), _real()),
    },
    "matrix": {
        "matmul mm": lambda: (_real(), _real(4, 2)),
        "bmm": lambda: (_real(2, 3, 4), _real(2, 4, 2)),
        "addmm": lambda: (_real(2), _real(), _real(4, 2)),
        "mv": lambda: (_real(), _real(4)),
        "dot outer": lambda: (_real(4), _real(4)),
        "einsum": lambda: ("ij,jk->ik", _real(), _real(4, 2)),
        "linear": lambda: (_real(), _real(2, 4), _real(2)),
        "conv1d": lambda: (_real(2, 3, 5), _real(2, 3, 2), _real(2)),
        "conv2d": lambda: (_real(1, 2, 4, 4), _real(3, 2, 2, 2), _real(3)),
        "scaled_dot_product_attention": lambda: tuple(_real(1, 2, 3, 4) for _ in range(3)),
        "inverse det trace": lambda: (_invertible(),),
    },
    "reduction": {
        "sum mean max min median var std norm": lambda: (_real(),),
        "prod": lambda: (_positive(),),
        "logsumexp cumsum amax amin argmax argmin": lambda: (_real(), -1),
    },
    "shape": {
        "reshape": lambda: (_real(), (-1,)),
        "transpose": lambda: (_real(), 0, -1),
        "permute": lambda: (_real(), (1, 0)),
        "flatten squeeze t": lambda: (_real(3, 1),),
        "unsqueeze": lambda: (_real(), 0),
        "flip": lambda: (_real(), (0,)),
        "roll": lambda: (_real(), 1),
        "view expand": lambda: (_real(1, 4), (-1, 4)),
        "repeat": lambda: (_real(), (2, 1, 1)),
        "narrow": lambda: (_real(), -1, 1, 2),
        "index_select": lambda: (_real(), 0, _labels()),
        "gather": lambda: (_real(), -1, torch.randint(3, (3, 4))),
    },
    "concatenation": {
        "cat concat stack hstack vstack": lambda: ([_real(), _real()],),
        "split chunk": lambda: (_real(), 2),
        "unbind": lambda: (_real(),),
    },
    "comparison": {"eq ne lt le gt ge isclose": lambda: (_real(), _real())},
    "logical": {
        "logical_and logical_or logical_xor": lambda: (_flags(), _flags()),
        "logical_not any all": lambda: (_flags(),),
    },
    "activation": {
        "relu relu6 leaky_relu elu selu gelu silu mish sigmoid logsigmoid tanh": lambda: (_real(),),
        "softplus softsign hardtanh hardswish hardsigmoid glu dropout": lambda: (_real(),),
        "softmax log_softmax": lambda: (_real(), -1),
    },
    "normalization": {
        "layer_norm": lambda: (_real(), (4,), _real(4), _real(4)),
        "rms_norm": lambda: (_real(), (4,), _real(4)),
        "group_norm": lambda: (_real(3, 4, 2), 2, _real(4), _real(4)),
        "batch_norm": lambda: (_real(5, 4), None, None, _real(4), _real(4), True),
        "instance_norm": lambda: (_real(2, 3, 5),),
        "normalize": lambda: (_real(),),
    },
    "loss": {
        "mse_loss l1_loss smooth_l1_loss huber_loss": lambda: (_real(), _real()),
        "cross_entropy nll_loss": lambda: (_real(), _labels()),
        "binary_cross_entropy": lambda: (_probabilities(), _probabilities()),
        "binary_cross_entropy_with_logits kl_div": lambda: (_real(), _probabilities()),
    },
}


def built_in_operations() -> Iterator[Operation]:
    for category, rows in _TABLE.items():
        is_layer = category in ("activation", "normalization", "loss")
        homes = (functional, torch) if is_layer else (torch, functional, Tensor)
        for names, arguments in rows.items():
            for name in names.split():
                fn = next(getattr(home, name) for home in homes if hasattr(home, name))
                yield Operation(name, category, fn, partial(_one_sample, arguments))


def _one_sample(arguments: Callable[[], tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    return [arguments()]
