"""The loss debugger under FSDP2 and tensor parallelism, with a fault on some of the ranks."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_gather
from torch.distributed.tensor import DTensor, Partial, parallel

from gradkeel import BGEAdam, GradkeelError, LossDebugger, NonFiniteGradientError
from gradkeel.integrations._probe import ProbeCallback
from tests.distributed.layouts import (
    ON_FOUR_RANKS,
    ON_TWO_RANKS,
    Net,
    assert_trains_on,
    batch_for,
    on_shard,
    sharded,
    state_of,
    terms_of,
    unchanged,
)
from tests.distributed.setups import mesh_of
from tests.helpers import assert_identical
from tests.losses.helpers import marked_line


def in_row(row, value, like):
    """Return ones, except in one row."""
    return torch.ones_like(like).index_fill(0, torch.tensor([row]), value)


def steep_in_row_2(x):
    return ((x.square() + 1) * in_row(2, 0, x)).sqrt()  # here


def undefined_in_row_4(x):
    return ((x.square() + 1) * in_row(4, -1, x)).log()  # here


def on_ranks(ranks, function):
    return function if dist.get_rank() in ranks else unchanged


def plant(model, ranks, function, block=0):
    model.blocks[block].tap = lambda x: on_shard(on_ranks(ranks, function), x)


def check(model, terms):
    return LossDebugger(model, verbose=False).check(terms)


def stopped(model, terms, **settings):
    with pytest.raises(NonFiniteGradientError) as raised:
        LossDebugger(model, verbose=False, **settings).backward(terms)
    return raised.value


def told(report, term="suspect"):
    return [(x.rank, x.op, x.phase, x.rows) for x in report.faults if x.term == term]


def stops_and_goes_on(layout):
    (model, _), x, last = sharded(layout), batch_for(layout), dist.get_world_size() - 1
    plant(model, [last], steep_in_row_2)
    error = stopped(model, lambda: model(x)[0].mean())
    assert f"on rank {last}" in str(error)
    assert told(error.report, "loss") == [(last, "sqrt", "backward", (2,))]
    (fault,) = error.report.faults
    assert (fault.file, fault.line) == (__file__, marked_line(steep_in_row_2))
    assert (fault.module, fault.params[-1]) == ("blocks.0", "blocks.0.up.bias")
    plant(model, [], None)
    assert_trains_on(model, layout)


@pytest.mark.parametrize("layout", ON_TWO_RANKS + ON_FOUR_RANKS)
def test_all_ranks_stop_with_one_report_and_can_go_on(ranks, layout):
    ranks.run(4 if layout in ON_FOUR_RANKS else 2, stops_and_goes_on, layout)


def blames_where_it_began(layout, place, guilty):
    (model, _), x = sharded(layout), batch_for(layout)
    expected = None, "input", None
    if place == "forward":
        plant(model, guilty, undefined_in_row_4)
        expected = "log", "forward", (4,)
    elif place == "data":
        x[3, 1, 2] = math.nan if dist.get_rank() in guilty else 0
        expected = None, "input", (3,)
    elif dist.get_rank() in guilty:
        model.blocks[1].up.weight.detach().to_local()[0, 0] = math.nan
    report = check(model, lambda: model(x)[0].mean())
    assert told(report, "loss") == [(rank, *expected) for rank in guilty]
    assert place != "weight" or "the parameter blocks.1.up.weight" in report.faults[0].message


@pytest.mark.parametrize(
    ("layout", "place", "guilty"),
    [
        ("blocks", "forward", [0]),
        ("mixed", "data", [1]),
        ("mixed", "weight", [1]),
        ("root", "weight", [0, 1]),
        ("sequence", "forward", [0, 1]),
        ("dtensors", "forward", [0]),
        ("sequence", "data", [0]),
        ("tp", "weight", [1]),
    ],
)
def test_the_blame_goes_to_the_rank_where_it_began(ranks, layout, place, guilty):
    ranks.run(2, blames_where_it_began, layout, place, guilty)


def agrees_with_one_process(layout):
    (model, alone), x = sharded(layout), batch_for("tp")
    debugger, reference = LossDebugger(model, keep_grads=True), LossDebugger(alone, keep_grads=True)
    for each, own in (debugger, model), (reference, alone):
        each.backward(terms_of(own, x))
    before = state_of(model)
    found, expected = debugger.check(terms_of(model, x)), reference.check(terms_of(alone, x))
    assert_identical(state_of(model), before)
    assert (found.faults, found.unreached) == ([], ())
    for name, term in expected.terms.items():
        assert found.terms[name].value == pytest.approx(term.value, rel=1e-5)
        assert found.terms[name].param_norms == pytest.approx(term.param_norms, rel=1e-4)
        assert found.terms[name].cosines == pytest.approx(term.cosines, rel=1e-4)
    for entry, own in zip(debugger.logs, reference.logs, strict=True):
        assert entry.values == pytest.approx(own.values, rel=1e-5)
        assert list(entry.grads) == list(own.grads)
        assert entry.grad_norm == pytest.approx(own.grad_norm, rel=1e-4)


def has_a_term_on_one_rank_only(layout):
    (model, _), x = sharded(layout), batch_for(layout)

    def terms():
        prediction, z = model(x)
        suspect = steep_in_row_2(z).mean() if dist.get_rank() == 1 else None
        return {"suspect": suspect, "fit": prediction.mean() + z.mean()}

    report = stopped(model, terms).report
    assert told(report) == [(1, "sqrt", "backward", (2,))]
    assert len(report.faults) == 1
    assert "head.weight" not in report.terms["suspect"].param_norms


def keeps_stacked_terms_apart(layout):
    (model, _), x = sharded(layout), batch_for(layout)

    def terms():
        z = model(x)[1]
        both = torch.stack([z.mean(), on_shard(on_ranks([1], steep_in_row_2), z).mean()])
        return dict(zip(("fit", "suspect"), both, strict=True))

    assert [(x.term, x.rank, x.op) for x in check(model, terms).faults] == [("suspect", 1, "sqrt")]


def raises_on_one_rank(layout):
    (model, _), x, calls = sharded(layout), batch_for(layout), iter(range(9))

    def refuse(hidden):
        raise KeyError("not here")

    plant(model, [1], refuse, block=1)
    kind = KeyError if dist.get_rank() == 1 else GradkeelError
    with pytest.raises(kind, match="not here" if kind is KeyError else "rank 1 .* KeyError"):
        check(model, terms_of(model, x))

    plant(model, [1], lambda x: refuse(x) if next(calls) else steep_in_row_2(x), block=1)
    error = stopped(model, terms_of(model, x))
    assert {fault.term for fault in error.report.faults} == {None}
    assert "failed with KeyError: 'not here' (on rank 1)" in error.report.faults[0].message
    plant(model, [], None, block=1)
    assert_trains_on(model, layout)


@pytest.mark.parametrize(
    ("job", "layout"),
    [
        *((agrees_with_one_process, layout) for layout in ("blocks", "dtensors", "sequence")),
        *((has_a_term_on_one_rank_only, layout) for layout in ("blocks", "tp")),
        (keeps_stacked_terms_apart, "dtensors"),
        *((raises_on_one_rank, layout) for layout in ("blocks", "tp")),
    ],
)
def test_under_both_kinds_of_sharding(ranks, job, layout):
    ranks.run(2, job, layout)


def accumulates_without_reducing(layout):
    (model, _), x = sharded(layout), batch_for(layout)
    (untouched, _), debugger = sharded(layout), LossDebugger(model)
    for each in model, untouched:
        each.set_requires_gradient_sync(False)
        each.set_reshard_after_backward(False)
    debugger.backward(terms_of(model, x))
    sum(terms_of(untouched, x)().values()).backward()
    assert debugger.check(terms_of(model, x)).ok
    for each in model, untouched:
        each.set_requires_gradient_sync(True)
        each.set_reshard_after_backward(True)
        sum(terms_of(each, x)().values()).backward()
    assert_identical(state_of(model), state_of(untouched))

    model.set_requires_gradient_sync(False)
    error = stopped(model, terms_of(model, x, on_ranks([0], steep_in_row_2)))
    assert told(error.report) == [(0, "sqrt", "backward", (2,))]
    model.set_requires_gradient_sync(True)
    assert_trains_on(model, layout)


@pytest.mark.parametrize("layout", ["blocks", "mixed"])
def test_gradients_that_wait_for_their_reduction(ranks, layout):
    ranks.run(2, accumulates_without_reducing, layout)


def uses_the_shards_in_a_term():
    (model, _), x = sharded("blocks"), batch_for("blocks")

    def terms():
        fit = model(x)[0].mean()
        return {"fit": fit, "suspect": model.blocks[0].norm.bias.full_tensor().sqrt().sum()}

    (fault, _) = check(model, terms).faults
    assert (fault.term, fault.op, fault.params) == ("suspect", "sqrt", ("blocks.0.norm.bias",))
    assert_trains_on(model, "blocks")


def leaves_a_sharded_teacher_intact():
    (model, _), (teacher, _), x = sharded("root"), sharded("root"), batch_for("root")

    def terms():
        with torch.no_grad():
            target = teacher(x)[0] + 1
        return (model(x)[0] - target).square().mean()

    assert check(model, terms).ok
    assert_trains_on(teacher, "root")


def tells_a_harmless_nan_from_a_harmful_one():
    """Both ranks send NaN into one all-gather, and only the second rank's is used."""
    model = nn.Sequential(nn.Linear(5, 4))
    parallel.parallelize_module(model, mesh_of(2), {"0": parallel.ColwiseParallel()})

    def terms():
        hidden = model(batch_for("tp")[:, 0])
        spoilt = hidden + undefined_in_row_4(hidden.detach())
        gathered = DTensor.from_local(spoilt, mesh_of(2), model[0].weight.placements)
        return gathered.full_tensor()[6:].square().mean()

    assert [(fault.rank, fault.op) for fault in check(model, terms).faults] == [(1, "log")]


