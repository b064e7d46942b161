"""The back-end protocol in torch operations."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from gradkeel._backends.arrays import Array, join, namespace_of, take, vector_like
from gradkeel._backends.protocol import (
    CHANGE_COLUMNS,
    SUM_COLUMNS,
    GradSummary,
    LocalParam,
    MuonParam,
    Table,
)
from gradkeel._backends.rule import Plan, advance, exchange_sums, is_in_range
from gradkeel._backends.torch_ops.blocks import group_into_blocks, in_pieces
from gradkeel._backends.torch_ops.measure import measure_with_torch
from gradkeel._backends.torch_ops.update import (
    accumulate_momentum,
    descend,
    left_unchanged,
    moment_arithmetic,
    update_block,
)
from gradkeel._compat.tensors import copy_all, is_plain
from gradkeel._distributed import reduce_norm
from gradkeel._dry_run import is_dry_run

_SCALAR_KEYS = "step", "entropy_state", "previous_sums", "spike_state"


class TorchBatch:
    """The parameters that torch operations step.

    Args:
        gpu: The CUDA device that has them and their scalars. Without one, the scalars are on the
            host, which waits for the sums and works out each tensor's plan.
    """

    backend = "torch"

    def __init__(self, gpu: torch.device | None = None) -> None:
        self._gpu = gpu
        self._locals: list[LocalParam] = []
        self._turns: dict[int, int] = {}
        self._allows_single_pass = False
        # The rows of the parameters that share a rule and their types.
        self._runs: dict[Hashable, list[int]] = defaultdict(list)
        # By row, for the parameters that Muon steps and that the host does not know to be skipped.
        self._muon_plans: dict[int, Array] = {}

    def __len__(self) -> int:
        return len(self._locals)

    def add(self, local: LocalParam) -> None:
        # A parameter that is listed twice takes two steps, one after the other.
        turn = self._turns[id(local.param)] = self._turns.get(id(local.param), 0) + 1
        dtypes = local.values.dtype, local.state["exp_avg"].dtype
        self._runs[id(local.rule), dtypes, turn].append(len(self._locals))
        self._locals.append(local)

    def params(self) -> list[Tensor]:
        return [local.param for local in self._locals]

    def measure(self, with_stats: bool, allows_single_pass: bool = False) -> GradSummary:
        # Torch's operations cannot share a read, so update() follows the rule of a single pass.
        self._allows_single_pass = allows_single_pass
        table = measure_with_torch(
            [local.grad for local in self._locals], with_stats, bool(self._gpu)
        )
        if not isinstance(table, Tensor):
            l1, norms = table[:, :2].T.tolist()
            norm = math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)
            return GradSummary(table, norm, not all(map(math.isfinite, l1)), False)
        valid = [
            is_in_range(run[0].rule, *(_stacked(run, key) for key in _SCALAR_KEYS[:2]))
            for run in map(self._at, self._runs.values())
        ]
        nonfinite = ~table[:, 0].isfinite().all()
        return GradSummary(
            table, reduce_norm(table[:, 1], None), nonfinite, ~torch.cat(valid).all()
        )

    @np.errstate(all="ignore")
    def update(self, table: Table, factors: float | Tensor) -> Table | None:
        if not isinstance(factors, Tensor):
            each = vector_like(table, [factors] * len(self))
        elif self._gpu:
            each = factors.to(self._gpu).expand(len(self))
        else:
            each = factors.cpu().expand(len(self)).numpy()
        with _writing_to(self._locals):
            applied = [
                (rows, self._update_run(rows, take(table, rows), take(each, rows)))
                for rows in self._runs.values()
            ]
        return join(applied) if table.shape[1] > len(SUM_COLUMNS) else None

    def measure_and_update(self) -> GradSummary:
        summary = self.measure(with_stats=False, allows_single_pass=True)
        self.update(summary.table, 1.0)
        return summary

    def muon_params(self) -> list[MuonParam]:
        return [
            MuonParam(row, local.rule, local.param, local.state["exp_avg"])
            for row, local in enumerate(self._locals)
            if local.rule.is_muon
        ]

    def write_directions(self, rows: list[int], directions: list[Tensor]) -> None:
        with _writing_to(self._at(rows)):
            for row, direction in zip(rows, directions, strict=True):
                if row not in self._muon_plans:
                    direction.zero_()
                    continue
                for (piece,) in in_pieces([self._locals[row]._replace(values=direction)]):
                    accumulate_momentum(piece, self._muon_plans[row])

    def follow_directions(
        self, rows: list[int], directions: list[Tensor], applied: Table | None
    ) -> None:
        with _writing_to(self._at(rows)):
            for row, direction in zip(rows, directions, strict=True):
                if row not in self._muon_plans:
                    continue
                parts = [
                    descend(piece, self._muon_plans[row], applied is not None)
                    for (piece,) in in_pieces([self._locals[row]._replace(grad=direction)])
                ]
                if changes := [self._in_float64(part) for part in parts if part is not None]:
                    row_of = torch.as_tensor(applied, device=changes[0].device)[row]
                    row_of[-len(CHANGE_COLUMNS) :] = torch.cat(changes).sum(dim=0)

    def _at(self, rows: list[int]) -> list[LocalParam]:
        return [self._locals[row] for row in rows]

    def _update_run(self, places: list[int], table: Array, factors: Array) -> Array:
        """Step parameters that share a rule and a type. With statistics, return what it applied."""
        run = self._at(places)
        rule, with_stats = run[0].rule, table.shape[1] > len(SUM_COLUMNS)
        is_single_pass = rule.single_pass and self._allows_single_pass and not rule.spike_clip
        with self._scalars_of(run) as state:
            steps, scalars = state["step"], state["entropy_state"]
            if self._gpu:
                factors = torch.where(is_in_range(rule, steps, scalars), factors, torch.nan)
            sizes = vector_like(table, [local.param.numel() for local in run])
            if rule.single_pass:
                steering = exchange_sums(rule, state["previous_sums"], table, factors)
                table = steering if is_single_pass else table
            dtype, spikes = moment_arithmetic(run[0]), state.get("spike_state")
            plan = advance(rule, steps, scalars, table, sizes, factors, dtype, spikes)

        plans = namespace_of(plan.is_stepped).table(plan)
        # The host knows which parameters are skipped. A GPU runs their plans, which do nothing.
        rows = list(range(len(run))) if self._gpu else plans[:, 0].nonzero()[0].tolist()
        stepped = [run[row] for row in rows]
        # The parameter of a shard is a wrapper, and has a version counter of its own.
        torch.autograd.graph.increment_version([local.param for local in stepped])
        if rule.is_muon:
            self._muon_plans |= {places[row]: plans[row : row + 1] for row in rows}
            stepped = []
        changes: dict[int, Tensor] = {}
        for block in group_into_blocks([local.values for local in stepped], _kinds_of(stepped)):
            own_plans = take(plans, [rows[i] for i in block])
            for piece in in_pieces([stepped[i] for i in block]):
                if (part := update_block(piece, own_plans, is_single_pass, with_stats)) is not None:
                    for i, row in zip(block, self._in_float64(part), strict=True):
                        changes[rows[i]] = row + changes[rows[i]] if rows[i] in changes else row
        if not with_stats:
            return None
        for index in set(range(len(run))).difference(changes):
            changes[index] = self._in_float64(left_unchanged(run[index].values))
        return _applied_by(plan, torch.stack([changes[index] for index in range(len(run))]))

    def _in_float64(self, values: Tensor) -> Tensor:
        return (values if self._gpu else values.cpu()).double()

    @contextlib.contextmanager
    def _scalars_of(self, run: Sequence[LocalParam]) -> Iterator[dict[str, Array]]:
        """Yield the parameters' scalars by key, with a row for each parameter, to be changed."""
        first = {key: run[0].state[key] for key in _SCALAR_KEYS if key in run[0].state}
        is_float64 = first["entropy_state"].dtype == torch.float64
        # A dry run can undo only what torch's operations write.
        if len(run) == 1 and is_float64 and not (self._gpu or is_dry_run()):
            yield {key: tensor.numpy()[None] for key, tensor in first.items()}
            return
        stacks = {key: _stacked(run, key) for key in first}
        yield stacks if self._gpu else {key: stack.numpy() for key, stack in stacks.items()}
        for key, stack in stacks.items():
            copy_all([local.state[key] for local in run], stack.unbind())


