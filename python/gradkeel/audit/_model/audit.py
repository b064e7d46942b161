"""audit_model."""

import numbers
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from gradkeel._compat.optimizers import run_eagerly
from gradkeel._text import some_of
from gradkeel._tracing import bypassing, optimized_params, refuse_fsdp1
from gradkeel.audit._model.averaging import unaveraged_findings, wrappers_in_use
from gradkeel.audit._model.gradients import Reason
from gradkeel.audit._model.results import Kind, ModelAudit, ModelFinding
from gradkeel.audit._model.trace import ParamsByGradient, trace_gradients
from gradkeel.audit._model.unregistered import held_by, unregistered_findings
from gradkeel.losses import TermsFunction, shared_faults

# Each round of small steps gives a gradient to what lies behind one more layer that starts at zero.
_MAX_ROUNDS, _STEP = 8, 1e-2

_IN_THE_GRAPH = "Keep the value as a tensor, and combine tensors with torch.stack or arithmetic."
_STRAIGHT_THROUGH = (
    "Use a smooth approximation, or a straight-through estimator: x + (f(x) - x).detach()."
)
_REMOVE = "Remove the cut, or freeze these parameters if they are not meant to learn."
_ZERO_FOR_NOW = (
    "These parameters have a zero gradient only until other parameters that start at zero are "
    "updated, as in LoRA, which is not a fault"
)
_CUT = "The autograd path from these parameters to the loss is cut by {phrase}."
# For each kind of reason: its cause, if that is not the operation, then the message and the fix.
_REASONS: dict[str, tuple[str | None, str, str | None]] = {
    "detach": ("detach", _CUT, _REMOVE),
    "alias": ("detach", _CUT, _REMOVE),
    "data": ("data", _CUT, _REMOVE),
    "no_grad": ("no_grad", _CUT, f"{_REMOVE} For a distribution's sample(), use rsample()."),
    "item": ("item", _CUT, _IN_THE_GRAPH),
    "tolist": ("tolist", _CUT, _IN_THE_GRAPH),
    "rewrap": ("rewrap", _CUT, _IN_THE_GRAPH),
    "no_graph": ("no_graph", _CUT, "Pass create_graph=True to torch.autograd.grad."),
    "cast": ("integer_cast", _CUT, _STRAIGHT_THROUGH),
    "discrete": (None, _CUT, _STRAIGHT_THROUGH),
    "dropped": (None, _CUT, "Wrap the operation in an autograd Function that has a backward."),
    "function": (None, _CUT, "Pass the parameters to apply(), and return their gradients."),
    "checkpoint": (
        "checkpoint",
        "These parameters are used inside a reentrant checkpoint, which runs no backward pass "
        "because none of its inputs requires a gradient.",
        "Pass use_reentrant=False.",
    ),
    "zeros": (None, "The backward pass of {op} gets a nonzero gradient, but returns zeros.", None),
    "nothing": (None, "The backward pass of {op} gets a gradient, but returns None.", None),
    "raises": (None, "The backward pass of {op} raises {phrase}", None),
    "discarded": (
        "unused",
        "These parameters are used, but the result does not reach the loss.",
        None,
    ),
    "unused": (
        "unused",
        "The forward pass does not use these parameters.",
        "Use, freeze or remove them.",
    ),
    "unknown": (None, "No gradient reaches the operations that use these parameters.", None),
}


