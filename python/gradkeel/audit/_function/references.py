"""Comparing a pass with its reference: the same values, contiguous and perhaps in a wider type."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gradkeel._text import dtype_name
from gradkeel.audit._config import AuditConfig
from gradkeel.audit._function.case_results import Defect, Expected
from gradkeel.audit._function.cases import CONTIGUOUS, EXPANDED, Case, uniform
from gradkeel.audit._function.differences import tolerance_for
from gradkeel.audit._function.interception import rounding_to
from gradkeel.audit._function.passes import (
    Gradients,
    Pass,
    Vector,
    as_vector,
    l2_norm,
    typical_size,
    vector_of,
)

_ROUNDINGS = 3


def contiguous_reference(run: Pass, case: Case | None = None) -> tuple[Pass, Gradients] | None:
    """Run a case contiguously, with the incoming gradients of another pass."""
    try:
        plain = replace(case or run.case, layouts=(CONTIGUOUS,), grad_layout=CONTIGUOUS)
        reference = Pass(run.function, plain, run.seed)
        pairs = zip(run.incoming, reference.outputs, strict=True)
        reference.incoming = [grad.to(output.dtype) for grad, output in pairs]
        return reference, reference.gradients(reference.incoming_copies())
    except Exception:
        return None


def matches_contiguous(run: Pass, grads: Gradients) -> bool:
    if not (reference := contiguous_reference(run)):
        return False

    def comparable(grad: Tensor | None, index: int) -> Vector:
        grad = torch.zeros_like(run.case.tensors[index]) if grad is None else grad
        # The slices of an expanded tensor are one, and share a gradient.
        return as_vector([grad.sum(0) if run.case.layout_of(index) == EXPANDED else grad])

    return all(
        np.allclose(comparable(x, index), comparable(reference[1][index], index), 1e-9, 0, True)
        for index, x in grads.items()
    )


def discrepancy(
    run: Pass, grads: Gradients, wider: torch.dtype, names: Sequence[str], config: AuditConfig
) -> Defect | None:
    """Find a gradient that is further from the wider type's than rounding can explain."""
    case = run.case
    if not (found := contiguous_reference(run, case.in_dtype(wider))):
        return None
    reference, expected = found
    is_finite = np.isfinite(run.values)
    if reference.values.shape != is_finite.shape:
        return None
    values, wide_values = run.values[is_finite], reference.values[is_finite]
    if not np.isfinite(wide_values).all():
        return None
    forward_error = l2_norm(values - wide_values) / size if (size := l2_norm(wide_values)) else 0.0
    kind = dtype_name(wider)
    for index, grad in grads.items():
        if grad is None or (wide_grad := expected[index]) is None:
            continue
        label, limits = f"The gradient of {names[index]}", torch.finfo(run.precision(index))
        actual, exact = as_vector([grad]), as_vector([wide_grad])
        both = np.isfinite(actual) & np.isfinite(exact)
        has_sound_output = run.is_finite and forward_error < 0.1
        if not both.all() and has_sound_output and np.abs(exact).max() < limits.max / 16:
            message = (
                f"{label} has NaN or inf, although the output and the {kind} gradient are finite"
            )
            return Defect("finite", message, case, run, index)
        error, scale = l2_norm(actual[both] - exact[both]), l2_norm(exact[both])
        allowed = (tolerance_for(run.precision(index), config) + 8 * forward_error) * scale
        allowed += limits.tiny * len(actual)
        if error <= allowed or (case.factor > 1 and scale < _ordinary_size(reference, index) / 10):
            continue
        allowed += _rounding_error(reference, index, wide_grad, limits.eps)
        if error > allowed:
            message = f"{label} differs from the {kind} gradient by {error / (scale or error):.1%}"
            check = "dtype" if case.has_plain_layout else "layout"
            return Defect(check, message, case, run, index, Expected(wide_grad, allowed))
    return None


def _ordinary_size(reference: Pass, index: int) -> float:
    """Return a gradient's norm if nothing saturates. Far below it, little but rounding is left."""
    weighted = as_vector(reference.incoming) * reference.values
    return l2_norm(weighted[np.isfinite(weighted)]) / typical_size(reference.case.tensors[index])


def _rounding_error(reference: Pass, index: int, grad: Tensor, eps: float) -> float:
    """Return how far errors of ``eps`` in the inputs and intermediates can move the gradient."""
    generator, case, largest = torch.Generator().manual_seed(0), reference.case, 0.0
    for _ in range(_ROUNDINGS):
        nearby = case.scaled(lambda x: 1 + eps * (2 * uniform(x, generator) - 1))
        with rounding_to(eps, generator):
            moved = contiguous_reference(reference, nearby)
        if not moved:
            return np.inf
        shift = vector_of(moved[1][index], grad) - as_vector([grad])
        largest = max(largest, l2_norm(shift[np.isfinite(shift)]))
    # Cancellation inside one kernel cannot be observed. Allow for it, assuming slopes of at most 1.
    slopes = np.fmin(np.abs(reference.values) / typical_size(case.tensors[index]), 1)
    return 3 * largest + 2 * eps * l2_norm(as_vector(reference.incoming) * slopes)