def _writing_to(run: Sequence[LocalParam]) -> contextlib.AbstractContextManager[None]:
    # Only inference mode may write to parameters that were made in it.
    is_inference = any(local.values.is_inference() for local in run)
    return torch.inference_mode() if is_inference else torch.no_grad()


def _applied_by(plan: Plan, changes: Tensor) -> Array:
    xp = namespace_of(plan.is_stepped)
    columns = 1 - plan.one_minus_beta1, 1 - plan.one_minus_beta2, abs(plan.gain) * plan.prescale
    used = xp.table([xp.where(plan.is_stepped > 0, column, math.nan) for column in columns])
    if isinstance(used, Tensor):
        return torch.cat([used, changes], dim=1)
    return np.hstack([used, changes.numpy()])


def _stacked(run: Sequence[LocalParam], key: str) -> Tensor:
    return torch.stack([local.state[key] for local in run]).double()


def _kinds_of(run: Sequence[LocalParam]) -> list[Hashable]:
    """Return what parameters in one stack must share, or None for one to update in place."""
    if len(run) < 2:
        return []
    kinds: list[Hashable] = []
    extents = []
    for local in run:
        values = local.values
        is_ordinary = is_plain(values) and is_plain(local.grad) and not values.is_neg()
        kind = local.grad.dtype, local.first_element
        kinds.append(kind if is_ordinary and values.is_contiguous() else None)
        if kinds[-1]:
            extents.append((start := values.data_ptr(), start + values.nbytes))
    # Parameters that share memory must be stepped one after another, as torch's optimizers do.
    overlaps = any(later[0] < earlier[1] for earlier, later in itertools.pairwise(sorted(extents)))
    return [None] * len(run) if overlaps else kinds
