"""What the tools assume of DDP's, FSDP2's and the collectives' insides, where a change is silent.

All else that they rely on raises in tests/distributed if it changes.
"""

import inspect

import pytest
import torch
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.nn.parallel import DistributedDataParallel

from gradkeel._compat.dispatch import Call
from gradkeel._compat.sharding.collectives import only_filled_by, only_waits, ranks_in


@pytest.mark.parametrize(
    ("caller", "overridden"),
    [
        (DistributedDataParallel.forward, "self._pre_forward("),
        (DistributedDataParallel.forward, "self._post_forward("),
        (FSDPState._pre_forward, "self._root_pre_forward("),
        (FSDPState._pre_forward, ".pre_forward("),
        (FSDPState._post_forward, ".post_forward("),
        (FSDPState._register_pre_backward_hook, "self._pre_backward"),
        (FSDPParamGroup.reshard, "self._to_sharded("),
    ],
)
def test_an_overridden_method_is_looked_up_at_each_call(caller, overridden):
    assert overridden in inspect.getsource(caller)


def test_a_collective_names_its_group_and_its_outputs():
    output, given = torch.empty(2), torch.ones(1)
    gather = Call(torch.ops.c10d._allgather_base_.default, (output, given), {})
    assert [x is output for x in only_filled_by(gather)] == [True]
    assert "process_group" in gather.operator.argument_names
    functional = Call(torch.ops._c10d_functional.all_reduce.default, (given, "sum"), {})
    assert "group_name" in functional.operator.argument_names
    wait = Call(torch.ops._c10d_functional.wait_tensor.default, (given,), {})
    assert (only_waits(wait), ranks_in(wait)) == (True, None)
