"""The losses that the user records. They wait here for the sample of their step."""

import numbers
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradkeel._compat.tensors import has_values
from gradkeel._distributed import whole
from gradkeel.monitor._arrays import Floats
from gradkeel.monitor.collect.sample import Inbox, Sample

LossLike = Tensor | float | Mapping[str, Tensor | float]

_TOTALS = "loss", "total", "total_loss"
# These bound the memory of a loop that records and never steps, and the width of the log.
_MAX_RECORDS, _MAX_TERMS = 4096, 1000
_USUAL_WEIGHT = 0.02


class Losses:
    """Holds the recorded losses. Unlike a collector, it is kept when the model changes."""

    def __init__(self) -> None:
        self._records: deque[tuple[Inbox, list[str], Floats]] = deque(maxlen=_MAX_RECORDS)
        self._unseen = self._records.copy()
        self._usual: dict[str, float] = {}

    def record(self, loss: LossLike) -> None:
        terms = checked_terms(loss)
        inbox, values = Inbox(), np.empty(len(terms))
        for index, term in enumerate(terms.values()):
            if isinstance(term, Tensor):
                if not has_values(term := whole(term.detach())):
                    return
                term = term.double().reshape(()) if term.is_cuda else term.item()
            inbox.receive(term, values, index)
        self._records.append((inbox, list(terms), values))

    def drop(self) -> None:
        self._records.clear()
        self._unseen.clear()

    def pass_over(self) -> None:
        """Set aside the losses of an unmonitored step. They matter only if they are NaN or inf."""
        self._unseen += self._records
        self._records.clear()

    def give_to(self, sample: Sample) -> None:
        while self._records:
            inbox, names, values = self._records.popleft()
            sample.adopt(inbox)
            sample.losses.append((names, values))
        while self._unseen:
            inbox, _, values = self._unseen.popleft()
            sample.adopt(inbox)
            sample.unseen_losses.append(values)

    def finish_late(self, sample: Sample) -> None:
        """Average each term's records. The loss is the term named in _TOTALS, or else their sum."""
        if not sample.losses:
            return
        records = defaultdict(list)
        for names, values in sample.losses:
            for name, value in zip(names, values.tolist(), strict=True):
                records[name].append(value)
        terms = {name: sum(values) / len(values) for name, values in records.items()}
        total = next((name for name in _TOTALS if name in terms), None)
        loss = terms.pop(total) if total else sum(terms.values())
        sample.scalars |= {"loss": loss} | {f"loss/{name}": x for name, x in terms.items()}
        columns = {"loss": np.array([loss]), "term": np.array([self._blame(terms)])}
        if bad := [x for values in sample.unseen_losses for x in values if not np.isfinite(x)]:
            where = " at one of the recent steps that update_frequency skipped"
            columns = {"loss": np.array(bad[:1]), "term": np.array([where])}
        sample.subjects["loss"] = ("loss",), columns

    def _blame(self, terms: dict[str, float]) -> str:
        """Return the words for the term that is farthest above its usual value."""
        rises = {name: x - self._usual.get(name, 0) for name, x in terms.items()}
        if bad := [name for name, rise in rises.items() if not np.isfinite(rise)]:
            return f", from its term {bad[0]!r}"
        self._usual = {
            name: self._usual[name] + _USUAL_WEIGHT * rises[name] if name in self._usual else value
            for name, value in terms.items()
        }
        if len(terms) < 2:
            return ""
        return f", mostly in its term {max(rises, key=rises.__getitem__)!r}"


def checked_terms(loss: Any) -> dict[str, Any]:
    """Return a loss as named terms, each a number or a tensor with one element."""
    is_dict = isinstance(loss, Mapping)
    terms = {str(name): term for name, term in loss.items()} if is_dict else {"loss": loss}
    if not 0 < len(terms) <= _MAX_TERMS:
        raise ValueError(f"loss must have from 1 to {_MAX_TERMS:,} terms; got {len(terms):,}")
    for name, term in terms.items():
        what = f"the loss term {name!r}" if is_dict else "loss"
        if isinstance(term, np.ndarray) and term.dtype.kind in "fiu":
            terms[name] = term = torch.tensor(term, device="cpu")
        if not isinstance(term, Tensor | numbers.Real):
            allowed = (
                "a tensor or a number" if is_dict else "a tensor, a number or a dict of loss terms"
            )
            raise TypeError(f"{what} must be {allowed}; got {type(term).__name__}")
        if isinstance(term, Tensor) and (term.numel() != 1 or term.is_complex()):
            raise ValueError(
                f"{what} must be one real number; got shape {tuple(term.shape)} and {term.dtype}. "
                "Reduce it first, for example with mean()"
            )
    return terms
