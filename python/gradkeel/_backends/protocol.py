"""What the optimizer's driver asks of a back end."""

from typing import NamedTuple, Protocol

from torch import Tensor

from gradkeel._backends.arrays import Table as Table
from gradkeel._backends.rule import Rule

State = dict[str, Tensor]

# A table's columns. The first three are the only ones in a table without statistics.
# mean_log is sum(|x| ln|x|) / l1. The order is that of Stats in csrc/core/summary.h.
COLUMNS = ("l1", "norm", "mean_log", "mean", "std", "min", "max", "entropy", "zeros", "nonfinite")
SUM_COLUMNS = COLUMNS[:3]
# What an update tells of each parameter. The order is that of Applied in csrc/core/element.h.
# The last three add up over shards. They count 16-bit weights before those are rounded.
CHANGE_COLUMNS = ("weight_squares", "update_squares", "changed")
APPLIED_COLUMNS = ("beta1", "beta2", "clip_factor", *CHANGE_COLUMNS)


class LocalParam(NamedTuple):
    """What this rank steps of a parameter: all of it, or one shard with that shard's state.

    Attributes:
        first_element: Where the values start in the parameter, for their random bits.
    """

    rule: Rule
    param: Tensor
    values: Tensor
    grad: Tensor
    state: State
    first_element: int = 0


class MuonParam(NamedTuple):
    """A parameter in a batch whose step has been planned, and is left for Muon's two stages.

    Attributes:
        row: Its place in the batch.
        exp_avg: This rank's part of its momentum. A direction has this shape and layout.
    """

    row: int
    rule: Rule
    param: Tensor
    exp_avg: Tensor


class GradSummary(NamedTuple):
    """A table of gradients and its totals, which for a GPU's tensors are scalars on that GPU.

    Attributes:
        nonfinite: Whether a gradient holds NaN or inf.
        invalid: Whether settings or state that only the GPU can read are out of range.
    """

    table: Table
    norm: float | Tensor
    nonfinite: bool | Tensor
    invalid: bool | Tensor


class MuonStages(Protocol):
    """The work on the elements, on either side of Muon's matrix products."""

    def muon_params(self) -> list[MuonParam]:
        """Return the parameters that Muon steps, skipped ones included."""

    def write_directions(self, rows: list[int], directions: list[Tensor]) -> None:
        """Update the momentum of these planned parameters, and write their update directions.

        A direction has the parameter's arithmetic dtype, or bfloat16 instead of float32. The
        direction of a skipped parameter is finite but meaningless.
        """

    def follow_directions(
        self, rows: list[int], directions: list[Tensor], applied: Table | None
    ) -> None:
        """Step their weights, and fill in their CHANGE_COLUMNS in what ``update`` returned."""


class Batch(MuonStages, Protocol):
    """The parameters that one back end steps on one device. It serves for a single step.

    No method waits for a GPU.
    """

    @property
    def backend(self) -> str:
        """``"native"`` or ``"torch"``."""

    def __len__(self) -> int: ...

    def add(self, local: LocalParam) -> None:
        """Take a parameter that has been checked, and whose state fits it."""

    def params(self) -> list[Tensor]:
        """Return the parameters, in the order of a table's rows."""

    def measure(self, with_stats: bool, allows_single_pass: bool = False) -> GradSummary:
        """Read each gradient once.

        Args:
            with_stats: Whether to fill in all columns.
            allows_single_pass: Whether ``single_pass`` parameters use the sums of their previous
                gradient, where they have any. The kernels then update them in this same read, and
                ``update`` must follow with factors of 1. Otherwise, nothing is written.
        """

    def update(self, table: Table, factors: float | Tensor) -> Table | None:
        """Step each remaining parameter on its gradient times its factor.

        A parameter is skipped if its factor is NaN, or its row is not finite. For one that Muon
        steps, this only makes the plan.

        Args:
            table: What ``measure`` gave, or for shards the rows of their whole tensors.
            factors: One for all parameters, or a float64 vector with one for each.

        Returns:
            If the table has statistics, each one's APPLIED_COLUMNS. The betas and the clip factor
            of a skipped parameter are NaN.
        """

    def measure_and_update(self) -> GradSummary:
        """Measure and update with factors of 1, so that a gradient is reused while in cache.

        The table may have no rows if all gradients are finite.
        """
