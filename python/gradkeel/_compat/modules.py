"""A model's parts: their names without wrappers, the tables that hold them, and changes."""

import contextlib
import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._script import RecursiveScriptModule
from torch.nn.parallel import DataParallel, DistributedDataParallel

from gradkeel._compat.deepspeed import is_engine

# Where torch.compile, FSDP1 and the checkpoint wrapper keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# The attributes in which a module registers its children and its tensors.
REGISTRIES = ("_modules", "_parameters", "_buffers")
_HAS_EXPORTING_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    """Return whether torch.export is tracing the model.

    On torch 2.10, ``torch.compiler.is_exporting()`` is also true under ``torch.compile``, so this
    reads the flag behind it. Torch 2.16 has no such flag, and its function is right.
    """
    if _HAS_EXPORTING_FLAG:
        return torch.compiler._is_exporting_flag
    return torch.compiler.is_exporting()


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module once, in the usual order. A wrapper shares the name of what it wraps."""
    pending, seen = [("", model)], set()
    while pending:
        name, module = pending.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        yield name, module
        is_parallel = isinstance(module, DataParallel | DistributedDataParallel) or is_engine(
            module
        )
        for key, child in reversed(list(module.named_children())):
            pending.append((name if is_parallel or key in _WRAPPED else _join(name, key), child))


def named_tensors(model: nn.Module, *, buffers: bool = False) -> dict[str, Tensor]:
    """Return the parameters, or the buffers. A shared one has the first of its names."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, module in named_modules(model):
        own = module.named_buffers if buffers else module.named_parameters
        for key, tensor in own(recurse=False):
            found.setdefault(id(tensor), (_join(name, key), tensor))
    return dict(found.values())


def without_wrappers(name: str) -> str:
    """Drop each part of a name that a wrapper may have added, such as DDP's "module"."""
    *path, last = name.split(".")
    return ".".join([*(part for part in path if part not in (*_WRAPPED, "module")), last])


def names_with_wrappers(model: nn.Module) -> dict[int, str]:
    """Return the parameters' names by id, with all wrappers' prefixes but torch.compile's."""
    return {id(x): name.replace("_orig_mod.", "") for name, x in model.named_parameters()}


def _join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: param for name, param in named_tensors(model).items() if param.requires_grad}


def tensor_tables(module: nn.Module) -> list[Any]:
    """Return the mappings that hold a module's own parameters, buffers and other attributes."""
    return [module._parameters, module._buffers, vars(module)]


def has_lazy_tensors(module: nn.Module) -> bool:
    """Whether its own parameters or buffers wait for a first input. It may be half built."""
    tables = (vars(module).get(name, {}) for name in ("_parameters", "_buffers"))
    return any(nn.parameter.is_lazy(x) for table in tables for x in table.values())


def scripted_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the tensors and numbers that a scripted module keeps in C++. Others have none."""
    if not issubclass(type(module), RecursiveScriptModule):
        return {}
    scripted: Any = module
    values = {name: scripted._c.getattr(name) for name in scripted._concrete_type.get_attributes()}
    return {name: x for name, x in values.items() if isinstance(x, Tensor | int | float | None)}


def set_scripted_attribute(module: Any, name: str, value: object) -> None:
    module._c.setattr(name, value)


def is_joining(wrapper: DistributedDataParallel) -> bool:
    """Whether the wrapper is under ``join()``, which lets ranks run out of data."""
    return bool(wrapper._join_config.enable)


@contextlib.contextmanager
def swapping_tensors(model: nn.Module, replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Replace the parameters, buffers and tensor attributes of a model inside the block.

    Unlike with ``functional_call``, the block can take in the backward pass, in which a checkpoint
    reads them again.
    """
    tables = [table for module in model.modules() for table in tensor_tables(module)]
    swaps = [
        (table, key, x) for table in tables for key, x in table.items() if isinstance(x, Tensor)
    ]
    try:
        for table, key, own in swaps:
            table[key] = replace(own)
        yield
    finally:
        for table, key, own in swaps:
            table[key] = own


