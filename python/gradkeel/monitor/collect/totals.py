"""The scalars of a whole step: its gradient norm, its clipping, and whether it was skipped."""

import math

import numpy as np

from gradkeel.monitor._arrays import has_any
from gradkeel.monitor.collect.sample import Collector, Sample

# What torch.nn.utils.clip_grad_norm_ adds to the norm.
_CLIP_EPS = 1e-6


class Totals(Collector):
    def finish_late(self, sample: Sample) -> None:
        columns, scalars = sample.columns, sample.scalars
        norm, factor = sample.totals.tolist()
        is_skipped = sample.is_told and math.isnan(factor)
        # BGEAdam's norm also covers what is not watched, but comes after others have clipped.
        if not sample.is_after_update or sample.loss_scale is not None:
            norm = float(np.hypot.reduce(columns["norm"][sample.has_gradient], initial=0))
        scalars["global_norm"] = norm

        factors = [factor] if sample.is_told else []
        if sample.is_scale_a_clip and sample.loss_scale is not None:
            columns["clip_factor"] *= sample.loss_scale
            factors.append(sample.loss_scale.item())
        elif sample.max_norm:
            is_whole = sample.layers.is_whole_optimizer
            factors.append(min(sample.max_norm / (norm + _CLIP_EPS), 1) if is_whole else math.nan)
        if factors and not math.isnan(product := math.prod(factors)):
            scalars["global_clip_factor"] = product

        unchanged = sample.late_columns["unchanged_fraction"]
        if has_any(is_known := unchanged >= 0) and sample.layers.optimizer:
            is_skipped |= not math.isfinite(norm) and bool((unchanged[is_known] == 1).all())
            scalars["skipped"] = float(is_skipped)
