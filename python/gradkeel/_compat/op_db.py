"""Torch's own table of operators, which it keeps for its tests. Importing it takes seconds."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

_DTYPES = (torch.float64, torch.float32, torch.complex128, torch.bfloat16, torch.int64)
_FAMILIES = {
    "UnaryUfuncInfo": "elementwise",
    "BinaryUfuncInfo": "elementwise",
    "ReductionOpInfo": "reduction",
    "ShapeFuncInfo": "shape",
}
_SCRIPT = """\
from torch.testing._internal.common_methods_invocations import op_db

op = next(op for op in op_db if op.full_name == {name!r})
fn = lambda *args, **kwargs: op.gradcheck_wrapper(op.op, *args, **kwargs)"""


class Sample(NamedTuple):
    """A call, and code that defines its function as ``fn``, if that is simple."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    source: str | None


@functools.cache
def _entries() -> dict[str, Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db}


def categories() -> dict[str, str]:
    """Return each entry's namespace, or else its family."""
    return {
        name: op.name.rpartition(".")[0].partition(".")[0]
        or _FAMILIES.get(type(op).__name__, "other")
        for name, op in _entries().items()
    }


def returns_garbage(name: str) -> bool:
    """Whether it gives uninitialized memory, as ``empty`` does."""
    return getattr(_entries()[name], "has_nondeterministic_output", "empty" in name)


def samples(name: str, limit: int) -> Iterator[Sample]:
    """Yield torch's first samples for an entry, in the widest type that the CPU has it in."""
    op = _entries()[name]
    if not (supported := op.supported_dtypes("cpu")) or name.startswith("jiterator"):
        return
    dtype = next((x for x in _DTYPES if x in supported), min(supported, key=str))
    is_continuous = dtype.is_floating_point or dtype.is_complex
    for sample in itertools.islice(op.sample_inputs("cpu", dtype, is_continuous), limit):
        finish = sample.output_process_fn_grad
        is_plain = getattr(finish, "__qualname__", "").startswith("SampleInput.")  # The identity.
        yield Sample(
            functools.partial(_call, op, finish),
            (sample.input, *sample.args),
            sample.kwargs,
            _SCRIPT.format(name=name) if is_plain else None,
        )


def _call(op: Any, finish: Callable[[Any], Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the op through its wrappers, which handle symmetric inputs, ambiguous signs and such."""
    return finish(op.gradcheck_wrapper(op.op, *args, **kwargs))


# Torch has no public way to list the tensors in a nested output.
IMPORT_TREE_LEAVES = "from torch.utils._pytree import tree_leaves"
