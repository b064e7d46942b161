"""All ranks must stop together, whichever one had the bad batch."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.nn.functional import all_reduce
from torch.nn.parallel import DistributedDataParallel

from gradkeel import LossDebugger, NonFiniteGradientError
from gradkeel.integrations._probe import ProbeCallback
from tests.helpers import assert_identical
from tests.losses.helpers import Heads, check, rooted, with_suspect


def wrapped(**options):
    model = Heads()
    model.register_buffer("broadcast", torch.zeros(1))
    return DistributedDataParallel(model, **options)


def bad_on_rank_1(z):
    return rooted(z) if dist.get_rank() == 1 else z.square().mean()


def told(error):
    return [(fault.rank, fault.term, fault.op, fault.rows) for fault in error.value.report.faults]


def assert_trains_on(model):
    model.zero_grad()
    LossDebugger(model).backward(with_suspect(torch.sum, model)[1])
    grads = [torch.empty(8) for _ in range(2)]
    dist.all_gather(grads, model.module.trunk.bias.grad)
    assert_identical(*grads)


def stops_together(case):
    torch.manual_seed(dist.get_rank())
    model = wrapped(**{case: True} if case in ("static_graph", "find_unused_parameters") else {})
    scaler = torch.amp.GradScaler("cpu") if case == "scaler" else None
    debugger = LossDebugger(model.module if case == "inner" else model, scaler=scaler)
    for _ in range(2):
        context = model.no_sync() if case == "no_sync" else contextlib.nullcontext()
        with context, pytest.raises(NonFiniteGradientError, match="on rank 1") as raised:
            debugger.backward(with_suspect(bad_on_rank_1, model)[1])
        assert told(raised) == [(1, "suspect", "sqrt", (2,))]
        assert raised.value.report.faults[0].params[0] == "trunk.weight"
        assert_trains_on(model)


@pytest.mark.parametrize(
    "case", ["plain", "inner", "no_sync", "scaler", "static_graph", "find_unused_parameters"]
)
def test_all_ranks_stop_together(ranks, case):
    ranks.run(2, stops_together, case)


def blames_the_sender():
    model = wrapped()
    _, terms = with_suspect(lambda z: bad_on_rank_1(all_reduce(z)), model)
    with pytest.raises(NonFiniteGradientError) as raised:
        LossDebugger(model).backward(terms)
    assert told(raised) == [(1, "suspect", "sqrt", (2,))]


def checks_alone():
    model = wrapped()
    assert_trains_on(model)
    if dist.get_rank() == 1:
        assert check(*with_suspect(rooted, model)).faults[0].op == "sqrt"
    assert_trains_on(model)


def probes_together():
    model, terms = with_suspect(bad_on_rank_1)
    probe = ProbeCallback(terms, None)
    probe._begin(model, 0)
    with pytest.raises(NonFiniteGradientError) as raised:
        probe._check(terms, 0, 0)
    assert told(raised) == [(1, "suspect", "sqrt", (2,))]


def empty_on_rank_1(z):
    return z[: 1 - dist.get_rank()].mean()


def reports_a_nan_value_and_goes_on():
    model = wrapped()
    debugger = LossDebugger(model, verbose=False)
    debugger.backward(with_suspect(empty_on_rank_1, model)[1])
    (fault,) = debugger.last_report.faults
    assert (fault.rank, fault.kind, fault.op) == (1, "nan_value", "mean")
    assert_trains_on(model)

    _, terms = with_suspect(lambda z: z[:0].mean() if dist.get_rank() == 0 else rooted(z), model)
    with pytest.raises(NonFiniteGradientError) as raised:
        debugger.backward(terms)
    assert told(raised) == [(1, "suspect", "sqrt", (2,)), (0, "suspect", "mean", None)]


def reports_a_nan_value_under_fsdp2():
    model = Heads()
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    debugger = LossDebugger(model, verbose=False)
    debugger.backward(with_suspect(empty_on_rank_1, model)[1])
    (fault,) = debugger.last_report.faults
    assert (fault.rank, fault.kind, fault.op) == (1, "nan_value", "mean")


def stops_fsdp1_without_a_diagnosis():
    model = FullyShardedDataParallel(Heads(), device_id=torch.device("cpu"))
    debugger = LossDebugger(model, verbose=False)
    debugger.backward(with_suspect(torch.sum, model)[1])
    with pytest.raises(NonFiniteGradientError, match="FSDP1"):
        debugger.backward(with_suspect(bad_on_rank_1, model)[1])
    with pytest.raises(NotImplementedError, match="unsharded copy"):
        debugger.check(dict)


@pytest.mark.parametrize(
    "job",
    [
        blames_the_sender,
        checks_alone,
        reports_a_nan_value_and_goes_on,
        probes_together,
        reports_a_nan_value_under_fsdp2,
        stops_fsdp1_without_a_diagnosis,
    ],
)
def test_on_two_ranks(ranks, job):
    ranks.run(2, job)
