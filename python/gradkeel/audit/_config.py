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
    """What an audit tries.

    Attributes:
        dtypes: Some of float64, float32, bfloat16 and float16.
        shapes: Those to try besides the example's: tuples, ``"broadcast"``, and ``"blocks"`` for
            sizes of several blocks of a kernel.
        check_numerical: Compare the values with finite differences.
        second_order: Check the gradient's own gradient. False declares it absent.
        tolerance: The relative error that is allowed in float64. Other types allow at least this.
        seed: For the values that are drawn, and for the function's own random numbers.
        skip: The cases that the function is not meant for: some of ``"repeated_indices"``,
            ``"small_values"``, ``"ties"``, ``"autocast"`` and ``"shared_state"``.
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
