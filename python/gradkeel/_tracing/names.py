"""The names of a model's parts, the same with and without the wrappers around them."""

from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

# Where torch.compile, FSDP1 and the checkpoint wrapper keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module once, in the usual order. A wrapper shares the name of what it wraps."""
    pending, seen = [("", model)], set()
    while pending:
        name, module = pending.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        yield name, module
        is_parallel = isinstance(module, DataParallel | DistributedDataParallel)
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


def _join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: param for name, param in named_tensors(model).items() if param.requires_grad}