@run_eagerly
def audit_model(model: nn.Module, loss: Callable[[], Any], optimizer: Any = None) -> ModelAudit:
    """Find the trainable parameters that will not learn, and the line of code responsible.

    The model stays in its current train or eval mode. Whatever ``loss`` changes is restored
    afterwards, and a warning names anything that cannot be restored. If the model is sharded, all
    ranks must call this together.

    Args:
        model: The model to audit. To audit several models, put them in a ``ModuleDict``.
        loss: A function without arguments that runs the forward pass, and returns the loss or a
            dict of loss terms. It may be called again if a gradient is zero or not finite.
        optimizer: An optimizer, or a list of optimizers. If given, the audit also reports the
            trainable parameters that none of them holds.

    Returns:
        A :class:`~gradkeel.audit.ModelAudit`, with one finding for each cause.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
        >>> loss = lambda: model[1](model[0](torch.ones(2)).detach()).sum()
        >>> (finding,) = audit_model(model, loss).findings
        >>> finding.kind, finding.cause, finding.params
        ('absent', 'detach', ('0.weight', '0.bias'))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    if not callable(loss):
        remedy = f"pass lambda: ..., not a {type(loss).__name__}"
        raise TypeError(f"loss must be a function that runs the forward pass: {remedy}")
    params = {name: x for name, x in optimized_params(model).items() if x.requires_grad}
    if not (params or held_by(model)):
        raise ValueError("the model has no parameter that requires a gradient")
    refuse_fsdp1(model, "audit_model")
    held = None if optimizer is None else _held_by_optimizers(optimizer)
    unoptimized = [] if held is None else list(_not_optimized(model, params, held))

    terms = _as_terms(loss)
    wrappers = wrappers_in_use(model)
    with bypassing(wrappers) as called:
        first = trace_gradients(model, terms, {})
        unaveraged = list(unaveraged_findings(model, wrappers, called, first.callers))
        zero = _lasting_zeros(model, terms, first)
        findings = [*_grouped("absent", first.absent), *_grouped("zero", zero)]
        findings += _nonfinite(model, terms, first.nonfinite)
    unregistered, notes = unregistered_findings(first.unregistered, held)
    if temporary := [name for name in first.zero if name not in zero]:
        notes.append(f"{_ZERO_FOR_NOW}: {some_of(temporary)}.")
    return ModelAudit(findings + unaveraged + unoptimized + unregistered, len(params), tuple(notes))


def _as_terms(loss: Callable[[], Any]) -> TermsFunction:
    def terms() -> Any:
        value = loss()
        if isinstance(value, Tensor | numbers.Real):
            return {"loss": value}
        if not isinstance(value, Mapping):
            raise TypeError(f"loss() must return a scalar; got {type(value).__name__}")
        # A model's whole output has the loss as an attribute.
        return value if getattr(value, "loss", None) is None else {"loss": value["loss"]}

    return terms


def _lasting_zeros(
    model: nn.Module, terms: TermsFunction, first: ParamsByGradient
) -> dict[str, Reason]:
    """Return the gradients that stay zero after the all-zero parameters take a small step.

    For example, LoRA's first matrix has a zero gradient only until the second has been updated.
    """
    zero, latest = first.zero, first
    shifts: dict[str, Tensor] = {}
    for _ in range(_MAX_ROUNDS):
        if not (zero and latest.zero_param_signs):
            break
        shifts |= {name: -_STEP * sign for name, sign in latest.zero_param_signs.items()}
        latest = trace_gradients(model, terms, shifts)
        zero = {name: latest.zero[name] for name in zero if name in latest.zero}
    return zero


def _grouped(kind: Kind, reasons: dict[str, Reason]) -> Iterator[ModelFinding]:
    groups = defaultdict(list)
    for name, reason in reasons.items():
        why, site = reason.kind, reason.site
        cause = _REASONS[why][0] or (site and site.op)
        groups[why, site and site.user_line, cause, reason.ranks].append(name)
    for names in groups.values():
        why, site, phrase, ranks, _ = reasons[names[0]]
        cause, message, fix = _REASONS[why]
        op = site.op if site else None
        file, line = (site and site.user_line) or (None, None)
        message = message.format(phrase=phrase, op=op or "an operation")
        if ranks:
            message += (
                f" This happens only on {_named(ranks)}, but all ranks need the same gradients."
            )
        yield ModelFinding(
            kind, tuple(names), cause or op, file, line, site.module if site else None, message, fix
        )


def _named(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {some_of(ranks)}"


def _nonfinite(model: nn.Module, terms: TermsFunction, names: list[str]) -> Iterator[ModelFinding]:
    if not (rest := dict.fromkeys(names)):
        return
    alike = defaultdict(list)  # The same fault on several ranks makes one finding.
    for fault in shared_faults(model, terms):
        if fault.kind != "no_grad":
            alike[fault.term, fault.op, fault.file, fault.line, fault.module].append(fault)
    for faults in alike.values():
        x, params = faults[0], tuple(dict.fromkeys(name for y in faults for name in y.params))
        if not params:  # Only the term's value is NaN or inf, so no parameter is affected.
            continue
        rest = {name: None for name in rest if name not in params}
        ranks = [fault.rank for fault in faults if fault.rank is not None]
        message = f"{x.message} It began on {_named(ranks)}." if ranks else x.message
        place = x.file, x.line, x.module
        yield ModelFinding("nonfinite", params, x.op or "input", *place, message, x.fix)
    if rest:
        message = "Each term's gradient is finite by itself, but the gradient of their sum is not."
        yield ModelFinding("nonfinite", tuple(rest), message=message)


def _held_by_optimizers(optimizer: Any) -> set[int]:
    held = set()
    for each in optimizer if isinstance(optimizer, list | tuple) else [optimizer]:
        if not hasattr(each, "param_groups"):
            raise TypeError(f"optimizer must be a torch optimizer; got {type(each).__name__}")
        held |= {id(param) for group in each.param_groups for param in group["params"]}
    return held


def _not_optimized(
    model: nn.Module, params: dict[str, Tensor], held: set[int]
) -> Iterator[ModelFinding]:
    if names := tuple(name for name, param in params.items() if id(param) not in held):
        message = "The optimizer does not hold these parameters, so it will never update them."
        if foreign := len(held - set(map(id, optimized_params(model).values()))):
            message += (
                f" The model lacks {foreign} of the optimizer's parameters, so some may have been "
                "replaced after the optimizer was created."
            )
        fix = "Create the optimizer after the last change to the model, or use add_param_group()."
        yield ModelFinding("not_optimized", names, "optimizer", message=message, fix=fix)
