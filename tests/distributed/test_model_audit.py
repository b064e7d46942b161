"""audit_model on a sharded model, and on one that goes around its DDP wrapper."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradkeel import GradkeelError, audit_model
from tests.distributed.layouts import (
    Net,
    assert_trains_on,
    batch_for,
    on_shard,
    sharded,
    state_of,
    terms_of,
)
from tests.helpers import assert_identical
from tests.losses.helpers import Heads, marked_line


def without_grad(x):
    with torch.no_grad():
        return x * 2


def faulty(tap):
    """It has a fault of every kind, and a layer that starts at zero, which is none."""
    model = Net()
    model.blocks[0].tap = tap
    model.spare, model.hidden = nn.Linear(3, 1), [nn.Parameter(torch.ones(()))]
    nn.init.zeros_(model.blocks[1].down.weight)
    return model


def finds_what_one_process_finds(layout, tap):
    def audit(model):
        model.head.bias.requires_grad_(False)
        optimizer = torch.optim.SGD(x for x in model.parameters() if x is not model.side.bias)
        terms = terms_of(model, batch_for(layout))
        return audit_model(model, lambda: terms() | {"scale": model.hidden[0] * 2}, optimizer)

    model, alone = sharded(layout, faulty(tap))
    before = state_of(model)
    found, expected = audit(model), audit(alone)
    assert (len(expected.findings), len(expected.notes)) == (4, 1)
    assert found == expected
    assert_identical(state_of(model), before)


@pytest.mark.parametrize(
    ("layout", "tap"),
    [
        ("blocks", torch.detach),
        ("mixed", torch.round),
        ("tp", without_grad),
        ("dtensors", torch.detach),
        ("sequence", torch.round),
    ],
)
def test_the_findings_are_those_of_one_process(ranks, layout, tap):
    ranks.run(2, finds_what_one_process_finds, layout, tap)


def finds_nothing_in_a_healthy_model(layout):
    (model, _), x = sharded(layout), batch_for(layout)
    optimizer = torch.optim.SGD(model.parameters())
    # What is zero for one rank's batch or in one rank's shard is not zero as a whole.
    model.blocks[0].tap = lambda hidden: hidden * dist.get_rank()
    with torch.no_grad():
        model(x)  # This leaves FSDP2's root gathered.
    audit = audit_model(model, terms_of(model, x), optimizer)
    assert (audit.findings, audit.checked, audit.notes) == ([], 18, ())
    model.blocks[0].tap = model.blocks[1].tap
    assert_trains_on(model, layout)


def blames_the_last_stop_of_any_rank(layout):
    (model, _), x = sharded(layout), batch_for(layout)
    model.blocks[0].tap = lambda hidden: hidden.round() * dist.get_rank()
    assert {x.cause for x in audit_model(model, terms_of(model, x)).findings} == {"round"}


def names_the_rank(layout):
    (model, _), x = sharded(layout), batch_for(layout)
    model.blocks[0].tap = lambda h: on_shard(lambda x: (x * 0 + 1 - dist.get_rank()).sqrt(), h)
    (finding,) = audit_model(model, lambda: sum(x.mean() for x in model(x))).findings[:1]
    assert (finding.kind, finding.cause) == ("nonfinite", "sqrt")
    assert finding.message.endswith("It began on rank 1.")

    model.blocks[0].tap = lambda hidden: (
        hidden / math.sqrt(-dist.get_rank()) if dist.get_rank() else hidden
    )
    with pytest.raises(ValueError if dist.get_rank() else GradkeelError, match="math domain"):
        audit_model(model, terms_of(model, x))


@pytest.mark.parametrize(
    "job", [finds_nothing_in_a_healthy_model, blames_the_last_stop_of_any_rank, names_the_rank]
)
@pytest.mark.parametrize("layout", ["blocks", "tp"])
def test_ranks_that_differ(ranks, job, layout):
    ranks.run(2, job, layout)


def blames_no_collective_for_a_cut():
    def audit(model):
        return audit_model(model, torch.no_grad()(terms_of(model, batch_for("sequence"))))

    found, expected = map(audit, sharded("sequence"))
    assert {finding.cause for finding in found.findings} == {"no_grad"}
    assert found == expected


def finds_a_cut_on_one_rank():
    (model, _), x = sharded("blocks"), batch_for("blocks")
    terms = terms_of(model, x, lambda z: z.detach() if dist.get_rank() else z)
    (finding,) = audit_model(model, terms).findings
    assert (finding.cause, finding.params) == ("detach", ("side.weight", "side.bias"))
    assert "only on rank 1" in finding.message


def loss_of(outputs):
    return sum(output.sum() for output in outputs)


def finds_a_call_of_the_inner_module():
    wrapper, x = DistributedDataParallel(inner := Heads()), torch.randn(6, 4)

    def loss():
        with torch.no_grad():
            wrapper(x)
        return loss_of(wrapper.module(x))  # here

    names = tuple(name for name, _ in inner.named_parameters())
    for model in wrapper, inner:
        (finding,) = audit_model(model, loss).findings
        assert (finding.kind, finding.cause) == ("not_averaged", "inner_module")
        assert (finding.params, finding.file, finding.line) == (names, __file__, marked_line(loss))
    assert "No averaging over the ranks for trunk.weight" in str(finding)

    both = nn.ModuleDict({"good": DistributedDataParallel(nn.Linear(4, 4)), "bad": wrapper})
    (finding,) = audit_model(both, lambda: loss_of(inner.forward(both["good"](x)))).findings
    assert finding.params == tuple(f"bad.{name}" for name in names)


def accepts_proper_calls():
    wrapper, x = DistributedDataParallel(inner := Heads()), torch.randn(6, 4)
    forward = wrapper.forward

    def beside():
        return wrapper.module.trunk(x).sum() + loss_of(wrapper(x)) + wrapper.module.head.bias.sum()

    for model, context, loss in [
        (wrapper, contextlib.nullcontext(), beside),
        (inner, wrapper.no_sync(), lambda: loss_of(wrapper(x))),
        (inner, contextlib.nullcontext(), lambda: loss_of(forward(x))),
    ]:
        with context:
            assert audit_model(model, loss).ok

    dropped = DistributedDataParallel(alone := Heads())
    dropped.cycle = [dropped]
    del dropped
    assert audit_model(alone, lambda: loss_of(alone(x))).ok


@pytest.mark.parametrize(
    "job",
    [
        blames_no_collective_for_a_cut,
        finds_a_cut_on_one_rank,
        finds_a_call_of_the_inner_module,
        accepts_proper_calls,
    ],
)
def test_on_two_ranks(ranks, job):
    ranks.run(2, job)
