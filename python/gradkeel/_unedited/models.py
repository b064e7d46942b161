"""Finding the model that an optimizer trains."""

import itertools
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from gradkeel._compat.modules import hold_as_parameter, is_built
from gradkeel._compat.trainers import model_of_calling_trainer, unwrap_optimizer
from gradkeel._compat.wrappers import calling_frames
from gradkeel._tracing import instances_of
from gradkeel.monitor import param_groups


def params_of(optimizer: Optimizer) -> dict[int, Tensor]:
    return {id(param): param for group in param_groups(optimizer) for param in group["params"]}


def optimizers_of(params: Iterable[Tensor]) -> list[Optimizer]:
    """Return every optimizer in the process that has any of these parameters, unwrapped."""
    wanted = set(map(id, params))
    built = (unwrap_optimizer(x) for x in instances_of(Optimizer) if hasattr(x, "param_groups"))
    return [x for x in dict.fromkeys(built) if not wanted.isdisjoint(params_of(x))]


def model_of(optimizer: Optimizer) -> nn.Module:
    """Return the outermost module that has the optimizer's parameters.

    If no single module has them all, return a new module that holds the separate modules and
    tensors.
    """
    left, found = params_of(optimizer), []
    roots = [model] if (model := model_of_calling_trainer()) else _roots()
    held = {id(root): set(map(id, root.parameters())) for root in roots}

    def merit(root: nn.Module) -> tuple[int, int, int]:
        """Prefer more of the optimizer's parameters, then fewer in total, then more modules.

        The second key passes over a loss module that holds both the model and a teacher. The third
        prefers a wrapper, such as DDP, to the module inside it.
        """
        own = held[id(root)]
        return len(own & left.keys()), -len(own), len(list(root.modules()))

    while roots and merit(best := max(roots, key=merit))[0]:
        found.append(best)
        left = {key: param for key, param in left.items() if key not in held[id(best)]}
    if len(found) == 1 and not left:
        return found[0]
    holder, names = nn.Module(), _variable_names()
    parts: list[nn.Module | Tensor] = [*found, *left.values()]
    for part in parts:
        base = names.get(id(part), type(part).__name__)
        choices = itertools.chain([base], (f"{base}_{n}" for n in itertools.count(2)))
        name = next(x for x in choices if not hasattr(holder, x))
        if isinstance(part, nn.Module):
            holder.add_module(name, part)
        else:
            hold_as_parameter(holder, name, part)
    return holder


def _roots() -> list[nn.Module]:
    modules = [x for x in instances_of(nn.Module) if is_built(x)]
    children = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in children]


def _variable_names() -> dict[int, str]:
    """Return the script's variable names by object id. Names in outer frames take priority."""
    names: dict[int, str] = {}
    for frame in calling_frames():
        if not frame.f_globals.get("__name__", "").startswith(("gradkeel.", "torch.")):
            variables = {**frame.f_globals, **frame.f_locals}
            names |= {id(value): name for name, value in variables.items() if name.isidentifier()}
    return names
