"""Shards on a GPU. Two gloo ranks share one device, which NCCL would not allow."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from gradkeel import BGEAdam, GradientMonitor, GradkeelWarning, NonFiniteGradientError
from gradkeel._compat.wrappers import Peers
from tests.distributed.conftest import ranks  # noqa: F401
from tests.emulator import device as emulator
from tests.gpu.helpers import GPU, make_params, no_waiting, poison, set_grads, snapshot
from tests.monitor.helpers import assert_sees

# Uneven, replicated, empty on one rank, and not distributed at all.
LAYOUT = ((7, 3000), Shard(0)), ((50,), Replicate()), ((1, 40), Shard(0)), ((9,), None)


def own_part(whole, placement):
    if placement != Shard(0):
        return whole.clone()
    half = (len(whole) + 1) // 2
    return (whole[half:] if dist.get_rank() else whole[:half]).clone()


def distribute(whole, placement, mesh):
    part = own_part(whole.detach(), placement)
    if placement is None:
        return part
    return DTensor.from_local(part, mesh, [placement], shape=whole.shape, stride=whole.stride())


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Holder(torch.nn.Module):
    def __init__(self, params):
        super().__init__()
        self._parameters.update({str(i): x.requires_grad_() for i, x in enumerate(params)})


def step_without_waiting(optimizer):
    # On real GPUs gloo itself goes through the host.
    with no_waiting() if emulator.runtime else contextlib.nullcontext():
        optimizer.step()


def shards_follow_one_process(settings):
    emulator.install_if_asked()
    torch.zeros(1, device=GPU)  # Or the mesh would give each rank a device of its own.
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
    shapes, placements = zip(*LAYOUT, strict=True)
    wholes = make_params(*shapes)
    params = [distribute(*pair, mesh) for pair in zip(wholes, placements, strict=True)]
    single, sharded = BGEAdam(wholes, lr=0.1, **settings), BGEAdam(params, lr=0.1, **settings)
    monitor = GradientMonitor(Holder(params), sharded)

    def step(seed, is_poisoned=False):
        set_grads(wholes, seed)
        if is_poisoned:
            poison(wholes[0])  # Only the last rank holds this element.
        for param, whole, placement in zip(params, wholes, placements, strict=True):
            param.grad = distribute(whole.grad, placement, mesh)
        step_without_waiting(sharded)
        single.step()
        assert sharded.grad_norm == pytest.approx(single.grad_norm, rel=1e-6, nan_ok=True)

    step(0)
    with pytest.warns(GradkeelWarning, match="parameter 0 of"):
        step(1, is_poisoned=True)
    step(2)
    assert_sees(monitor, {str(index): whole.grad.cpu() for index, whole in enumerate(wholes)})
    for param, whole, placement in zip(params, wholes, placements, strict=True):
        torch.testing.assert_close(local(param).detach().cpu(), own_part(whole, placement).cpu())
    assert sharded.performance_stats() == single.performance_stats()


def partitions_clip_and_skip_together(backend):
    emulator.install_if_asked()
    wholes = make_params(9000, 50)
    own = make_params(9000, 50)[dist.get_rank()]
    single = BGEAdam(wholes, max_grad_norm=1.0, backend=backend)
    partition = BGEAdam([own], max_grad_norm=1.0, backend=backend)
    partition._partition_peers = Peers(dist.group.WORLD, GPU)  # as ZeroRedundancyOptimizer gives
    set_grads(wholes, 0)
    own.grad = wholes[dist.get_rank()].grad
    step_without_waiting(partition)
    single.step()
    torch.testing.assert_close(snapshot(partition)[0], snapshot(single)[dist.get_rank()])

    poison(wholes[1], torch.inf)
    with pytest.warns(GradkeelWarning, match=["another rank", "parameter 0"][dist.get_rank()]):  # noqa: PT031
        step_without_waiting(partition)
        partition.performance_stats()
    assert snapshot(partition)[0]["step"] == 1


def the_skip_budget_raises_at_one_step_on_all_ranks():
    emulator.install_if_asked()
    (param,) = make_params(50)
    optimizer = BGEAdam([param], max_consecutive_skips=3)
    param.grad = torch.full_like(param, torch.nan)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", GradkeelWarning)
        for _ in range(3 + 15):
            optimizer.step()
            if dist.get_rank() == 0:  # As when one rank logs it, and so hears of skips first.
                assert not optimizer.grad_norm > 0
        with pytest.raises(NonFiniteGradientError, match="3 skips in a row"):
            optimizer.step()


def test_the_skip_budget_raises_at_one_step_on_all_ranks(ranks):  # noqa: F811
    ranks.run(2, the_skip_budget_raises_at_one_step_on_all_ranks)


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}, {"single_pass": True}], ids=str)
def test_shards_follow_one_process(ranks, backend, options):  # noqa: F811
    ranks.run(2, shards_follow_one_process, {"backend": backend, **options})


def test_partitions_clip_and_skip_together(ranks, backend):  # noqa: F811
    ranks.run(2, partitions_clip_and_skip_together, backend)


def offloaded_shards_keep_their_state_on_the_cpu(kind):
    emulator.install_if_asked()
    torch.zeros(1, device=GPU)
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")

    def offloaded(whole):
        # As FSDP2's CPUOffloadPolicy makes them: from_local would move the shard to the GPU.
        on_gpu = distribute(whole.detach().to(GPU), Shard(0), mesh)
        return DTensor(on_gpu.to_local().cpu(), on_gpu._spec, requires_grad=False)

    (whole,) = make_params((7, 300), device="cpu", dtype=kind)
    param = offloaded(whole)
    single, sharded = BGEAdam([whole], lr=0.1), BGEAdam([param], lr=0.1)
    for seed in range(3):
        set_grads([whole], seed)
        param.grad = offloaded(whole.grad)
        single.step()
        sharded.step()
        sharded.load_state_dict(sharded.state_dict())
    assert all(local(value).is_cpu for value in sharded.state[param].values())
    torch.testing.assert_close(local(param), own_part(whole.detach(), Shard(0)))


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)
def test_offloaded_shards_keep_their_state_on_the_cpu(ranks, kind):  # noqa: F811
    ranks.run(2, offloaded_shards_keep_their_state_on_the_cpu, kind)


def clipping_shards_alone_does_not_wait(backend):
    emulator.install_if_asked()
    torch.zeros(1, device=GPU)
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
    set_grads(wholes := make_params((7, 300)), 0)
    param = distribute(wholes[0], Shard(0), mesh)
    param.grad = distribute(wholes[0].grad, Shard(0), mesh)
    single, sharded = (BGEAdam(x, max_grad_norm=1.0, backend=backend) for x in (wholes, [param]))
    step_without_waiting(sharded)
    single.step()
    torch.testing.assert_close(local(param).cpu(), own_part(wholes[0].detach(), Shard(0)).cpu())


def test_clipping_shards_alone_does_not_wait(ranks, backend):  # noqa: F811
    ranks.run(2, clipping_shards_alone_does_not_wait, backend)
