"""A defect as a script in plain torch."""

import inspect
import math
import textwrap
from collections.abc import Iterable

from gradkeel._compat.op_db import IMPORT_TREE_LEAVES
from gradkeel.audit._function.case_results import Defect, Expected
from gradkeel.audit._function.cases import CONTIGUOUS, Case, lay_out, with_constants
from gradkeel.audit._function.checks import LOSS_SCALE, BackwardFunction
from gradkeel.audit._function.differences import Slopes
from gradkeel.audit._function.interception import filling_empty_tensors
from gradkeel.audit._function.samples import SampleCall
from gradkeel.audit._function.source_code import FLAT_CALL, call_source, tensor_source
from gradkeel.audit._function.trials.shared_state import OverlappingFunction
from gradkeel.audit._function.trials.ties import TiedFunction

_IMPORTS = f"import random\n\nimport numpy\nimport torch\n{IMPORT_TREE_LEAVES}\n"
_RUN = """
def run(inputs, seed={seed}):
    for set_seed in (torch.manual_seed, random.seed, numpy.random.seed):
        set_seed(seed)
    outputs = tree_leaves({call})
    outputs = [x.to_dense() for x in outputs if isinstance(x, torch.Tensor)]
    outputs = [x for x in outputs if x.is_floating_point() or x.is_complex()]
    return {used}
"""
_SECOND = """
forward = run


def run(inputs):  # the backward pass, from the inputs and then the incoming gradients
    wanted = [inputs[index].requires_grad_() for index in {wanted}]
    outputs, incoming = forward([x.clone() for x in inputs[:{count}]]), inputs[{count}:]
    return torch.autograd.grad(outputs, wanted, incoming, True, True, materialize_grads=True)
"""
_TIED = """
untied = run


def run(inputs):  # The last input has the distinct values, and the tied ones hold indices into it.
    *own, levels = inputs
    return untied([levels[x] if index in {tied} else x for index, x in enumerate(own)])
"""
_OTHER_FIRST = """\
other_outputs = run([x.clone() for x in others], seed={seed})
outputs = run(inputs)"""
_OTHER_SECOND = """\
outputs = run(inputs)
before, state = [x.detach().clone() for x in outputs], torch.get_rng_state()
other_outputs = run([x.clone() for x in others], seed={seed})
torch.set_rng_state(state)
torch.testing.assert_close(outputs, before, rtol=0, atol=0, equal_nan=True)"""
_OTHER_BACKWARD = """\
(grad,) = torch.autograd.grad(outputs, leaves[{index}], incoming)
before = grad.clone()
wanted = [x for x in (*others, *leaves) if x.requires_grad]
ones = [torch.ones_like(x) for x in other_outputs]
torch.autograd.grad(other_outputs, wanted, ones, allow_unused=True)
torch.testing.assert_close(grad, before, rtol=0, atol=0, equal_nan=True)
"""
_GRADIENT = """
def copies(leaves):
    return {copies}


def gradient(incoming):
    pairs = [pair for pair in zip(outputs, incoming) if pair[0].requires_grad]
    assert pairs, "no output has a gradient"
    tracked, incoming = zip(*pairs)
    wanted = [leaves[index] for index in {wanted}]
    {grad}
    return grad if grad is None else grad.to_dense().clone()

"""
_BY_GRAD = "grad = torch.autograd.grad(tracked, wanted, incoming, True, allow_unused=True)[{place}]"
_REENTRANT = """wanted[{place}].grad = None  # A reentrant checkpoint refuses autograd.grad().
    torch.autograd.backward(tracked, incoming, True)
    grad = wanted[{place}].grad"""
_SLOPES = """\
direction = {direction}
step = {step!r}


def weighted(shift):
    moved = [x.detach().clone() for x in leaves]
    moved[{index}] += shift
    terms = (x * grad.conj() for x, grad in zip(run(copies(moved)), incoming))
    return sum(x.real.nan_to_num(0, 0, 0).double().sum().item() for x in terms)


grad = gradient(incoming)
measured = (weighted(step * direction) - weighted(-step * direction)) / (2 * step)
claimed = 0 if grad is None else (grad.conj() * direction).real.nan_to_num(0, 0, 0).sum().item()
assert abs(claimed - measured) <= {allowed:.6g}, f"autograd: {{claimed}}, differences: {{measured}}"
"""
_EXPECTED = """\
expected = {expected}  # {origin}
error = (gradient(incoming) - expected).abs(){selection}.norm().item()
assert error <= {allowed:.6g}, f"the gradient is off by {{error}} (norm {{expected.norm():g}})"
"""
_UNWRITTEN = """\
# In deterministic mode, torch.empty() is filled with NaN, which shows what is never written.
was_on = torch.are_deterministic_algorithms_enabled()
only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
torch.use_deterministic_algorithms(True, warn_only=True)
try:
    grad = gradient(incoming)
finally:
    torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
assert not grad.isnan().any(), "the backward pass leaves part of the gradient unwritten"
"""
_WIDER = "contiguous tensors of a wider dtype"
_ENDINGS = {
    "dropped": 'assert gradient(incoming) is not None, "there is no gradient"\n',
    "finite": "grad = gradient(incoming)\nassert grad.isfinite().all(), grad\n",
    "incoming_gradient": f"""\
scaled = gradient([{LOSS_SCALE} * x for x in incoming])
torch.testing.assert_close(scaled, {LOSS_SCALE} * gradient(incoming))
""",
    "overwrite": """\
before = [x.detach().clone() for x in (*inputs, *outputs, *incoming)]
grad = gradient(incoming)
torch.testing.assert_close([*inputs, *outputs, *incoming], before, rtol=0, atol=0, equal_nan=True)
torch.testing.assert_close(gradient(incoming), grad, equal_nan=True)
""",
}


