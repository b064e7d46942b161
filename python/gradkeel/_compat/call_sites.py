"""Where an operation comes from: its module and line, in the backward pass too.

All of it is read from the call stack. Hooks on modules would switch off their fast paths.
"""

from __future__ import annotations

import bisect
import dataclasses
import enum
import functools
import inspect
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C._autograd import _get_sequence_nr
from torch.autograd import Function
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node

from gradkeel._compat.dispatch import Call, tensors_in
from gradkeel._compat.modules import named_modules, named_tensors
from gradkeel._compat.tensors import innermost, is_plain

LIBRARY_FOLDERS = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    "<frozen",
)
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
# The frames inside these are the tracer's own.
_ENTRY_POINTS = ("__torch_dispatch__", "__torch_function__", "read_on_host", "make_subclass")


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    @property
    def is_in_torch(self) -> bool:
        return self.file.startswith(_TORCH_FOLDER)

    def from_package(self) -> str:
        """Return "file:line", with the path relative to where its package is installed."""
        return f"{_path_from_package(self.file)}:{self.number}"


@functools.cache
def _path_from_package(file: str) -> str:
    if file.startswith(_TORCH_FOLDER):  # A build from source is in none of the usual folders.
        path = os.path.join("torch", file.removeprefix(_TORCH_FOLDER))
    else:
        path = min((file.removeprefix(folder + os.sep) for folder in LIBRARY_FOLDERS), key=len)
    return path.replace(os.sep, "/")


@dataclasses.dataclass(eq=False)
class Site:
    """Where one operation was called from.

    Attributes:
        op: The name of the operator, or of the autograd Function that it is part of. In the
            backward pass, the operation that is being differentiated.
        line: The innermost line outside torch, or else the line in the torch.nn layer.
        user_line: The innermost line outside all installed packages, or else the locator's
            ``caller``, or else ``line``.
        function_line: The line that called the outermost autograd Function around the operation.
        module: The name of the innermost module of the model that was running. The model itself is
            "".
        node: In the backward pass, the sequence number of the running autograd node; -1 in a hook.
        maker: The site that created the operation's autograd node, if that was seen. In the forward
            pass it is this site, or the first site in the same autograd Function.
    """

    op: str
    line: Line | None = None
    user_line: Line | None = None
    function_line: Line | None = None
    module: str | None = None
    node: int | None = None
    maker: Site | None = None
    in_checkpoint: bool = False
    in_scaler: bool = False
    in_layer: bool = False  # One of torch's own layers called it, and no line of the user's.
    instruction: tuple[int, int] | None = None  # Equal for the operators of one Python call.
    in_function: bool = False
    is_recomputed: bool = False

    @property
    def is_backward(self) -> bool:
        return self.node is not None


