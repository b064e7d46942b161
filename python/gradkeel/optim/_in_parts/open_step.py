"""A step that is taken in several calls, and counted once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gradkeel._backends import GradSummary, Table
from gradkeel._compat.wrappers import Peers
from gradkeel.optim._driver import StepResult, run_step, totals_of
from gradkeel.optim._observers import Observer
from gradkeel.optim._router import Batches
from gradkeel.optim._settings import Policy

_NO_ROWS = np.empty((0, 0))


@dataclass
class _Rows:
    """What was found on the host, or on one GPU. Unlike a batch, it keeps no gradient alive."""

    owners: list[Tensor] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    applied: list[Table] = field(default_factory=list)

    def params(self) -> list[Tensor]:
        return self.owners


class OpenStep:
    """The parts of one step so far.

    Attributes:
        observers: The observers that want this step.
        stepped: The parameters that the backward pass has stepped, by id.
        failure: What to tell the user, if that pass was cut short.
    """

    def __init__(self, observers: Sequence[Observer]) -> None:
        self.observers = [observer for observer in observers if observer.wants_step()]
        self.stepped: dict[int, Tensor] = {}
        self.failure: str | None = None
        self.is_closed = False
        self._factor: float | Tensor = 1.0
        self._backends: set[str | None] = set()
        self._totals: list[GradSummary] = []
        self._rows: dict[torch.device | None, _Rows] = defaultdict(_Rows)

    def take(
        self,
        batches: Batches,
        policy: Policy,
        whole_norm: Tensor | None = None,
        originals: Mapping[int, Tensor] | None = None,
    ) -> None:
        """Step some parameters, as ``run_step`` does.

        ``originals`` has the model's own parameters, by the ids of any stand-ins in the batches.
        """
        result = run_step(batches, policy, None, bool(self.observers), whole_norm)
        self._backends.add(result.backend)
        self._factor = result.factor
        self._totals.append(GradSummary(_NO_ROWS, result.norm, result.nonfinite, result.invalid))
        for index, (table, *_) in enumerate(result.summaries):
            if not len(table):
                continue
            rows = self._rows[table.device if isinstance(table, Tensor) else None]
            params = result.batches[index].params()
            rows.owners += [originals[id(param)] for param in params] if originals else params
            rows.tables.append(table)
            if result.applied and (applied := result.applied[index]) is not None:
                rows.applied.append(applied)

    def close(self, partition_peers: Peers | None) -> StepResult:
        """Combine the parts into the result of one step. ``take`` must have been called."""
        self.is_closed = True
        backends, rows = self._backends - {None}, list(self._rows.values())
        totals = norm, nonfinite, invalid = totals_of(self._totals, partition_peers)
        return StepResult(
            "mixed" if len(backends) > 1 else next(iter(backends), None),
            rows,
            [GradSummary(_joined(each.tables), *totals) for each in rows],
            [_joined(each.applied) if each.applied else None for each in rows],
            norm,
            nonfinite,
            invalid,
            self._factor,
        )


def _joined(tables: list[Table]) -> Table:
    if on_gpu := [table for table in tables if isinstance(table, Tensor)]:
        return torch.cat(on_gpu)
    return np.concatenate(tables)