def follows_a_collective_of_the_users():
    (model, _), x = sharded("root"), batch_for("root")

    def terms():
        z = model(x)[1]
        own = z + undefined_in_row_4(z.detach())
        return all_gather(own)[1].square().mean()

    assert [(fault.rank, fault.op) for fault in check(model, terms).faults] == [(1, "log")]


def survives_running_out_of_memory():
    (model, _), x = sharded("blocks"), batch_for("blocks")
    copy_out = "torch.distributed.fsdp._fully_shard._fsdp_param_group.foreach_all_gather_copy_out"
    is_full = dist.get_rank() == 0
    with (
        mock.patch(copy_out, side_effect=MemoryError) if is_full else contextlib.nullcontext(),
        pytest.raises(MemoryError if is_full else GradkeelError),
    ):
        check(model, terms_of(model, x))
    assert_trains_on(model, "blocks")


def blames_a_sum_that_overflows():
    (model, _), x = sharded("tp"), batch_for("tp")

    def terms():
        parts = DTensor.from_local(model(x)[1] + 3e38, mesh_of(2), [Partial()])
        return parts.full_tensor().sin().mean()

    assert {(x.op, x.phase) for x in check(model, terms).faults} == {("all_reduce", "forward")}


def names_collectives_that_differ():
    (model, _), x = sharded("tp"), batch_for("tp")
    with pytest.raises(GradkeelError, match=r"rank 0 calls all_reduce on 168 .* rank 1 .* on 84"):
        check(model, terms_of(model, x[: 6 // (1 + dist.get_rank())]))
    assert_trains_on(model, "tp")


def leaves_an_overflow_to_the_scaler():
    (model, _), x = sharded("blocks"), batch_for("blocks")
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**126)
    debugger = LossDebugger(model, scaler=scaler)
    debugger.backward(lambda: model(x)[0].sum() * (1 + 1e4 * dist.get_rank()))
    assert debugger.last_report is None
    assert not math.isfinite(debugger.logs[-1].grad_norm)
    model.zero_grad()
    error = stopped(model, terms_of(model, x, on_ranks([1], steep_in_row_2)), scaler=scaler)
    assert told(error.report) == [(1, "sqrt", "backward", (2,))]


def steps_in_the_backward_pass():
    (model, _), x = sharded("blocks"), batch_for("blocks")
    plant(model, [1], steep_in_row_2)
    optimizer = BGEAdam(model.parameters())
    with optimizer.step_in_backward():
        error = stopped(model, lambda: model(x)[0].mean())
    assert told(error.report, "loss") == [(1, "sqrt", "backward", (2,))]


def serves_the_trainers():
    model, x = Net(), batch_for("root")
    fully_shard(model, mesh=mesh_of(2))
    terms = terms_of(model, x, on_ranks([1], steep_in_row_2))
    callback = ProbeCallback(verbose=False)
    callback._begin(model, 0)
    with pytest.raises(NonFiniteGradientError) as probed:
        callback._check(terms, 0, 0)
    callback._watch(terms, 0)
    (loss := sum(terms().values())).backward()
    with pytest.raises(NonFiniteGradientError) as watched:
        callback._review(loss, 0, 0)
    for raised in probed, watched:
        assert told(raised.value.report) == [(1, "sqrt", "backward", (2,))]


@pytest.mark.parametrize(
    "job",
    [
        uses_the_shards_in_a_term,
        leaves_a_sharded_teacher_intact,
        tells_a_harmless_nan_from_a_harmful_one,
        follows_a_collective_of_the_users,
        survives_running_out_of_memory,
        blames_a_sum_that_overflows,
        names_collectives_that_differ,
        leaves_an_overflow_to_the_scaler,
        steps_in_the_backward_pass,
        serves_the_trainers,
    ],
)
def test_on_two_ranks(ranks, job):
    ranks.run(2, job)