class _Role(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    LAYER = enum.auto()
    MODULE = enum.auto()
    FUNCTION = enum.auto()
    CHECKPOINT = enum.auto()
    SCALER = enum.auto()
    ENGINE = enum.auto()


_TORCH_ROLES = {
    ("torch.nn.modules.module", "_call_impl"): _Role.MODULE,
    ("torch.autograd.function", "apply"): _Role.FUNCTION,
    ("torch.autograd.graph", "_engine_run_backward"): _Role.ENGINE,
    ("torch.amp.grad_scaler", "scale"): _Role.SCALER,
}


@functools.cache
def _role(module: str, function: str, file: str) -> _Role | None:
    if module == "torch.utils.checkpoint":
        return _Role.CHECKPOINT
    if module.startswith("torch.nn.modules.") and module != "torch.nn.modules.module":
        return _Role.LAYER
    package = module.partition(".")[0]
    if package == "torch" or (package == "gradkeel" and not module.startswith("gradkeel.cli")):
        return _TORCH_ROLES.get((module, function))
    return _Role.LIBRARY if file.startswith(LIBRARY_FOLDERS) else _Role.USER


def calling_line() -> Line | None:
    """Return the line that called into gradkeel, or None if its own command did."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module = frame.f_globals.get("__name__") or ""
        if module.startswith("gradkeel.cli"):
            break
        if module.partition(".")[0] not in ("gradkeel", "torch"):
            return _line_of(frame)
        frame = frame.f_back
    return None


class Locator:
    """Finds the sites of operations that run beneath ``root``: by default, the caller's frame.

    A model that comes entirely from a package runs no user code, so ``caller`` is reported instead.
    """

    def __init__(
        self, model: nn.Module, root: FrameType | None = None, caller: Line | None = None
    ) -> None:
        self._root, self._caller = root or sys._getframe(1), caller
        self._names = {id(module): name for name, module in named_modules(model)}
        self._owners = {id(x): name.rpartition(".")[0] for name, x in named_tensors(model).items()}
        self._functions = _FunctionFrames()
        self._sequence_numbers: list[int] = []
        self._makers: list[Site] = []
        self._first_sequence_number = _get_sequence_nr()
        self._last_site = Site("")

    def locate(self, call: Call) -> Site:
        """Return the site of an intercepted call. Every call must be passed in, in order."""
        if call.is_part:  # A call on local shards has the site of the DTensor call before it.
            return self._last_site
        found = self._last_site = self.here(call.operator.name)
        # Under torch.func, a new node is the only sign that an operation is differentiated.
        is_maker = (
            found.in_function or call.operator.name != "detach"
        ) and self._register_new_node(found)
        has_node = is_maker or found.in_function or is_differentiated(call)
        if has_node and self._makers and not found.is_backward:
            found.maker = self._makers[-1]
        return found

    def here(self, op: str) -> Site:
        found, layer_line, in_module, in_formula = Site(op), None, False, False
        for role, frame in self._frames():
            if role is _Role.ENGINE:
                found.is_recomputed = in_module or found.in_checkpoint
                if found.user_line and not (in_formula or found.is_recomputed):
                    found.node = -1  # A hook of the user's.
                else:
                    self._complete_from_node(found)
                break
            if role is _Role.USER or role is _Role.LIBRARY:
                found.line = found.line or _line_of(frame)
                found.instruction = found.instruction or (id(frame), frame.f_lasti)
                if role is _Role.USER:
                    found.user_line = found.user_line or _line_of(frame)
                    if found.in_function:
                        found.function_line = found.function_line or _line_of(frame)
            elif role is _Role.LAYER and not (found.line or layer_line):
                found.in_layer, layer_line = True, _line_of(frame)
            elif role is _Role.MODULE and found.module is None:
                in_module = True
                found.module = self._names.get(id(frame.f_locals["self"]))
            elif role is _Role.FUNCTION and (function := self._functions.function_in(frame)):
                found.in_function, found.function_line = True, None
                if found.module is None and not function.__module__.startswith("torch."):
                    found.op = function.__name__
            in_formula |= role is _Role.FUNCTION
            found.in_checkpoint |= role is _Role.CHECKPOINT
            found.in_scaler |= role is _Role.SCALER
        found.line = found.line or layer_line
        found.user_line = found.user_line or self._caller or found.line
        return found

    def whole_stack(self) -> tuple[object, ...]:
        """Return a key for the call stack. Two calls share a key only if a loop made both."""
        return tuple((frame.f_code, frame.f_lasti) for _, frame in self._frames())

    def module_inputs(self) -> list[Tensor] | None:
        """Return the tensors given to the outermost of the model's modules that is running."""
        for role, frame in reversed(list(self._frames())):
            if role is _Role.MODULE and id((names := frame.f_locals)["self"]) in self._names:
                given = tensors_in((names["args"], names["kwargs"]))
                return list(filter(is_plain, map(innermost, given)))
        return None

    def model_call(self) -> Line | None:
        """Return the user's line that called the outermost module, or its ``forward`` method."""
        found, is_next = None, True
        for role, frame in self._frames():
            if role is _Role.USER and is_next:
                found, is_next = _line_of(frame), frame.f_code.co_name == "forward"
            is_next |= role is _Role.MODULE
        return found

    def function_inputs(self) -> list[Tensor] | None:
        """Return the tensors given to the user's autograd Function that is running, if one is."""
        for role, frame in self._frames():
            if role is _Role.FUNCTION:
                return list(filter(is_plain, tensors_in(self._functions.arguments_in(frame))))
            if role is _Role.MODULE or role is _Role.ENGINE or role is _Role.CHECKPOINT:
                break
        return None

    def maker_of(self, node: Node) -> Site | None:
        """Return the site of the operation that an autograd node differentiates."""
        number = node._sequence_nr()
        if not self._first_sequence_number <= number < _get_sequence_nr():
            return None
        # Writing to a view makes further nodes after the operation's, and torch.func before it.
        place = bisect.bisect_right(self._sequence_numbers, number) - 1
        is_exact = place >= 0 and self._sequence_numbers[place] == number
        following = self._makers[place + 1 : place + 2]
        if not is_exact and following and following[0].op == _snake_case(node):
            return following[0]
        return self._makers[place] if place >= 0 else None

    def _frames(self) -> Iterator[tuple[_Role, FrameType]]:
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_name not in _ENTRY_POINTS:
            frame = frame.f_back
        while frame and frame is not self._root:
            code = frame.f_code
            if role := _role(frame.f_globals.get("__name__") or "", code.co_name, code.co_filename):
                yield role, frame
            if self._functions.has(frame):
                yield _Role.FUNCTION, frame
            frame = frame.f_back

    def _register_new_node(self, maker: Site) -> bool:
        number = _get_sequence_nr() - 1
        is_new = number >= (
            self._sequence_numbers[-1] + 1
            if self._sequence_numbers
            else self._first_sequence_number
        )
        if is_new:
            self._sequence_numbers.append(number)
            self._makers.append(maker)
        return is_new

    def _complete_from_node(self, found: Site) -> None:
        node = torch._C._current_autograd_node()
        maker = self.maker_of(node) if node else None
        if maker:
            found.line = found.line or maker.line
            found.user_line = found.user_line or maker.user_line
            found.module = maker.module if found.module is None else found.module
        elif (param := getattr(node, "variable", None)) is not None and found.module is None:
            found.module = self._owners.get(id(param))
        if not found.is_recomputed:
            found.node, found.maker = node._sequence_nr() if node else -1, maker
            found.op = _differentiated_op(node, maker) if node else found.op


def _line_of(frame: FrameType) -> Line:
    return Line(frame.f_code.co_filename, frame.f_lineno)


def is_differentiated(call: Call) -> bool:
    """Whether autograd records this call, supposing that it has a derivative."""
    return (
        torch.is_grad_enabled()
        and call.operator.name != "detach"
        and any(tensor.requires_grad for tensor in call.inputs)
    )


def _differentiated_op(node: Node, maker: Site | None) -> str:
    function = getattr(node, "_forward_cls", None)
    if function and not function.__module__.startswith("torch."):
        return str(function.__name__)
    return maker.op if maker else _snake_case(node)


def _snake_case(node: Node) -> str:
    name = re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


# From torch 2.14 on, apply() is written in C, and only the forward() that it calls has a frame.
_APPLY_HAS_A_FRAME = inspect.ismethod(Function.apply)


class _FunctionFrames:
    """The forward methods of all Functions, where they are needed to recognize one."""

    def __init__(self) -> None:
        self._owners: dict[CodeType, type] = {}
        pending: list[type[Function]] = [] if _APPLY_HAS_A_FRAME else [Function]
        for kind in pending:
            pending += kind.__subclasses__()
            if code := getattr(inspect.unwrap(kind.forward), "__code__", None):
                self._owners.setdefault(code, kind)

    def has(self, frame: FrameType) -> bool:
        code = frame.f_code
        # A Function that was defined after __init__ is recognized by its ctx argument.
        is_late = code.co_name == "forward" and code.co_varnames[:1] == ("ctx",)
        return code in self._owners or (is_late and not _APPLY_HAS_A_FRAME)

    def function_in(self, frame: FrameType) -> type | None:
        """Return the Function whose ``apply`` or ``forward`` runs in a frame; None in backward."""
        if not self.has(frame):
            return frame.f_locals.get("cls")
        first = next(iter(self.arguments_in(frame)), None)
        own = getattr(first, "_forward_cls", None) if isinstance(first, FunctionCtx) else None
        return own or self._owners.get(frame.f_code)

    def arguments_in(self, frame: FrameType) -> Any:
        if not self.has(frame):
            return frame.f_locals["args"]
        names, rest, _, values = inspect.getargvalues(frame)
        return [values.get(name) for name in (*names, rest) if name]
