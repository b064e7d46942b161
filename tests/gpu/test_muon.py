"""Muon on a GPU, whose products are in bfloat16."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from gradkeel import BGEAdam, GradientMonitor, GradkeelWarning
from gradkeel._backends import exact_weights
from tests.distributed.conftest import ranks  # noqa: F401
from tests.emulator import device as emulator
from tests.gpu.helpers import GPU, make_params, no_waiting, poison, set_grads, snapshot, train
from tests.gpu.test_graphs import capture, warmed_up
from tests.gpu.test_shards import distribute, local, own_part
from tests.helpers import assert_identical
from tests.oracle import MuonOracle, to_numpy

SHAPES = (9, 33), (9, 33), (300, 29), (6, 3, 2, 2), (2, 8, 20)


@pytest.mark.parametrize(
    ("dtype", "bits", "tolerance"),
    [
        (torch.float64, 32, 1e-10),
        (torch.float32, 32, 0.04),
        (torch.float16, 32, 0.04),
        (torch.float32, 16, 0.04),
        (torch.bfloat16, 8, 0.06),
    ],
)
def test_muon_follows_the_oracle_without_waiting(backend, dtype, bits, tolerance):
    params = make_params(*SHAPES, dtype=dtype)
    oracles = [MuonOracle(param.cpu(), param.ndim == 3, lr=1.0) for param in params]
    starts = [oracle.p for oracle in oracles]
    optimizer = BGEAdam(params, lr=1.0, update="muon", state_bits=bits, backend=backend)
    for seed in range(2):
        set_grads(params, seed)
        with no_waiting():
            optimizer.step()
        for param, oracle in zip(params, oracles, strict=True):
            oracle.step(param.grad.cpu())
    for state, oracle, start in zip(snapshot(optimizer), oracles, starts, strict=True):
        weights = state["param"]
        if "residual" in state:
            weights = exact_weights(weights, state["residual"])
        error = np.linalg.norm(to_numpy(weights) - oracle.p)
        assert error <= tolerance * np.linalg.norm(oracle.p - start)


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_skips_and_the_monitor_beside_adam(backend, max_grad_norm):
    model = torch.nn.ParameterList(params := make_params((9, 33), (9, 1000), 7))
    groups = [{"params": params[:2], "update": "muon"}, {"params": params[2:]}]
    optimizer = BGEAdam(groups, lr=0.1, max_grad_norm=max_grad_norm, backend=backend)
    with GradientMonitor(model, optimizer) as monitor:
        start = snapshot(optimizer)
        train(optimizer, [0])
        before = snapshot(optimizer)
        for layer, old, new in zip(monitor.results().layers.values(), start, before, strict=True):
            expected = new["param"].norm().item(), (new["param"] - old["param"]).norm().item()
            assert (layer.weight_norm, layer.update_norm) == pytest.approx(expected, rel=1e-4)
        poison(params[0])
        with pytest.warns(GradkeelWarning, match="parameter 0 of group 0"):  # noqa: PT031
            optimizer.step()
            optimizer.performance_stats()
    after = snapshot(optimizer)
    assert_identical(after[0], before[0])
    assert after[1]["param"].equal(before[1]["param"]) == bool(max_grad_norm)


def test_replays_are_steps(backend):
    settings = {"lr": torch.full((), 0.1, device=GPU), "backend": backend, "update": "muon"}
    (graphed, params), (eager, _) = (warmed_up(*SHAPES[:3], **settings) for _ in range(2))
    graph = capture(graphed)
    for seed in range(1, 3):
        settings["lr"].mul_(0.5)
        set_grads(params, seed)
        graph.replay()
        train(eager, [seed])
    assert_identical(snapshot(graphed), snapshot(eager))


def shards_follow_one_process():
    emulator.install_if_asked()
    torch.zeros(1, device=GPU)  # Or the mesh would give each rank a device of its own.
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
    wholes = make_params(*SHAPES, (1, 5), dtype=torch.float64)
    shards = [distribute(whole, Shard(0), mesh) for whole in wholes]
    set_grads(wholes, 0)
    for shard, whole in zip(shards, wholes, strict=True):
        shard.grad = distribute(whole.grad, Shard(0), mesh)
    for params in wholes, shards:
        BGEAdam(params, lr=0.1, update="muon").step()
    for shard, whole in zip(shards, wholes, strict=True):
        torch.testing.assert_close(local(shard).cpu(), own_part(whole.detach(), Shard(0)).cpu())


def test_shards(ranks):  # noqa: F811
    ranks.run(2, shards_follow_one_process)
