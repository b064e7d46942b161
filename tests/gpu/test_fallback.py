"""GPUs that cannot have the kernels."""

import pytest
import torch

from gradkeel import BGEAdam, GradkeelWarning, tensor_stats
from gradkeel._backends import choice, cuda
from gradkeel.cli import main
from tests.gpu.helpers import GPU, Oracles, make_params, no_waiting, set_grads, snapshot, train
from tests.helpers import assert_identical


@pytest.fixture(autouse=True)
def _first_use(monkeypatch):
    monkeypatch.setattr(choice, "_announced", set())
    choice.why_no_kernels_on.cache_clear()
    yield
    choice.why_no_kernels_on.cache_clear()


def check_falls_back(reason):
    params = make_params(7, 9000)
    optimizer, oracles = BGEAdam(params, max_grad_norm=1.0), Oracles(params, max_grad_norm=1.0)
    with pytest.warns(GradkeelWarning, match=reason) as caught:  # noqa: PT031
        for seed in range(2):
            set_grads(params, seed)
            with no_waiting():
                optimizer.step()
            oracles.step()
        assert tensor_stats([torch.ones(4, device=GPU)]).norm == 2
    assert [warning.category for warning in caught].count(GradkeelWarning) == 1
    oracles.check(optimizer)
    assert optimizer.performance_stats().backend == "torch"

    insisting = BGEAdam(params, backend="native")
    before = snapshot(insisting)
    with pytest.raises(RuntimeError, match=f"no kernel.*{reason}"):
        insisting.step()
    assert_identical(snapshot(insisting), before)


def test_a_build_without_the_module(monkeypatch):
    monkeypatch.setattr(cuda, "WHY_ABSENT", "nvcc was not found")
    monkeypatch.delattr(cuda, "_cuda")
    check_falls_back("nvcc was not found")


@pytest.mark.parametrize("damage", [1.001, torch.nan])
@pytest.mark.parametrize("target", ["values", "exp_avg_sq", "entropy_state"])
def test_kernels_that_step_wrongly(monkeypatch, target, damage):
    add, step, parts = cuda.CudaBatch.add, cuda.CudaBatch.update, []

    def step_wrongly(*given):
        betas = step(*given)
        (parts[-1].state | {"values": parts[-1].values})[target].mul_(damage)
        return betas

    monkeypatch.setattr(cuda.CudaBatch, "add", lambda b, part: parts.append(part) or add(b, part))
    monkeypatch.setattr(cuda.CudaBatch, "update", step_wrongly)
    check_falls_back("self-check on cuda:0 .* is off by")


def test_kernels_that_sum_wrongly(monkeypatch, capsys):
    measure = cuda.measure
    monkeypatch.setattr(cuda, "measure", lambda *given: (measure(*given)[0] * 1.001, []))
    check_falls_back("self-check on cuda:0 .tensor_stats")
    assert main(["doctor"]) == 1
    assert "kernels, because the CUDA kernels failed" in capsys.readouterr().out


def test_kernels_that_do_not_launch(emulated, monkeypatch):
    monkeypatch.setattr(emulated, "fails_launches", True)
    check_falls_back("CUDA error in upload_kernel")


def test_a_launch_that_fails_later_raises(emulated, monkeypatch):
    optimizer = BGEAdam(make_params(5))
    monkeypatch.setattr(emulated, "fails_launches", True)
    with pytest.raises(RuntimeError, match="CUDA error in upload_kernel"):
        train(optimizer, [0])


def test_the_self_check_passes_and_leaves_no_trace():
    random_state = torch.get_rng_state()
    with no_waiting(), torch.inference_mode():
        assert choice.why_no_kernels_on(GPU) is None
        assert torch.cuda.get_sync_debug_mode() == 2
    assert torch.equal(torch.get_rng_state(), random_state)
