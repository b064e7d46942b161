"""Ranks that each optimize other parameters, as pipeline stages do."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from gradkeel import BGEAdam, GradientMonitor, GradkeelWarning, NonFiniteGradientError, RunLog
from tests.distributed import setups
from tests.helpers import assert_identical, make_params, set_grads, snapshot


def _trains_a_pipeline():
    rank, model = dist.get_rank(), setups.make_model()
    stage = copy.deepcopy([model[:1], model[1:]][rank])
    loss = torch.nn.functional.mse_loss
    schedule = ScheduleGPipe(PipelineStage(stage, rank, 2, torch.device("cpu")), 2, loss)
    settings = {"lr": 0.01, "max_grad_norm": 0.1}
    ours = BGEAdam(stage.parameters(), process_group=dist.group.WORLD, **settings)
    alone = BGEAdam(model.parameters(), **settings)
    for step, x in enumerate(torch.randn(4, 6, 7)):
        target = x.sum(1, keepdim=True) * 5**step
        schedule.step(target=target) if rank else schedule.step(x)
        loss(model(x), target).backward()
        for optimizer in ours, alone:
            optimizer.step()
            optimizer.zero_grad()
        assert ours.grad_norm == pytest.approx(alone.grad_norm, rel=1e-5)
    torch.testing.assert_close(stage.state_dict(), [model[:1], model[1:]][rank].state_dict())


def test_a_pipeline_is_clipped_as_one_model(ranks):
    ranks.run(2, _trains_a_pipeline)


def _logs_each_stage(folder):
    stage = torch.nn.ModuleDict({f"part{dist.get_rank()}": torch.nn.Linear(2, 2, bias=False)})
    optimizer = BGEAdam(stage.parameters(), process_group=dist.group.WORLD)
    with GradientMonitor(stage, optimizer, log_dir=folder) as monitor:
        set_grads(list(stage.parameters()), 0)
        optimizer.step()
    monitor.save_report(folder / "run.html")


def test_each_stage_has_a_log_and_a_report(ranks, tmp_path):
    ranks.run(2, _logs_each_stage, tmp_path)
    assert RunLog(tmp_path).names == ("part0.weight",)
    assert RunLog(tmp_path / "stage-1").names == ("part1.weight",)
    assert "part1" in (tmp_path / "run-stage-1.html").read_text()
    assert "part1" not in (tmp_path / "run.html").read_text()


def _skips_together(policy):
    params = make_params(5, seed=dist.get_rank())
    optimizer = BGEAdam(params, nonfinite=policy, process_group=dist.group.WORLD)
    set_grads(params, 0)
    optimizer.step()
    before = snapshot(optimizer)
    if dist.get_rank():
        params[0].grad[0] = torch.inf
    culprit = "parameter 0" if dist.get_rank() else "a parameter on another rank"
    if policy == "raise":
        expected = pytest.raises(NonFiniteGradientError, match=culprit)
    else:
        expected = pytest.warns(GradkeelWarning, match=culprit)
    with expected:
        optimizer.step()
    assert optimizer.performance_stats().skips == 1
    if policy == "skip_tensor" and not dist.get_rank():
        assert optimizer.state[params[0]]["step"] == 2
    else:
        assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("policy", ["skip_tensor", "skip_step", "raise"])
def test_all_stages_hear_of_a_nan(ranks, policy):
    ranks.run(2, _skips_together, policy)


def _covers_an_idle_stage_and_steps_in_backward():
    (param,) = make_params(4)
    optimizer = BGEAdam([param], process_group=dist.group.WORLD)
    with optimizer.step_in_backward():
        if dist.get_rank():
            (3 * param).sum().backward()
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(6)
    assert "process_group" not in optimizer.state_dict()["param_groups"][0]
    with pytest.warns(GradkeelWarning, match="has no process_group"):
        copy.deepcopy(optimizer)


def test_a_stage_without_gradients_and_a_step_in_backward(ranks):
    ranks.run(2, _covers_an_idle_stage_and_steps_in_backward)


def _covers_sharded_stages():
    mesh = setups.mesh_of(2, 2)
    layer = fully_shard(torch.nn.Linear(4, 3, bias=False), mesh=mesh["inner"])
    with pytest.raises(ValueError, match="would count twice"):
        BGEAdam(layer.parameters(), process_group=dist.group.WORLD)
    optimizer = BGEAdam(layer.parameters(), process_group=mesh["outer"].get_group())
    layer(torch.full((4,), 3.0 + mesh["outer"].get_local_rank())).sum().backward()
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(5 * 12**0.5)


def test_stages_that_are_sharded_themselves(ranks):
    ranks.run(4, _covers_sharded_stages)


@pytest.mark.parametrize("group", ["world", -100, [0, 1]])
def test_anything_but_a_process_group_is_refused(group):
    with pytest.raises(TypeError, match="process_group must be a ProcessGroup"):
        BGEAdam(make_params(2), process_group=group)
