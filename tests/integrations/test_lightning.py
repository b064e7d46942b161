"""The real Lightning Trainer."""

from functools import partial

import lightning
import pytest
import torch

from gradkeel import BGEAdam
from tests.helpers import assert_identical, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


class Regression(lightning.LightningModule):
    def __init__(self, make_optimizer):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 1))
        self.make_optimizer = make_optimizer

    def training_step(self, x, _):
        return (self.layers(x) - x.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.named_parameters(), lr=0.02, weight_decay=0.3)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def fit(make_optimizer, epochs, precision="32-true", checkpoint=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        precision=precision,
        max_epochs=epochs,
        gradient_clip_val=0.1,
        accumulate_grad_batches=2,
        barebones=True,
    )
    data = torch.randn(32, 8, generator=torch.Generator().manual_seed(1))
    trainer.fit(
        Regression(make_optimizer), torch.utils.data.DataLoader(data, 8), ckpt_path=checkpoint
    )
    return trainer


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_without_entropy_it_trains_and_is_clipped_as_adamw(precision):
    ours = fit(partial(BGEAdam, entropy_weighting=False, adaptive_parameters=False), 3, precision)
    theirs = fit(torch.optim.AdamW, 3, precision)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())
    assert ours.optimizers[0].grad_norm == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_it_resumes_exactly(tmp_path, precision):
    fit(BGEAdam, 2, precision).save_checkpoint(tmp_path / "half.ckpt")
    (resumed,) = fit(BGEAdam, 4, precision, tmp_path / "half.ckpt").optimizers
    assert resumed.performance_stats().steps == 4
    assert_identical(snapshot(resumed), snapshot(fit(BGEAdam, 4, precision).optimizers[0]))
