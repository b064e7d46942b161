"""Functions, arguments and tensors as Python code."""

import base64
import functools
import io
import itertools
import math
import sys
import textwrap
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradkeel.audit._function.samples import SampleCall

# The call of a SampleCall, which stands in for a module or for arguments that have no literal.
FLAT_CALL = "fn(inputs)"
_MAX_LITERAL_ELEMENTS = 500
_MAX_REMEMBERED = 256

_remembered: OrderedDict[int, SampleCall] = OrderedDict()
_numbers = itertools.count()


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


_LITERAL_TYPES = (type(None), type(...), bool, int, float, complex, str, slice, _Code)
_TORCH_CONSTANTS = (torch.dtype, torch.memory_format, torch.layout)


def call_source(sample: SampleCall) -> tuple[str, str]:
    """Return code that defines ``fn``, and an expression that calls it on ``inputs``."""
    args, kwargs = sample.arguments([_Code(f"inputs[{x}]") for x in range(sample.given)])
    literals = [_literal(x) for x in args] + [_literal(x, f"{key}=") for key, x in kwargs.items()]
    if None in literals or isinstance(sample.fn, nn.Module):
        return _lookup_source(sample, ""), FLAT_CALL
    # A file that was loaded by its path may have no name that an import statement finds.
    is_from_file = sample.address and sample.address[0].endswith(".py")
    by_import = None if is_from_file else _import_source(sample.fn)
    definition = sample.source or by_import or _lookup_source(sample, ".fn")
    return definition, f"fn({', '.join(map(str, literals))})"


def tensor_source(tensor: Tensor) -> str:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if 0 < tensor.numel() <= _MAX_LITERAL_ELEMENTS and tensor.to(torch.complex128).isfinite().all():
        code = f"torch.tensor({tensor.tolist()}, dtype={tensor.dtype})"
    else:
        torch.save(tensor.cpu().clone(), buffer := io.BytesIO())
        code = f"torch.load(io.BytesIO(base64.b64decode({base64.b64encode(buffer.getvalue())!r})))"
    code += "" if tensor.is_cpu else f".to({str(tensor.device)!r})"
    options = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(code, 96, subsequent_indent=" " * 8, **options)  # type: ignore[arg-type]


def recall(number: int) -> SampleCall:
    """Return a function that a reproducer cannot import."""
    if number not in _remembered:
        raise LookupError("this function has no importable name: define fn in the script yourself")
    return _remembered[number]


def _lookup_source(sample: SampleCall, attribute: str) -> str:
    if sample.address:
        origin, name, index = sample.address
        return (
            f"{_sys_path_source(origin)}from gradkeel.audit._catalogs import catalog_of\n\n"
            f"fn = catalog_of({origin!r}).subjects({name!r})[{index}]{attribute}"
        )
    _remembered[number := next(_numbers)] = sample
    while len(_remembered) > _MAX_REMEMBERED:
        _remembered.popitem(last=False)
    return (
        "from gradkeel.audit._function.source_code import recall\n\n"
        f"fn = recall({number}){attribute}  # In another process, define it here."
    )


def _import_source(fn: Any) -> str | None:
    owner = getattr(fn, "__self__", None)
    named, suffix = (owner, f".{fn.__name__}") if isinstance(owner, type) else (fn, "")
    paths = [(getattr(named, "__module__", ""), getattr(named, "__qualname__", ""))]
    # Torch's built-in functions name the C module that holds them.
    short = getattr(fn, "__name__", "").removeprefix("special_").removeprefix("linalg_")
    paths += [(f"torch{part}", short) for part in ("", ".special", ".linalg", ".nn.functional")]
    for module, path in paths:
        holder = sys.modules.get(module)
        if functools.reduce(lambda x, y: getattr(x, y, None), path.split("."), holder) is named:
            is_importable = all(part.isidentifier() for part in module.split("."))
            start = _sys_path_source(module) + ("" if module == "torch" else f"import {module}\n\n")
            return f"{start}fn = {module}.{path}{suffix}" if is_importable else None
    return None


def _sys_path_source(module: str) -> str:
    """A module that is not installed is found only through its folder."""
    top = sys.modules.get(module.partition(".")[0])
    file = getattr(top, "__file__", None)
    if not file or "-packages" in file:
        return ""
    folder = Path(file).resolve().parents[hasattr(top, "__path__")]
    return f"import sys\n\nsys.path.insert(0, {str(folder)!r})\n"


def _literal(value: Any, prefix: str = "") -> str | None:
    """Return code for an argument that is no tensor, if there is any."""
    if isinstance(value, list | tuple):
        items = [_literal(item) for item in value]
        inside = ", ".join(map(str, items))
        inside += "," if isinstance(value, tuple) and len(items) == 1 else ""
        text = f"[{inside}]" if isinstance(value, list) else f"({inside})"
        return None if None in items or hasattr(value, "_fields") else prefix + text
    if isinstance(value, float) and not math.isfinite(value):
        return f"{prefix}float({str(value)!r})"
    if isinstance(value, torch.device):
        return f"{prefix}torch.{value!r}"
    is_plain = type(value) in _LITERAL_TYPES or isinstance(value, _TORCH_CONSTANTS)
    return prefix + repr(value) if is_plain else None