def reproducer_of(sample: SampleCall, defect: Defect) -> str:
    run = defect.run
    case = run.case if run else defect.case
    first = run.function.first if run and isinstance(run.function, BackwardFunction) else run
    index = case.wanted[0] if defect.input_index is None else defect.input_index
    function = run and run.function
    overlap = function if isinstance(function, OverlappingFunction) else None
    count = len((overlap.other if overlap else first.case if first else case).tensors)
    definition, call = call_source(sample, count - isinstance(function, TiedFunction))
    is_flat = call == FLAT_CALL
    if overlap:
        # Both calls go through one line of code, so both need a tensor for each constant.
        case = with_constants(case, sample) if count > len(case.tensors) else case
        call = "fn.resume(inputs)" if is_flat else call

    used = f"[outputs[index] for index in {first.used}]" if first else "outputs"
    parts = [f"{definition}\n", _RUN.format(seed=sample.seed, call=call, used=used)]
    if first and first is not run:
        parts.append(_SECOND.format(wanted=list(first.case.wanted), count=len(first.case.tensors)))
    if isinstance(function, TiedFunction):
        parts.append(_TIED.format(tied=function.tied))
    copies = "[x.clone() for x in leaves]"
    if not case.has_plain_layout:
        parts.append(f"\n{inspect.getsource(lay_out)}")
        layouts = [case.layout_of(own) for own in range(len(case.tensors))]
        copies = f"list(map(lay_out, leaves, {layouts}))"
    place = case.wanted.index(index)
    template = _REENTRANT if run and run.is_reentrant else _BY_GRAD
    differentiate = template.format(place=place)
    parts.append(_GRADIENT.format(copies=copies, wanted=list(case.wanted), grad=differentiate))

    parts.append(_leaves("leaves", case))
    steps = ["inputs = copies(leaves)"]
    if overlap:
        parts.append(_leaves("others", overlap.other))
        steps += ["fn.begin(inputs)"] * is_flat
        order = _OTHER_FIRST if overlap.comes_first else _OTHER_SECOND
        steps.append(order.format(seed=overlap.seed))
    elif case.autocast:
        steps.append(f"with torch.autocast({case.tensors[0].device.type!r}, {case.autocast}):")
        steps.append("    outputs = run(inputs)")
    else:
        steps.append("outputs = run(inputs)")
    if run:
        steps.append(_listing("incoming", map(tensor_source, run.incoming)))
    else:
        steps.append("incoming = [torch.ones_like(x) for x in outputs]")
    if case.grad_layout != CONTIGUOUS:
        steps.append(f"incoming = [lay_out(x, {case.grad_layout!r}) for x in incoming]")
    running = "\n".join([*steps, _ending(defect, index)])
    if is_flat:  # A module must hold the script's tensors through the backward pass.
        running = "with fn.borrowed():\n" + textwrap.indent(running, "    ")
    body = "\n".join([*parts, running])
    decoders = "import base64\nimport io\n" if "base64." in body else ""
    return f"{decoders}{_IMPORTS}\n{body}"


def _ending(defect: Defect, index: int) -> str:
    evidence, is_shared = defect.evidence, defect.check == "shared_state"
    if not is_shared and _reads_unwritten_memory(defect, index):
        return _UNWRITTEN
    if isinstance(evidence, Expected):
        return _EXPECTED.format(
            expected=tensor_source(evidence.gradient),
            origin=f"from {'a call by itself' if is_shared else _WIDER}",
            selection="[expected.isfinite()]" if is_shared else ".nan_to_num(0, 0, 0)",
            allowed=evidence.allowed,
        )
    if is_shared and defect.input_index is not None:
        return _OTHER_BACKWARD.format(index=index)
    if isinstance(evidence, Slopes):
        direction = tensor_source(evidence.direction)
        return _SLOPES.format(**evidence._asdict() | {"direction": direction, "index": index})
    return _ENDINGS.get(defect.check, "gradient(incoming)\n")


def _reads_unwritten_memory(defect: Defect, index: int) -> bool:
    """Whether the wrong values come from ``empty``, whose memory may be right in another run."""
    run = defect.run
    if not (run and run.has_custom_backward and (defect.evidence or defect.check == "finite")):
        return False

    def has_nan(fill: float) -> bool:
        with filling_empty_tensors(fill):
            grad = run.gradients(run.incoming_copies())[index]
        return grad is not None and bool(grad.isnan().any())

    try:
        return has_nan(math.nan) and not has_nan(0)
    except Exception:  # The user's backward pass may refuse to run again.
        return False


def _leaves(name: str, case: Case) -> str:
    sources = (
        tensor_source(tensor) + (".requires_grad_()" if own in case.wanted else "")
        for own, tensor in enumerate(case.tensors)
    )
    return _listing(name, sources)


def _listing(name: str, items: Iterable[str]) -> str:
    return f"{name} = [\n" + "".join(f"    {item},\n" for item in items) + "]"
