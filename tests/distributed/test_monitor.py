"""The monitor must show whole tensors, however the model is spread."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from gradkeel import GradientMonitor, RunLog
from tests.distributed import setups
from tests.monitor.helpers import assert_sees, told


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
