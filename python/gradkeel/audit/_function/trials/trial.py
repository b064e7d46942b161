"""Running one special case, whose gradient is first screened in a few calls."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradkeel.audit._config import AuditConfig
from gradkeel.audit._function.case_results import CaseResult, Defect, describe
from gradkeel.audit._function.cases import Case, uniform
from gradkeel.audit._function.checks import Checker
from gradkeel.audit._function.differences import Slopes, tolerance_for
from gradkeel.audit._function.interception import (
    casts_made_by,
    filling_empty_tensors,
    with_rounding_errors,
)
from gradkeel.audit._function.passes import (
    Gradients,
    Pass,
    as_vector,
    l2_norm,
    typical_size,
    vector_of,
)
from gradkeel.audit._function.references import contiguous_reference
from gradkeel.audit._function.samples import FlatFunction, SampleCall

# Steps are 2^-n of each input's size. The second is for inputs so large that the first meets kinks.
_SCREEN_EXPONENTS = {
    torch.float64: (19, 29),
    torch.float32: (9, 13),
    torch.float16: (4,),
    torch.bfloat16: (3,),
}
# All inputs move at once, so the error of one is a smaller share of the whole.
_SCREEN_STRICTNESS = 8
# A wrong slope must be this many times what rounding does to it, or to the outputs.
_ABOVE_ROUNDING = 16
FOR_VALUES, _FOR_DIRECTIONS = 1, 2


class Trials(NamedTuple):
    """What all special cases of one example start from.

    Attributes:
        reference: The example's own pass, in the widest dtype that works.
        with_gradient: The inputs that got a gradient in it.
        precision: The coarsest dtype that this pass computes in.
    """

    sample: SampleCall
    config: AuditConfig
    reference: Pass
    with_gradient: set[int]
    precision: torch.dtype

    @classmethod
    def around(cls, sample: SampleCall, config: AuditConfig, result: CaseResult) -> "Trials":
        reference = result.run
        assert reference
        casts = casts_made_by(lambda: reference.values_with({}))
        dtypes = [*casts, *map(reference.precision, reference.case.wanted)]
        precision = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
        return cls(sample, config, reference, result.with_gradient, precision)

    @property
    def example(self) -> Case:
        return self.reference.case

    def generator(self, purpose: int) -> torch.Generator:
        """Return a separate generator for each purpose, so that the draws are not correlated."""
        return torch.Generator().manual_seed(self.config.seed + 104_729 * purpose)

    def judge(
        self,
        case: Case,
        checks: Sequence[str] = ("values",),
        function: FlatFunction | None = None,
        names: Sequence[str] = (),
    ) -> CaseResult:
        """Compare with finite differences. The case counts if it passes or fails one of ``checks``.

        The user never supplied such inputs, so an exception only means that they are not supported.
        """
        function = function or self.sample
        try:
            run = Pass(function, case, self.config.seed)
        except Exception as error:
            return CaseResult(case, rejection=error)
        try:
            grads = run.gradients(run.incoming_copies())
        except Exception as error:
            note = f"With {case.remark}, the backward pass raises {describe(error)}"
            return CaseResult(case, run, note=note)
        given = {index for index, grad in grads.items() if grad is not None}
        result = CaseResult(case, run, with_gradient=given)
        if self._passes_screen(run, grads):
            return result
        checker = Checker(function, names or self.sample.names, self.config)
        checker.against_differences(result, run, grads)
        if not (result.defects or result.doubt):
            return result
        result.defects = [x for x in result.defects if x.check in checks and _is_clear(x, run)]
        return result if result.defects else CaseResult(case, run)

    def _passes_screen(self, run: Pass, grads: Gradients) -> bool:
        """A fast first test that moves all inputs along one direction, and passes most cases."""
        generator, tensors = self.generator(_FOR_DIRECTIONS), run.case.tensors
        directions = {index: random_direction(tensors[index], generator) for index in grads}
        found = np.concatenate([vector_of(x, tensors[index]) for index, x in grads.items()])
        claimed = found * as_vector(list(directions.values()))
        if not np.isfinite(claimed).all():
            return False
        is_finite = np.isfinite(run.values)
        weights = as_vector(run.incoming)[is_finite]
        tolerance = tolerance_for(self.precision, self.config) / _SCREEN_STRICTNESS
        rounding = 4 * torch.finfo(self.precision).eps * l2_norm(weights * run.values[is_finite])
        first, *_ = exponents = _SCREEN_EXPONENTS[self.precision]
        for exponent in exponents:
            step = 2.0**-exponent
            up, down = (run.values_with(shifted(run.case, directions, x)) for x in (step, -step))
            if up is None or down is None:
                continue
            measured = weights * (up - down)[is_finite] / (2 * step)
            allowed = tolerance * max(l2_norm(claimed), l2_norm(measured))
            allowed += rounding / step if exponent == first else 0
            if abs(measured.sum() - claimed.sum()) <= allowed < np.inf:
                return True
        return False


def random_direction(like: Tensor, generator: torch.Generator) -> Tensor:
    """Return a random direction with no element near zero, so that every element is tested."""
    draw = functools.partial(torch.rand, like.shape, generator=generator, device="cpu")
    spread = torch.complex(draw(), draw()) * 2 - (1 + 1j) if like.is_complex() else draw() * 2 - 1
    return (spread + spread.sgn() / 2).to(like) * typical_size(like)


def shifted(case: Case, directions: dict[int, Tensor], step: float) -> dict[int, Tensor]:
    return {index: case.tensors[index] + step * x for index, x in directions.items()}


def _is_clear(defect: Defect, run: Pass) -> bool:
    """Whether a defect is larger than rounding errors, which can be huge in a special case."""
    if not isinstance(slopes := defect.evidence, Slopes) or defect.input_index is None:
        return True
    generator, gap = torch.Generator().manual_seed(0), abs(slopes.claimed - slopes.measured)
    with with_rounding_errors(generator):
        moved = run.values_with({})
    if moved is None:
        return False
    shift = (as_vector(run.incoming) * (moved - run.values))[np.isfinite(run.values)]
    if not gap > _ABOVE_ROUNDING * l2_norm(shift):
        return False
    # Errors inside the backward pass would break a mask such as x == max, so only its inputs move.
    nearby = run.case.scaled(lambda x: 1 + 4 * torch.finfo(x.dtype).eps * uniform(x, generator))
    with filling_empty_tensors(torch.nan):
        again = contiguous_reference(run, nearby)
    if not again:
        return False
    grad = vector_of(again[1][defect.input_index], slopes.direction)
    noise = abs(grad @ as_vector([slopes.direction]) - slopes.claimed)
    return bool(np.isnan(noise) or noise < gap / _ABOVE_ROUNDING)  # NaN is from unwritten memory.
