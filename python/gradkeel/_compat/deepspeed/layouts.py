"""Where the model's parameters lie in the flat partitions of each ZeRO stage."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor

# Each flat tensor, with its process group and each parameter's span in it.
_Spans = Iterator[tuple[Tensor, Any, list[tuple[Tensor, slice]]]]


def spans_in(host: Any) -> _Spans:
    """Raises AttributeError or LookupError for a layout that is not known."""
    is_stage_3 = hasattr(host, "fp32_partitioned_groups_flat")
    return _sharded_spans(host) if is_stage_3 else _consecutive_spans(host)


def _consecutive_spans(host: Any) -> _Spans:
    """Stages 1 and 2 make a group's parameters views of one buffer, and cut that evenly."""
    if hasattr(host, "bf16_groups"):
        layout = host.fp32_groups_flat_partition, host.bf16_groups_flat, host.bf16_groups
    else:
        layout = host.single_partition_of_fp32_groups, host.bit16_groups_flat, host.bit16_groups
    for flat, buffer, params, group in zip(*layout, host.real_dp_process_group, strict=False):
        size, spans = flat.numel(), []
        for param in params:
            offset = (param.data_ptr() - buffer.data_ptr()) // buffer.itemsize
            if param.numel() and not 0 <= offset <= buffer.numel() - param.numel():
                raise LookupError("a parameter is not a view of its group's buffer")
            start = offset - dist.get_rank(group) * size
            spans.append((param, slice(_within(start, size), _within(start + param.numel(), size))))
        yield flat, group, spans


def _sharded_spans(host: Any) -> _Spans:
    """Stage 3 pads each parameter and cuts it evenly, and joins a rank's shards."""
    if host.offload_optimizer and any(x != "cpu" for x in host.subgroup_to_device.values()):
        raise LookupError("with partial offloading, another optimizer updates some parameters")
    groups = getattr(host, "sub_group_process_groups", None)
    for index, flat in enumerate(host.fp32_partitioned_groups_flat):
        group, start, spans = groups[index] if groups else host.dp_process_group, 0, []
        for param in host.fp16_groups[index]:
            padded = param.partition_numel()
            size = _within(param.ds_numel - dist.get_rank(group) * padded, padded)
            spans.append((param, slice(start, start + size)))
            start += padded
        yield flat, group, spans


def _within(value: int, limit: int) -> int:
    return min(max(value, 0), limit)
