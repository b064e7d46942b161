"""Functions, arguments and tensors as Python code."""

import base64
import functools
import inspect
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

from gradkeel.audit._function.pasting import is_torchs, what_to_paste
from gradkeel.audit._function.samples import SampleCall

# The call of a SampleCall, which stands in for a module or for arguments that have no literal.
FLAT_CALL = "fn(inputs)"
_MAX_LITERAL_ELEMENTS = 500
_MAX_REMEMBERED = 256

_PLAIN_ADVICE = "this function has no importable name: define fn in the script yourself"
_FROM_MAIN = """\
import __main__

# PASTE HERE

if not hasattr(__main__, {name!r}):
    raise LookupError(
        {advice}
    )
fn = __main__.{path}"""
_RECALL = """\
{blanks}

# PASTE HERE

if {is_blank}:  # Nothing was pasted. This works only in the process that ran the audit.
    from gradkeel.audit._function.source_code import recall

    fn = recall(
        {number},
        {advice},
    )"""
# Saved reproducers import SampleCall and recall by these paths.
_FLATTEN = """
else:
    from gradkeel.audit._function.samples import SampleCall

    fn = SampleCall(fn, {args})"""

_remembered: OrderedDict[tuple[int, str], SampleCall] = OrderedDict()
_numbers = itertools.count()


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


_LITERAL_TYPES = (type(None), type(...), bool, int, float, complex, str, slice, _Code)
_TORCH_CONSTANTS = (torch.dtype, torch.memory_format, torch.layout)


def call_source(sample: SampleCall, count: int) -> tuple[str, str]:
    """Return code that defines ``fn``, and an expression that calls it on ``count`` inputs."""
    args, kwargs = sample.arguments([_Code(f"inputs[{x}]") for x in range(count)])
    literals = [_literal(x) for x in args] + [_literal(x, f"{key}=") for key, x in kwargs.items()]
    if None in literals or isinstance(sample.fn, nn.Module):
        if sample.address:
            return _catalog_source(sample.address), FLAT_CALL
        return _blanks_source(sample, is_flat=True), FLAT_CALL
    # A file that was loaded by its path may have no name that an import statement finds.
    is_from_file = sample.address and sample.address[0].endswith(".py")
    by_import = None if is_from_file else _import_source(sample.fn)
    by_catalog = sample.address and f"{_catalog_source(sample.address)}.fn"
    definition = sample.source or by_import or by_catalog or _blanks_source(sample, is_flat=False)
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


def recall(number: int, advice: str = _PLAIN_ADVICE) -> SampleCall:
    """Return a function that a reproducer cannot import, or else say what to paste.

    The advice is part of the key, since another process gives the same numbers to other functions.
    """
    if (number, advice) not in _remembered:
        raise LookupError(advice)
    return _remembered[number, advice]


def _catalog_source(address: tuple[str, str, int]) -> str:
    origin, name, index = address
    return (
        f"{_sys_path_source(origin)}from gradkeel.audit._catalogs import catalog_of\n\n"
        f"fn = catalog_of({origin!r}).subjects({name!r})[{index}]"
    )


def _blanks_source(sample: SampleCall, *, is_flat: bool) -> str:
    """Return code with blanks for what cannot be imported or written as a literal.

    In the process that ran the audit, the script fills the blanks through ``recall``.
    """
    definition, blanks, steps = _import_source(sample.fn, allows_main=False), [], []
    if definition is None or isinstance(sample.fn, nn.Module):
        blanks.append("fn")
        if not is_torchs(sample.fn):
            steps.append(f"paste {what_to_paste(sample.fn)}")
        steps.append(f"set fn to {_what_was_audited(sample.fn)}")
    # The script's own tensors take the places of these.
    args = _literal(sample.arguments([_Code("torch.empty(0)")] * sample.given)[0])
    if args is None:
        blanks.append("args")
        steps.append("set args to the tuple of example inputs")
    advice = f"This script is not complete. Where it says PASTE HERE, {', and '.join(steps)}."
    _remembered[number := next(_numbers), advice] = sample
    while len(_remembered) > _MAX_REMEMBERED:
        _remembered.popitem(last=False)

    source = f"{definition}\n\n" if definition else ""
    source += _RECALL.format(
        blanks="\n".join(f"{name} = None" for name in blanks),
        is_blank=" or ".join(f"{name} is None" for name in blanks),
        number=number,
        advice=_string_source(advice),
    )
    return source + (_FLATTEN.format(args=args or "args") if is_flat else ".fn")


def _what_was_audited(fn: Any) -> str:
    if isinstance(fn, nn.Module):
        return f"a {type(fn).__name__} constructed like the audited module"
    if isinstance(owner := getattr(fn, "__self__", None), type):
        return f"{owner.__name__}.{fn.__name__}"
    return "the audited function"


def _string_source(text: str) -> str:
    """Return a literal over as many lines as it needs, to stand inside a call."""
    lines = textwrap.wrap(
        text,
        88,
        expand_tabs=False,
        replace_whitespace=False,
        drop_whitespace=False,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return "\n        ".join(map(repr, lines))


def _import_source(fn: Any, *, allows_main: bool = True) -> str | None:
    owner = getattr(fn, "__self__", None)
    named, suffix = (owner, f".{fn.__name__}") if isinstance(owner, type) else (fn, "")
    paths = [(getattr(named, "__module__", ""), getattr(named, "__qualname__", ""))]
    # Torch's built-in functions name the C module that holds them.
    short = getattr(fn, "__name__", "").removeprefix("special_").removeprefix("linalg_")
    paths += [(f"torch{part}", short) for part in ("", ".special", ".linalg", ".nn.functional")]
    for module, path in paths:
        holder = sys.modules.get(module)
        if functools.reduce(lambda x, y: getattr(x, y, None), path.split("."), holder) is not named:
            continue
        if holder is sys.modules.get("__main__"):
            return _main_source(fn, path + suffix) if allows_main else None
        start = _sys_path_source(module) + ("" if module == "torch" else f"import {module}\n\n")
        return f"{start}fn = {module}.{path}{suffix}" if _is_importable(module) else None
    return None


def _main_source(fn: Any, path: str) -> str:
    """Return code that takes ``fn`` from ``__main__``: the script itself, or a notebook."""
    advice = f"This script is not complete. Where it says PASTE HERE, paste {what_to_paste(fn)}."
    return _FROM_MAIN.format(name=path.partition(".")[0], advice=_string_source(advice), path=path)


def _is_importable(module: str) -> bool:
    """Whether ``import`` finds the module. Not so if it was made in memory, or renamed on load."""
    parts = module.split(".")
    top = sys.modules.get(parts[0])
    if not all(map(str.isidentifier, parts)) or getattr(top, "__spec__", None) is None:
        return False
    file = getattr(top, "__file__", None)
    return not file or hasattr(top, "__path__") or inspect.getmodulename(file) == parts[0]


def _sys_path_source(module: str) -> str:
    """Return code that adds the module's folder to ``sys.path``, unless it is installed."""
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
