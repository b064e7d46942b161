"""What each step did to the weights: from BGEAdam's update loop, or else from a subsample."""

import math

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from gradkeel._backends import CHANGE_COLUMNS
from gradkeel._compat.deepspeed import partitioning_of, whole_numel
from gradkeel._text import dtype_name
from gradkeel.monitor._arrays import Floats, Mask, has_any
from gradkeel.monitor.collect.layers import Layers
from gradkeel.monitor.collect.sample import Batches, Collector, Ending, Inbox, Sample
from gradkeel.monitor.collect.subsample import Subsample, read_weights
from gradkeel.monitor.collect.weights.rounding import RoundingWindow
from gradkeel.optim import BGEAdam

# A NaN can hide from a subsample, as in an embedding's unused row.
_STEPS_BETWEEN_READS = 50
_16_BIT = torch.bfloat16, torch.float16


class Updates(Collector):
    """Fills in the norms of weights and updates, their ratio and the unchanged fraction.

    For the rules it adds ``elements``, ``may_round``, ``default_norm`` (that of a matrix under
    torch's default initialization), and when they are known ``initial_norm``, ``stuck_fraction``
    with ``dtype``, and ``has_nonfinite_weights``.
    """

    def __init__(self, layers: Layers) -> None:
        self._layers, count = layers, len(layers.params)
        self._steps = 0
        self._read: tuple[Inbox, dict[str, Floats]] | None = None
        self._previous: tuple[int, Subsample] | None = None
        self._rounding = RoundingWindow()
        self._has_nan, self._has_been_finite = np.zeros((2, count), dtype=bool)
        self._describe_weights()
        self.memory = {"stuck_fraction": np.zeros(count)}

    def _describe_weights(self) -> None:
        params = [torch.empty(0) if is_lazy(x) else x for x in self._layers.params]
        self._dtypes = np.array([dtype_name(x.dtype) for x in params])
        self._may_round = np.array([x.dtype in _16_BIT for x in params])
        self._may_round &= not isinstance(self._layers.optimizer, BGEAdam)
        self._default_norm = np.array(
            [math.sqrt(len(x) / 3) if x.ndim > 1 and x.numel() else math.nan for x in params]
        )

    def see_weights(self) -> None:
        if self._steps % _STEPS_BETWEEN_READS == 0 and not self._is_hosted():
            self._describe_weights()  # They may have been converted or pruned in place.
            self._read_weights()
        self._steps += 1

    def collect(self, sample: Sample, batches: Batches) -> None:
        before = None
        if not (sample.is_after_update or self._is_hosted()):
            before = Subsample(sample, sample.params, np.flatnonzero(sample.is_watched).tolist())
        sample.held[self] = before

    def finish(self, sample: Sample) -> None:
        """If gradients are NaN, check the weights for a NaN before the update spreads it."""
        is_before_update = sample.ending is None and sample.held[self] is not None
        if is_before_update and has_any(sample.columns["nonfinite"] > 0):
            self._read_weights()

    def _read_weights(self) -> None:
        self._read = (inbox := Inbox()), read_weights(inbox, self._layers.params)

    def see_ending(self, sample: Sample, batches: Batches) -> None:
        before = after = sample.held[self]
        is_untold = sample.is_watched.copy()
        for batch in batches:
            layers = sample.layers_of(batch.params)
            is_untold[layers[layers >= 0]] = False
        if self._layers.optimizer is None:
            # Nothing tells of a step, so this is the update that came before these gradients.
            (step, before), self._previous = self._previous or (None, None), (sample.step, after)
            before = before if step == sample.step - 1 else None
        elif sample.ending is Ending.UNKNOWN or self._is_hosted():
            before = None
        elif batches or sample.is_after_update:  # BGEAdam has left the others alone.
            others = np.flatnonzero(is_untold).tolist()
            before = after = Subsample(sample, sample.params, others) if others else None
        else:
            after = Subsample(sample, sample.params, before.layers.tolist())
        read, self._read = self._read, None
        if read:
            sample.adopt(read[0])
        sample.held[self] = before, after, read and read[1]
        sizes = (0 if is_lazy(x) else whole_numel(x) for x in sample.params)
        sample.late_columns["elements"] = (
            np.fromiter(sizes, float) * sample.layers.values_per_element
        )

    @np.errstate(all="ignore")
    def finish_late(self, sample: Sample) -> None:
        (before, after, read), late = sample.held[self], sample.late_columns
        weights, updates, changed = (sample.columns[name] for name in CHANGE_COLUMNS)
        is_known, elements = changed >= 0, late["elements"]
        if after and len(layers := after.layers):
            is_known[layers] = True
            weights[layers] = after.means(np.square(after.values)) * elements[layers]
            if before and before.is_like(after):
                update, has_changed = after.values - before.values, after.values != before.values
                updates[layers] = after.means(np.square(update, out=update)) * elements[layers]
                changed[layers] = after.means(has_changed) * elements[layers]
                self._follow_rounding(sample, after, has_changed)
        if read:
            self._has_nan = np.isnan(read["norm"]) & (read["size"] > 0)
            self._has_been_finite |= read["norm"] < np.inf
            late["initial_norm"] = read["norm"] * np.sqrt(elements / read["size"])
        self._find_nonfinite(sample, weights, is_known, before)

        weight_norm, update_norm = np.sqrt(weights), np.sqrt(updates)
        late.update(
            weight_norm=weight_norm,
            update_norm=update_norm,
            update_ratio=np.where(update_norm == 0, 0, update_norm / weight_norm),
            unchanged_fraction=1 - changed / elements,
            may_round=self._may_round,
            default_norm=self._default_norm,
        )
        if has_any(stuck := self.memory["stuck_fraction"]):
            late.update(stuck_fraction=stuck, dtype=self._dtypes)

    def _follow_rounding(self, sample: Sample, after: Subsample, has_changed: Mask) -> None:
        stuck = self.memory["stuck_fraction"]
        if not has_any(may_round := self._may_round & sample.layers.is_optimized):
            stuck.fill(0)
            return
        found = self._rounding.add(after, has_changed, sample.columns["zero_fraction"], may_round)
        if found is not None:
            stuck[:] = found

    def _find_nonfinite(
        self, sample: Sample, squares: Floats, is_known: Mask, before: Subsample | None
    ) -> None:
        squares[self._has_nan] = np.nan
        self._has_been_finite |= (is_finite := squares < np.inf)
        if has_any(is_bad := is_known & ~is_finite):
            # An inf that was there from the start is a mask.
            is_bad &= np.isnan(squares) | self._has_been_finite
            if before and len(before.layers) and has_any(sample.columns["nonfinite"] > 0):
                # Weights that a gradient has just ruined leave this step to that gradient's alert.
                seemed_finite = before.layers[before.means(np.isfinite(before.values)) == 1]
                is_bad[seemed_finite] = self._has_nan[seemed_finite]
            sample.late_columns["has_nonfinite_weights"] = is_bad

    def _is_hosted(self) -> bool:
        """DeepSpeed's optimizer steps copies, which reach the model's weights only later."""
        return bool(self._layers.optimizer and partitioning_of(self._layers.optimizer))
