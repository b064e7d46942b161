"""Data-parallel replicas that drift apart."""

import pytest
import torch
import torch.distributed as dist

from gradkeel import GradientMonitor
from tests.distributed import setups
from tests.monitor.helpers import of_kind


def train(run, seeds):
    for seed in seeds:
        setups.train(run, [seed])
        dist.barrier()  # A rank that is far ahead would finish before the others have posted.


def _names_the_rank_and_the_first_layer(kind, culprit):
    run = setups.spread(kind, setups.make_model())
    with GradientMonitor(*run[:2]) as monitor:
        train(run, range(10))
        assert monitor.alerts == []
        if dist.get_rank() == culprit:
            for name, param in run[0].named_parameters():
                if "1.up" in name or "1.down" in name:
                    getattr(param.data, "_local_tensor", param.data).mul_(1.1)
        train(run, range(10, 32))
    alerts = of_kind(monitor, "replicas")
    if kind == "hsdp" and dist.get_rank() % 2 != culprit % 2:
        assert alerts == []  # Its own shards are sound.
    elif dist.get_rank() != culprit:
        (alert,) = alerts
        assert (alert.layer, len(alert.layers), alert.severity) == ("1.up.weight", 4, "critical")
        assert f"on rank {culprit} differ" in alert.message
        assert alert.value == pytest.approx(0.09, abs=0.02)


@pytest.mark.parametrize(("kind", "size"), [("ddp", 3), ("hsdp", 4)])
def test_it_names_the_rank_and_the_first_layer(ranks, kind, size):
    ranks.run(size, _names_the_rank_and_the_first_layer, kind, 2)


def _finds_a_loop_that_bypasses_ddp():
    earlier = setups.spread("ddp", setups.make_model())
    if dist.get_rank() == 0:  # This must not put the ranks out of step in the next run.
        GradientMonitor(*earlier[:2])
    train(earlier, range(2))
    model, optimizer, reader = setups.spread("ddp", setups.make_model())
    with GradientMonitor(model.module, optimizer) as monitor:
        train((model.module, optimizer, reader), range(32))
    (alert,) = of_kind(monitor, "replicas")
    assert alert.layers == monitor.names
    assert ".module" in alert.advice


def test_it_finds_a_loop_that_bypasses_ddp(ranks):
    ranks.run(2, _finds_a_loop_that_bypasses_ddp)


def _needs_no_monitor_on_other_ranks():
    run = setups.spread("ddp", setups.make_model(depth=3))
    monitor = GradientMonitor(*run[:2], name_filter="up") if dist.get_rank() else None
    setups.train(run, range(32))
    assert not (monitor and monitor.alerts)


def test_it_needs_no_monitor_on_other_ranks(ranks):
    ranks.run(3, _needs_no_monitor_on_other_ranks)


def _is_silent_on_what_is_meant_to_differ(kind):
    model = setups.make_model()
    if kind == "ensemble":
        torch.nn.init.constant_(model[-1].bias, dist.get_rank())
    run = setups.alone(model) if kind == "ensemble" else setups.spread(kind, model)
    with GradientMonitor(*run[:2]) as monitor:
        train(run, range(32))
    assert monitor.alerts == []


@pytest.mark.parametrize("kind", ["ensemble", "fsdp2", "tp", "zero"])
def test_it_is_silent_on_shards_and_on_models_that_start_apart(ranks, kind):
    ranks.run(2, _is_silent_on_what_is_meant_to_differ, kind)