def module_behind(function: Callable[..., Any]) -> nn.Module:
    """Return the module that a callable is, is bound to, or refers to.

    If it refers to several modules or to none, return a new module that holds them as children.
    """
    owner = getattr(function, "__self__", function)
    if isinstance(owner, nn.Module):
        return owner
    named: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        named = {f"arg{index}": value for index, value in enumerate(function.args)}
        named |= function.keywords | {"function": module_behind(function.func)}
    else:
        with contextlib.suppress(TypeError, ValueError):
            variables = inspect.getclosurevars(inspect.unwrap(function))
            named = {**variables.globals, **variables.nonlocals}
        named |= getattr(owner, "__dict__", {}) if not inspect.ismodule(owner) else {}
    found = {
        name: value
        for name, value in named.items()
        if isinstance(value, nn.Module) and (value._modules or type(value) is not nn.Module)
    }
    if len(found) == 1:
        return next(iter(found.values()))
    holder = nn.Module()
    holder._modules.update(found)  # add_module would refuse a name such as "train".
    return holder


class ModuleStructure:
    """Detects changes to a model from each module's own dicts, which is faster than walking it.

    Attributes:
        parameter_views: Live views of the parameters of each module that had some.
    """

    def __init__(self, model: nn.Module) -> None:
        # A TorchScript module's tables are not dicts, and cannot change.
        modules = [x for x in model.modules() if isinstance(x._parameters, dict)]
        self.parameter_views = [x._parameters.values() for x in modules if x._parameters]
        self._children = [x._modules for x in modules if x._modules]
        self._children_before = [children.copy() for children in self._children]
        self._empty_dicts = [x for m in modules for x in (m._parameters, m._modules) if not x]

    def has_changed(self) -> bool:
        """Whether anything has changed that ``parameter_views`` would not show."""
        return self._children != self._children_before or any(self._empty_dicts)


def is_wrapper(module: nn.Module) -> bool:
    """Whether the module is only a wrapper, such as DDP or the result of torch.compile."""
    is_parallel = isinstance(module, DataParallel | DistributedDataParallel) or is_engine(module)
    return is_parallel or any(key in _WRAPPED for key, _ in module.named_children())


def replicated_by(wrapper: DistributedDataParallel) -> list[nn.Parameter]:
    """Return the parameters that DDP keeps the same, without those that it was told to ignore."""
    return list(wrapper._module_parameters)


def is_built(module: nn.Module) -> bool:
    """Whether its constructor has got far enough for it to be asked for its parts."""
    return "_modules" in vars(module)


def hold_as_parameter(holder: Any, name: str, tensor: Tensor) -> None:
    """Like ``register_parameter``, but also accepts a plain tensor, as an optimizer does."""
    holder._parameters[name] = tensor


class OwnHook:
    """A forward hook or pre-hook that the copies and the pickles of its module do not get."""

    def __init__(self, module: nn.Module, method: Callable[..., None]) -> None:
        self._method = method
        for hooks in _hook_tables(module):
            hooks.__reduce_ex__ = functools.partial(_reduce_without_own_hooks, hooks)

    def __call__(self, *args: Any) -> None:
        self._method(*args)


def _hook_tables(module: nn.Module) -> list[Any]:
    return [module._forward_pre_hooks, module._forward_hooks]


def _reduce_without_own_hooks(hooks: dict[int, Any], _: int) -> tuple[Any, ...]:
    others = [item for item in hooks.items() if not isinstance(item[1], OwnHook)]
    return OrderedDict, (), None, None, iter(others)


@contextlib.contextmanager
def without_own_hooks(model: nn.Module) -> Iterator[None]:
    tables = (hooks for module in model.modules() for hooks in _hook_tables(module))
    own = [(x, key, hook) for x in tables for key, hook in x.items() if isinstance(hook, OwnHook)]
    for hooks, key, _ in own:
        del hooks[key]
    try:
        yield
    finally:
        for hooks, key, hook in own:
            hooks[key] = hook
