"""Naming parameters, and refusing those that cannot be stepped."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradkeel._backends import why_no_kernel
from gradkeel._compat.trainers import model_of_calling_trainer
from gradkeel._compat.wrappers import is_flattened_by_fsdp1
from gradkeel._distributed import local
from gradkeel._tensors import KERNEL_DTYPES, is_freed, overlaps_itself
from gradkeel._tracing import named_tensors
from gradkeel.optim._settings import Group

FLATTENED_BY_FSDP1 = (
    "Muon needs whole matrices, and FSDP1 flattens them. Use FSDP2 "
    "(torch.distributed.fsdp.fully_shard)"
)
_COMPLEX = (
    "it or its gradient is complex: keep it as a real parameter and use torch.view_as_complex() "
    "in the model, or give it to torch.optim.AdamW"
)


class ParameterFault(Exception):
    """What is wrong with a parameter, and the remedy.

    The code that catches this exception adds the parameter's name, because finding it is slow.
    """


def describe(groups: Sequence[Group], param: Tensor) -> str:
    """Return the parameter's name if it was given one, or else its index and shape."""
    places = (
        (group_index, index)
        for group_index, group in enumerate(groups)
        for index, candidate in enumerate(group["params"])
        if candidate is param
    )
    if (place := next(places, None)) is None:  # A GPU reports on a step after a delay.
        return "a parameter that has since been removed"
    group_index, index = place
    names = groups[group_index].get("param_names", ())
    if index < len(names):
        return f"parameter {names[index]!r}"
    # Trainers pass parameters without names, and adding those would change their checkpoints.
    if model := model_of_calling_trainer():
        for name, candidate in named_tensors(model).items():
            if candidate is param:
                return f"parameter {name!r}"
    shape = "" if param.is_nested else f" (shape {tuple(param.shape)})"
    return f"parameter {index} of group {group_index}{shape}"


def names_of(groups: Sequence[Group], params: Sequence[Tensor], limit: int) -> str:
    """Describe the first few parameters, and say how many more there are."""
    rest = f" and {len(params) - limit} more" if len(params) > limit else ""
    return ", ".join(describe(groups, param) for param in params[:limit]) + rest


def positions_in(groups: Sequence[Group]) -> dict[int, int]:
    """Return each parameter's index across all groups, keyed by the parameter's id."""
    params = (param for group in groups for param in group["params"])
    return {id(param): position for position, param in enumerate(params)}


def check_parameter(param: Tensor) -> None:
    """Raise ParameterFault if no back end can step this kind of parameter."""
    if param.is_nested:
        raise ParameterFault("it is a nested tensor: make each component a separate parameter")
    if param.layout != torch.strided:
        raise ParameterFault(f"it is sparse ({param.layout}): convert it with to_dense()")
    if param.is_complex():
        raise ParameterFault(_COMPLEX)
    if param.dtype not in KERNEL_DTYPES:
        raise ParameterFault(f"it is {param.dtype}: convert it with float(), or freeze it")


def check_matrix(param: Tensor) -> None:
    """Raise ParameterFault unless Muon can step the parameter."""
    if is_flattened_by_fsdp1(param):
        raise ParameterFault(FLATTENED_BY_FSDP1)
    if param.ndim < 2:
        raise ParameterFault(
            "Muon needs two or more dimensions, but this parameter has shape "
            f"{tuple(param.shape)}. Put biases and normalization weights in a group with "
            "update='adam', as BGEAdam.with_muon(model) does"
        )


def check_steppable(param: Tensor, grad: Tensor) -> None:
    """Raise ParameterFault unless some back end can step the parameter on this gradient."""
    check_parameter(param)
    if grad.layout != torch.strided:
        raise ParameterFault(
            "its gradient is sparse: build the layer with sparse=False, or give this parameter "
            "to torch.optim.SparseAdam"
        )
    if grad.is_complex():
        raise ParameterFault(_COMPLEX)
    if grad.shape != param.shape or grad.device != param.device:
        raise ParameterFault(
            f"it has shape {tuple(param.shape)} on {param.device}, but its gradient has shape "
            f"{tuple(grad.shape)} on {grad.device}: set .grad to None after replacing .data"
        )
    if is_freed(local(param)) or is_freed(local(grad)):
        raise ParameterFault(
            "its storage or its gradient's storage was freed: restore the storage before step()"
        )
    if overlaps_itself(local(param)):
        raise ParameterFault("its elements share memory, as after expand(): use a clone() instead")


def takes_kernel(param: Tensor, grad: Tensor, backend: str) -> bool:
    """Whether the kernels step this parameter. Raises ParameterFault if they must but cannot."""
    if backend == "torch":
        return False
    obstacle = why_no_kernel(local(param))
    if obstacle is None and (grad_obstacle := why_no_kernel(local(grad))):
        obstacle = f"its gradient is unsupported ({grad_obstacle})"
    if obstacle is not None and backend == "native":
        raise ParameterFault(
            f"backend='native' has no kernel for it, because {obstacle}. Pass backend='auto' to "
            "fall back to torch operations"
        )
    return obstacle is None
