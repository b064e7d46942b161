"""Every way of spreading a model must train as one process does."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from gradkeel import BGEAdam, GradkeelWarning, NonFiniteGradientError, tensor_stats
from tests.distributed import setups
from tests.distributed.setups import (
    alone,
    inner,
    make_model,
    mesh_of,
    spread,
    train,
    weights,
    whole,
)
from tests.helpers import assert_identical

SHARDED = [("fsdp2", 2), ("fsdp2", 3), ("hsdp", 4), ("tp", 2), ("fsdp2+tp", 4)]
SPLIT = [("zero", 2), ("zero", 3), *SHARDED]


def assert_same_on_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    assert_identical(values, [value] * len(values))


def matches_one_process(kind, settings):
    run, single = spread(kind, make_model(), **settings), alone(make_model(), **settings)
    train(run, range(6))
    train(single, range(6))
    torch.testing.assert_close(weights(run), weights(single), rtol=0, atol=1e-5)
    assert inner(run).grad_norm == pytest.approx(single[1].grad_norm, rel=1e-5)
    assert inner(run).performance_stats().backend == settings.get("backend", "native")
    assert_same_on_all_ranks([weights(run), inner(run).grad_norm])
    if kind != "zero":
        expected = single[1].entropy_stats().to_dict()
        assert run[1].entropy_stats().to_dict() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_grad_norm": 0.1, "entropy_mode": "absolute"},
        {"max_grad_norm": 0.1, "backend": "torch"},
        {"single_pass": True},
    ],
    ids=["default", "clipped", "torch", "single pass"],
)
@pytest.mark.parametrize(("kind", "size"), [("ddp", 2), *SPLIT])
def test_it_matches_one_process(ranks, kind, size, settings):
    ranks.run(size, matches_one_process, kind, settings)


def bfloat16_replicas_agree(kind):
    run = spread(kind, make_model(dtype=torch.bfloat16), max_grad_norm=1.0, backend="native")
    before = weights(run)
    train(run, range(5))
    assert not any(map(torch.equal, weights(run), before))
    assert_same_on_all_ranks(weights(run))


@pytest.mark.parametrize(("kind", "size"), [("ddp", 2), ("hsdp", 4)])
def test_bfloat16_replicas_stay_bit_identical(ranks, kind, size):
    ranks.run(size, bfloat16_replicas_agree, kind)


def nan_on_one_rank(kind, settings):
    run = spread(kind, make_model(), **settings)
    train(run, [0])
    before = weights(run)
    setups.backward(run, 1)
    params = list(run[0].parameters())
    # Under ZeRO only a parameter's owner reads its gradient.
    victim = 2
    owns = any(param is params[victim] for param in inner(run).param_groups[0]["params"])
    if owns if kind == "zero" else dist.get_rank() == dist.get_world_size() - 1:
        grad = params[victim].grad
        (grad.to_local() if isinstance(grad, DTensor) else grad)[0, 0] = math.nan

    raises = settings.get("nonfinite") == "raise"
    expect = pytest.raises if raises else pytest.warns
    name = "another rank|parameter . of" if kind == "zero" else "0.up.weight"
    with expect(NonFiniteGradientError if raises else GradkeelWarning, match=name):
        run[1].step()
    unchanged = list(map(torch.equal, weights(run), before))
    assert unchanged == [bool(settings) or index == victim for index in range(len(params))]
    train(run, [2])
    assert inner(run).performance_stats().skips == 1
    assert_same_on_all_ranks(weights(run))


@pytest.mark.parametrize(
    "settings",
    [{}, {"nonfinite": "skip_step"}, {"nonfinite": "raise"}, {"max_grad_norm": 1.0}],
    ids=str,
)
@pytest.mark.parametrize(("kind", "size"), SPLIT)
def test_a_nan_on_one_rank_makes_all_skip(ranks, kind, size, settings):
    ranks.run(size, nan_on_one_rank, kind, settings)


def nan_in_an_undistributed_parameter():
    run = spread("tp", make_model(), nonfinite="skip_step")
    before = weights(run)
    setups.backward(run, 0)
    if dist.get_rank() == 0:
        run[0][-1].bias.grad[0] = math.inf
    with pytest.warns(GradkeelWarning, match="another rank" if dist.get_rank() else "2.bias"):
        run[1].step()
    assert_identical(weights(run), before)


def test_a_nan_in_an_undistributed_parameter_stops_the_shards_too(ranks):
    ranks.run(2, nan_in_an_undistributed_parameter)


def collectives_do_not_grow(kind, expected):
    counts = []
    for depth in (1, 6):
        run = spread(kind, make_model(depth), max_grad_norm=1.0)
        train(run, [0])
        setups.backward(run, 1)
        with torch.profiler.profile() as profile:
            inner(run).step()
        counts.append(sum(event.name.startswith("gloo:") for event in profile.events()))
    assert counts == [expected] * 2


@pytest.mark.parametrize(
    ("kind", "size", "expected"),
    [
        ("ddp", 2, 0),
        ("zero", 2, 1),
        ("fsdp2", 2, 1),
        ("hsdp", 4, 2),
        ("tp", 2, 2),
        ("fsdp2+tp", 4, 2),
    ],
)
def test_the_number_of_collectives_does_not_grow_with_the_tensors(ranks, kind, size, expected):
    ranks.run(size, collectives_do_not_grow, kind, expected)


def any_placements(backend):
    mesh, rank = mesh_of(2), dist.get_rank()
    placements = [Replicate(), Shard(0), Shard(1)]
    for dtype, scale in (torch.float32, 1.0), (torch.float32, 1e30), (torch.float64, 1e200):
        for home in placements:
            for source in [*placements, Partial(), Partial("avg")]:
                torch.manual_seed(0)
                twin, parts = (
                    torch.randn(5, 3, dtype=dtype),
                    torch.randn(2, 5, 3, dtype=dtype) * scale,
                )
                param = torch.nn.Parameter(distribute_tensor(twin.clone(), mesh, [home]))
                if source.is_partial():
                    twin.grad = parts.sum(0) if source == Partial() else parts.mean(0)
                    param.grad = DTensor.from_local(parts[rank].clone(), mesh, [source])
                else:
                    twin.grad = parts[0]
                    param.grad = distribute_tensor(parts[0], mesh, [source])
                stale = (param * param).sum()
                ours, single = (
                    BGEAdam([p], 0.1, max_grad_norm=1.0, backend=backend) for p in (param, twin)
                )
                ours.step()
                single.step()
                torch.testing.assert_close(
                    whole(ours.state[param]["exp_avg"]), single.state[twin]["exp_avg"]
                )
                torch.testing.assert_close([whole(param), whole(param.grad)], [twin, twin.grad])
                assert tensor_stats([param.grad]).norm[0] == pytest.approx(single.grad_norm)
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    stale.backward()


@pytest.mark.parametrize("backend_name", ["native", "torch"])
def test_a_gradient_may_be_placed_unlike_its_parameter(ranks, backend_name):
    ranks.run(2, any_placements, backend_name)


def zero_with_an_idle_rank():
    param = torch.nn.Parameter(torch.zeros(4))
    param.grad = torch.ones(4)
    optimizer = ZeroRedundancyOptimizer([param], BGEAdam, lr=1.0, max_grad_norm=1.0)
    optimizer.step()
    assert optimizer.optim.grad_norm == 2
    assert param.tolist() == pytest.approx([-1] * 4)


def test_a_zero_rank_without_parameters_joins_in(ranks):
    ranks.run(2, zero_with_an_idle_rank)
