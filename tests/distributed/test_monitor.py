"""The monitor must show whole tensors, however the model is spread."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from gradkeel import GradientMonitor, RunLog
from gradkeel._backends import COLUMNS, measure
from gradkeel._distributed import reduce_table
from tests.distributed import setups
from tests.distributed.setups import mesh_of
from tests.monitor.helpers import assert_sees, assert_update, told


def sees_whole_tensors(kind, is_adamw, folder):
    model, optimizer, reader = setups.spread(kind, setups.make_model())
    if is_adamw:
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    run, own_folder = (model, optimizer, reader), folder / str(dist.get_rank())
    with GradientMonitor(model, optimizer, log_dir=own_folder) as monitor:
        for seed in range(2):
            setups.backward(run, seed)
            named = getattr(model, "module", model).named_parameters()  # without DDP's prefix
            grads = {name: setups.whole(param.grad) for name, param in named}
            optimizer.step()
            assert_sees(monitor, grads)
        if kind == "fsdp2":
            victim = model[0].up.weight.grad
            assert isinstance(victim, DTensor)
            if dist.get_rank() == 1:
                victim.to_local()[0, 0] = torch.nan
            for module in model.modules():
                if isinstance(module, FSDPModule):
                    module.unshard()  # The model now shows gathered copies of its parameters.
            monitor.update()
            assert told(monitor) == [("nonfinite", 2, "0.up.weight")]
        monitor.save_report(own_folder / "page.html")
    assert own_folder.exists() == (dist.get_rank() == 0)


@pytest.mark.parametrize("is_adamw", [False, True])
@pytest.mark.parametrize(
    ("kind", "size"), [("zero", 2), ("fsdp2", 3), ("hsdp", 4), ("fsdp2+tp", 4)]
)
def test_it_sees_whole_tensors_and_one_rank_writes(ranks, tmp_path, kind, size, is_adamw):
    ranks.run(size, sees_whole_tensors, kind, is_adamw, tmp_path)
    assert RunLog(tmp_path / "0").steps[:2].tolist() == [0, 1]


def a_large_mean_does_not_cancel_the_spread(scale):
    whole = (
        1e9 + torch.randn(7, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    ) * scale
    shard = distribute_tensor(whole, mesh_of(3), [Shard(0)])
    ((_, rows),) = measure((shard.to_local(),))
    row = dict(zip(COLUMNS, reduce_table(rows, [shard])[0][0].tolist(), strict=True))
    assert row["std"] / scale == pytest.approx((whole / scale).std(correction=0).item(), rel=1e-5)
    assert row["mean"] == pytest.approx(whole.mean().item())


@pytest.mark.parametrize("scale", [1.0, 2.0**600])
def test_a_large_mean_does_not_cancel_the_spread(ranks, scale):
    ranks.run(3, a_large_mean_does_not_cancel_the_spread, scale)


def sees_whole_updates(kind):
    model, optimizer, _ = run = setups.spread(kind, setups.make_model())
    with GradientMonitor(model, optimizer) as monitor:
        before = setups.weights(run)
        setups.train(run, [0])
    layers = monitor.results().layers.values()
    for layer, *pair in zip(layers, before, setups.weights(run), strict=True):
        assert_update(layer, *pair, rel=1e-4)


@pytest.mark.parametrize(("kind", "size"), [("fsdp2", 3), ("fsdp2+tp", 4)])
def test_it_sees_whole_updates(ranks, kind, size):
    ranks.run(size, sees_whole_updates, kind)


def finds_uncleared_shards(clears):
    model, optimizer, _ = setups.spread("fsdp2", setups.make_model())
    with GradientMonitor(model, optimizer) as monitor:
        for x in torch.randn(8, 4, 7):
            model(x).square().mean().backward()
            optimizer.step()
            if clears:
                optimizer.zero_grad(set_to_none=False)
    assert [alert.kind for alert in monitor.alerts] == ([] if clears else ["uncleared"])


@pytest.mark.parametrize("clears", [True, False])
def test_it_finds_uncleared_shards(ranks, clears):
    ranks.run(2, finds_uncleared_shards, clears)
