"""The backward pass as a function of the inputs and the incoming gradients, with its own check."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradkeel._tracing import nodes_behind, refuses_backward
from gradkeel.audit._config import AuditConfig
from gradkeel.audit._differences import judge_gradient
from gradkeel.audit._outcomes import Outcome, describe
from gradkeel.audit._passes import Pass

_REMEDY = "If there is to be none, say so with once_differentiable or second_order=False"


class Backward:
    """A pass's gradients, from its inputs followed by its incoming gradients."""

    def __init__(self, run: Pass) -> None:
        self.first = run

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        case, count = self.first.case, len(self.first.case.tensors)
        wanted = [tensors[index].requires_grad_() for index in case.wanted]
        outputs = self.first.function([tensor.clone() for tensor in tensors[:count]])
        used = [outputs[index] for index in self.first.used]
        grads = torch.autograd.grad(
            used, wanted, tensors[count:], create_graph=True, materialize_grads=True
        )
        return [grad.to_dense() for grad in grads]


def check_second_order(first: Pass, names: Sequence[str], config: AuditConfig) -> Outcome:
    case, count = first.case, len(first.case.tensors)
    names = [*names, *(f"incoming gradient {index}" for index in first.used)]
    whole = replace(
        case,
        tensors=(*case.tensors, *first.incoming),
        wanted=(*case.wanted, *range(count, len(names))),
    )
    try:
        run = Pass(Backward(first), whole, first.seed, uses_all=True)
        nodes = (node for output in run.outputs for node in nodes_behind(output.grad_fn))
        if any(map(refuses_backward, nodes)):
            return Outcome(case, note="The second order is declared absent.")
        grads = run.gradients(run.handed_over())
    except Exception as error:
        return Outcome(case, note=f"There is no second order: it raises {describe(error)}")

    outcome = Outcome(
        case, run, served=set(case.wanted) & {x for x in grads if grads[x] is not None}
    )
    for index, grad in grads.items():
        is_settled, slopes = judge_gradient(run, index, grad, config)
        if slopes:
            message = f"The second-order gradient of {names[index]} {slopes}. {_REMEDY}"
            outcome.fail("second_order", message, index, slopes)
        elif not is_settled:
            outcome.doubt = "finite differences of the gradient do not settle"
    return outcome
