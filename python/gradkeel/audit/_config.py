"""AuditConfig."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

import torch

from gradkeel._arguments import check_count, check_flag

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
BROADCAST: Final = "broadcast"
BLOCKS: Final = "blocks"
_SKIPPABLE = ("repeated_indices", "small_values", "ties", "autocast", "shared_state")


@dataclass(frozen=True, kw_only=True)
class AuditConfig:
    """The settings of a function audit: which cases it runs, and how strict it is.

    Attributes:
        dtypes: The dtypes to test, from float64, float32, bfloat16 and float16.
        shapes: The input shapes to test besides the example's. Each is a tuple of sizes,
            ``"broadcast"`` for inputs that broadcast against each other, or ``"blocks"`` for sizes
            large enough to span several blocks of a kernel.
        check_numerical: If True, compare the gradients with finite differences.
        second_order: If True, also check double backward. Set it to False if the function is not
            meant to support double backward.
        tolerance: The relative error allowed in float64. Other dtypes allow this much too, but at
            least 1e-3 in float32, 1e-2 in float16 and 4e-2 in bfloat16.
        seed: The seed for the test values, and for any random numbers that the function draws.
        skip: The special cases to leave out because the function is not meant to handle them, from
            ``"repeated_indices"``, ``"small_values"``, ``"ties"``, ``"autocast"`` and
            ``"shared_state"``.
    """

    dtypes: Sequence[torch.dtype] = DTYPES
    shapes: Sequence[Sequence[int] | str] = ((2, 3), (4, 5, 6), (1, 10), (), BROADCAST, BLOCKS)
    check_numerical: bool = True
    second_order: bool = True
    tolerance: float = 1e-4
    seed: int = 0
    skip: Sequence[str] = ()

    def __post_init__(self) -> None:
        given = self.dtypes if isinstance(self.dtypes, list | tuple) else []
        dtypes = [vars(torch).get(x, x) if isinstance(x, str) else x for x in given]
        if not dtypes or any(dtype not in DTYPES for dtype in dtypes):
            raise ValueError(f"dtypes must be a list of some of {DTYPES}; got {self.dtypes!r}")
        if not (isinstance(self.shapes, list | tuple) and all(map(_is_shape, self.shapes))):
            raise ValueError(
                f"shapes must be a list of tuples of sizes, {BROADCAST!r} or {BLOCKS!r}; "
                f"got {self.shapes!r}"
            )
        if not (isinstance(self.skip, list | tuple) and all(x in _SKIPPABLE for x in self.skip)):
            raise ValueError(f"skip must be a list of some of {_SKIPPABLE}; got {self.skip!r}")
        check_flag("check_numerical", self.check_numerical)
        check_flag("second_order", self.second_order)
        if not (isinstance(self.tolerance, numbers.Real) and 0 < float(self.tolerance) < 1):
            raise ValueError(f"tolerance must be a number between 0 and 1; got {self.tolerance!r}")
        check_count("seed", self.seed, 0, 2**32 - 1)
        shapes = (shape if isinstance(shape, str) else tuple(shape) for shape in self.shapes)
        object.__setattr__(self, "dtypes", tuple(dtype for dtype in DTYPES if dtype in dtypes))
        object.__setattr__(self, "shapes", tuple(shapes))
        object.__setattr__(self, "skip", tuple(self.skip))


Config = AuditConfig | Mapping[str, Any] | None


def _is_shape(shape: object) -> bool:
    if isinstance(shape, list | tuple):
        return all(isinstance(size, int) and size >= 0 for size in shape)
    return isinstance(shape, str) and shape in (BROADCAST, BLOCKS)
