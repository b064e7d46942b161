"""Who takes part in an intercepted collective, and where its results go."""

import sys
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradkeel._compat.dispatch import Call, tensors_in

# These pass on their input, which a collective has written or is still writing.
_WAITS = ("wait_tensor", "wrap_tensor_autograd")
_POINT_TO_POINT = ("send", "recv", "p2p")
_REDISTRIBUTING = (
    "torch.distributed.tensor._redistribute",
    "torch.distributed._functional_collectives",
)


def is_redistributing() -> bool:
    """Whether torch is calling us while it cuts a tensor up for a collective, or joins one."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") not in _REDISTRIBUTING:
        frame = frame.f_back
    return frame is not None


def only_waits(call: Call) -> bool:
    return call.operator.is_collective and call.operator.name in _WAITS


def ranks_in(call: Call) -> tuple[int, ...] | None:
    """Return the ranks that must all make this call, or None if it is no such collective."""
    if not call.operator.is_collective or any(x in call.operator.name for x in _POINT_TO_POINT):
        return None
    group: Any = call.arguments.get("process_group", call.arguments.get("group_name"))
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[attr-defined, arg-type]
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    return None if group is None else tuple(dist.get_process_group_ranks(group))


def only_filled_by(call: Call) -> list[Tensor]:
    """Return the arguments that a collective overwrites without sending them."""
    return tensors_in([x for name, x in call.arguments.items() if name.startswith("out")])


def received_by(call: Call, result: object) -> list[Tensor]:
    """Return the tensors that a collective fills, even if it returns only a Work handle."""
    return tensors_in(result) or tensors_in(call.args[0])


def run_to_the_end(call: Call) -> list[Tensor]:
    """Run a collective, and return what it has received once that is there."""
    result = call.run()
    for item in result if isinstance(result, tuple) else (result,):
        if isinstance(item, torch.ScriptObject):
            dist.Work.unbox(item).wait()
    received = received_by(call, result)
    if call.operator.namespace != "c10d":
        received = list(map(torch.ops._c10d_functional.wait_tensor, received))
    return received
