"""BGE-Adam in torch operations that never wait for the device: for GPUs without the kernels."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradkeel._backends.foreach_rule import Plans, advance, is_in_range
from gradkeel._backends.residuals import exact_weights, store_weights
from gradkeel._backends.rule import Part
from gradkeel._tensors import arithmetic_dtype, gradient_limit

# Temporaries are made for this many elements at a time, or for one larger tensor.
_BUCKET_ELEMENTS = 2**24


class ForeachBatch:
    """The parameters that torch operations take on one GPU in one step."""

    name = "torch"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._parts: list[Part] = []
        self._betas: list[Tensor] | None = None

    def __len__(self) -> int:
        return len(self._parts)

    def add(self, part: Part) -> None:
        self._parts.append(part)

    def params(self) -> list[Tensor]:
        return [part.param for part in self._parts]

    def observe(self) -> None:
        self._betas = []

    def observations(self) -> Tensor:
        assert self._betas
        figures = summarize([part.grad for part in self._parts])
        return torch.cat([figures, torch.cat(self._betas)], dim=1)

    @torch.no_grad()
    def measure(self) -> tuple[Tensor, Tensor]:
        grads = [part.grad for part in self._parts]
        magnitudes = torch.cat([_measure(grads[rows]) for rows in _buckets(grads)])
        in_range = torch.cat([is_in_range(self._parts[rows]) for rows in self._runs()])
        return magnitudes, (~in_range.all()).double()

    def update(self, magnitudes: Tensor, clip: Tensor) -> None:
        # Only this mode may write to parameters that were made in it.
        with torch.inference_mode():
            for run in self._runs():
                parts = self._parts[run]
                plans = advance(parts, magnitudes[run], clip)
                if self._betas is not None:
                    betas = torch.stack([plans.beta1, plans.beta2], dim=1)
                    self._betas.append(torch.where(plans.is_stepped[:, None], betas, torch.nan))
                for rows in _buckets([part.grad for part in parts]):
                    _update(parts[rows], Plans._make(column[rows] for column in plans))
        torch.autograd.graph.increment_version(self.params())

    def _runs(self) -> Iterator[slice]:
        """Yield the stretches of parts that share a rule."""
        start = 0
        for _, run in itertools.groupby(id(part.rule) for part in self._parts):
            yield slice(start, start := start + len(list(run)))


@torch.no_grad()
def summarize(tensors: Sequence[Tensor]) -> Tensor:
    """Return a row of FIGURES for each of one or more floating-point tensors on one device."""
    l1, norm, mean_log = torch.cat([_measure(tensors[rows]) for rows in _buckets(tensors)]).T
    entropy = torch.where(l1 == 0, 0, (l1.log() - mean_log).clamp_min(0))
    mean, std, low, high, zeros, nonfinite = torch.stack(list(map(_plain_figures, tensors))).T
    return torch.stack([norm, l1, mean, std, low, high, entropy, zeros, nonfinite], dim=1)


def _plain_figures(tensor: Tensor) -> Tensor:
    values = tensor.double()
    if not values.numel():
        return torch.cat([values.new_full((4,), torch.nan), values.new_zeros(2)])
    std, mean = torch.std_mean(values, correction=0)
    counts = (values == 0).sum(), (~values.isfinite()).sum()
    return torch.stack([mean, std, *values.aminmax(), *counts])


def _buckets(tensors: Sequence[Tensor]) -> Iterator[slice]:
    start = elements = 0
    for index, tensor in enumerate(tensors):
        elements += tensor.numel()
        if elements > _BUCKET_ELEMENTS and index > start:
            yield slice(start, index)
            start, elements = index, tensor.numel()
    yield slice(start, len(tensors))


def _measure(grads: Sequence[Tensor]) -> Tensor:
    """Return a row of Magnitudes for each gradient, with sums that cannot overflow on the way."""
    magnitudes = torch._foreach_abs(
        [(g if g.numel() else g.new_zeros(1)).to(arithmetic_dtype(g.dtype)) for g in grads]
    )

    def norms(tensors: Sequence[Tensor], order: float) -> Tensor:
        return torch.stack(torch._foreach_norm(list(tensors), order, dtype=torch.float64))

    peak = norms(magnitudes, torch.inf)
    peak = torch.where((peak > 0) & peak.isfinite(), peak, 1)
    torch._foreach_div_(magnitudes, peak.unbind())
    l1 = norms(magnitudes, 1)
    logs = torch._foreach_clamp_min(magnitudes, torch.finfo(torch.float32).tiny)
    torch._foreach_log_(logs)
    torch._foreach_mul_(logs, magnitudes)
    # No logarithm is positive, so their sum is minus their norm.
    mean_log = torch.where(l1 == 0, 0, peak.log() - norms(logs, 1) / l1)
    return torch.stack([l1 * peak, norms(magnitudes, 2) * peak, mean_log], dim=1)


def _weighted_gradients(parts: Sequence[Part], plans: Plans) -> list[Tensor]:
    dtypes = [part.state["exp_avg"].dtype for part in parts]
    # A tensor is left alone by multiplying its gradient with zero, which NaN would survive.
    weighted = [
        part.grad.resolve_neg().to(torch.promote_types(part.grad.dtype, dtype)).nan_to_num(0, 0, 0)
        for part, dtype in zip(parts, dtypes, strict=True)
    ]
    torch._foreach_mul_(weighted, plans.prescale.unbind())
    if parts[0].rule.entropy_weighting:
        weights = torch._foreach_abs(weighted)
        torch._foreach_mul_(weights, plans.falloff.unbind())
        torch._foreach_exp_(weights)
        torch._foreach_mul_(weighted, weights)
    torch._foreach_mul_(weighted, plans.gain.unbind())
    torch._foreach_clamp_max_(weighted, [gradient_limit(dtype) for dtype in dtypes])
    torch._foreach_clamp_min_(weighted, [-gradient_limit(dtype) for dtype in dtypes])
    return weighted


def _update(parts: Sequence[Part], plans: Plans) -> None:
    weighted = _weighted_gradients(parts, plans)
    exp_avgs = [part.state["exp_avg"] for part in parts]
    exp_avg_sqs = [part.state["exp_avg_sq"] for part in parts]
    torch._foreach_mul_(exp_avgs, plans.beta1.unbind())
    torch._foreach_add_(exp_avgs, torch._foreach_mul(weighted, (1 - plans.beta1).unbind()))
    torch._foreach_mul_(exp_avg_sqs, plans.beta2.unbind())
    torch._foreach_addcmul_(
        exp_avg_sqs, torch._foreach_mul(weighted, (1 - plans.beta2).unbind()), weighted
    )

    descents = torch._foreach_sqrt(exp_avg_sqs)
    torch._foreach_add_(descents, plans.eps.unbind())
    descents = torch._foreach_div(exp_avgs, descents)
    torch._foreach_mul_(descents, plans.step_size.unbind())
    weights = [_writable_weights(part) for part in parts]
    finite = [weight.nan_to_num() for weight in weights]
    torch._foreach_add_(descents, torch._foreach_mul(finite, plans.decay.unbind()))
    for descent, is_idle in zip(descents, ~plans.is_stepped, strict=True):
        descent.masked_fill_(is_idle, 0)
    torch._foreach_sub_(weights, descents)
    for part, updated in zip(parts, weights, strict=True):
        if "residual" in part.state:
            store_weights(updated, part.values, part.state["residual"])
        elif updated is not part.values:
            part.values.copy_(updated)


def _writable_weights(part: Part) -> Tensor:
    if "residual" in part.state:
        return exact_weights(part.values, part.state["residual"])
    return part.values.resolve_neg()  # Foreach operations cannot write to a lazily negated view.
