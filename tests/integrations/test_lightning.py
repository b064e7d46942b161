"""The real Lightning Trainer."""

from functools import partial

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from gradkeel import BGEAdam, GradkeelWarning, NonFiniteGradientError, RunLog
from gradkeel.integrations.lightning import (
    LossDebuggerCallback,
    MonitorCallback,
    StepInBackwardCallback,
)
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


def test_muon_resumes_exactly(tmp_path):
    def muon(named, **settings):
        matrix, *others = named
        return BGEAdam([{"params": [matrix], "update": "muon"}, {"params": others}], **settings)

    fit(muon, 1, "bf16-mixed").save_checkpoint(tmp_path / "half.ckpt")
    (resumed,) = fit(muon, 2, "bf16-mixed", tmp_path / "half.ckpt").optimizers
    assert_identical(snapshot(resumed), snapshot(fit(muon, 2, "bf16-mixed").optimizers[0]))


class Recording(Regression):
    """Keeps the norms that Lightning shows a module before it clips."""

    def on_train_start(self):
        self.norms = []

    def on_before_optimizer_step(self, optimizer):
        self.norms.append([param.grad.norm().item() for param in self.parameters()])
        if not self.trainer.gradient_clip_val:
            torch.nn.utils.clip_grad_norm_(self.parameters(), 0.01)


class Alternating(Regression):
    def __init__(self):
        super().__init__(None)
        self.automatic_optimization = False

    def training_step(self, x, index):
        for optimizer in self.optimizers():
            self.zero_grad()
            self.manual_backward(super().training_step(x, index))
            self.clip_gradients(optimizer, 1e-3, "norm")
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.AdamW(layer.parameters()) for layer in self.layers]


def fit_watched(module, folder, epochs, checkpoint=None, others=(), **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[*others, MonitorCallback(log_dir=folder)],
        barebones=True,
        **options,
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(32, 8), 8), ckpt_path=checkpoint)
    return trainer


@pytest.mark.parametrize("clip", [None, 0.01])
@pytest.mark.parametrize("make_optimizer", [BGEAdam, torch.optim.AdamW])
def test_the_monitor_sees_accumulated_gradients_before_clipping(tmp_path, make_optimizer, clip):
    module = Recording(make_optimizer)
    fit_watched(module, tmp_path, 2, gradient_clip_val=clip, accumulate_grad_batches=2)
    assert len(module.norms) == 4
    np.testing.assert_allclose(RunLog(tmp_path)["norm"], module.norms, rtol=1e-5)


def test_the_monitor_resumes_with_the_trainer(tmp_path):
    fit_watched(Regression(BGEAdam), tmp_path, 1).save_checkpoint(tmp_path / "saved.ckpt")
    for _ in range(2):
        trainer = fit_watched(Regression(BGEAdam), tmp_path, 2, tmp_path / "saved.ckpt")
    assert RunLog(tmp_path).steps.tolist() == list(range(8))
    assert trainer.callbacks[0].monitor.results().step == 7


def test_each_optimizer_has_a_monitor_of_its_own(tmp_path):
    fit_watched(Alternating(), tmp_path, 3)
    for index in range(2):
        log = RunLog(tmp_path / str(index))
        assert log.names == (f"layers.{index}.weight", f"layers.{index}.bias")
        assert (log.steps.tolist(), log.alerts) == (list(range(index, 24, 2)), [])
        assert log["norm"].max(axis=1).min() > 0.01


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step"])
@pytest.mark.parametrize("is_in_callback", [False, True])
def test_the_monitor_looks_before_any_hook_that_clips(tmp_path, hook, is_in_callback):
    module, norms = Regression(BGEAdam), []

    def clip(*_):
        norms.append(torch.nn.utils.clip_grad_norm_(module.parameters(), 1e-3).item())

    setattr(other := lightning.Callback() if is_in_callback else module, hook, clip)
    fit_watched(module, tmp_path, 1, others=[other] if is_in_callback else [])
    np.testing.assert_allclose(np.linalg.norm(RunLog(tmp_path)["norm"], axis=1), norms, rtol=1e-5)


def test_a_fresh_run_has_the_trainers_steps_and_keeps_the_earlier_log(tmp_path):
    def lbfgs(params, **_):
        return torch.optim.LBFGS([param for _, param in params], max_iter=3)

    fit_watched(Regression(BGEAdam), tmp_path, 1)
    with pytest.warns(GradkeelWarning, match="now in .*earlier-1"):
        trainer = fit_watched(Recording(lbfgs), tmp_path, 1, accumulate_grad_batches=2)
    assert RunLog(tmp_path).steps.tolist() == list(range(trainer.global_step)) == [0, 1]
    assert RunLog(tmp_path / "earlier-1").steps.tolist() == [0, 1, 2, 3]


def test_a_layer_added_to_one_of_several_optimizers_is_watched(tmp_path):
    class Growing(Alternating):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.layers.append(torch.nn.PReLU())
                self.trainer.optimizers[1].add_param_group({"params": [self.layers[2].weight]})

    fit_watched(Growing(), tmp_path, 2)
    assert ["layers.2.weight" in RunLog(tmp_path / x).names for x in "01"] == [False, True]


def fit_probed(callback, **options):
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, callbacks=[callback], barebones=True, **options
    )
    trainer.fit(Regression(BGEAdam), torch.utils.data.DataLoader(torch.randn(32, 8), 4))


def rooted_terms(module, x):
    return {"fit": module.layers(x).sum(), "root": (module.layers(x) * 0).sqrt().sum()}


@pytest.mark.parametrize(("every", "checks"), [(3, [(3, 0), (6, 1)]), (None, [(4, 0), (8, 1)])])
def test_the_loss_debugger_probes_by_step_or_epoch(every, checks):
    callback = LossDebuggerCallback(
        rooted_terms, torch.randn(4, 8), every=every, stop_on_nonfinite=False
    )
    fit_probed(callback, accumulate_grad_batches=2, precision="bf16-true")
    assert [(entry.step, entry.epoch) for entry in callback.debugger.logs] == checks


def test_the_loss_debugger_stops_the_trainer_with_its_report():
    with pytest.raises(NonFiniteGradientError, match="step 2") as raised:
        fit_probed(LossDebuggerCallback(rooted_terms, torch.randn(4, 8), every=2), min_epochs=2)
    assert [(fault.term, fault.op) for fault in raised.value.report.faults] == [("root", "sqrt")]


def test_the_loss_debugger_puts_back_what_its_terms_refer_to():
    counts = {"calls": 0}

    def terms(module, x):
        counts["calls"] += 1
        return module.layers(x).sum()

    fit_probed(callback := LossDebuggerCallback(terms, torch.randn(4, 8)))
    assert (len(callback.debugger.logs), counts) == (2, {"calls": 0})


def fit_without_clipping(module, callbacks, **options):
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, barebones=True, callbacks=callbacks, **options
    )
    data = torch.randn(40, 8, generator=torch.Generator().manual_seed(1))
    trainer.fit(module, torch.utils.data.DataLoader(data, 8))
    return trainer


@pytest.mark.parametrize("accumulation", [1, 2])
def test_stepping_in_backward_changes_no_weight_and_no_log(tmp_path, accumulation):
    class Counting(Regression):
        def on_before_optimizer_step(self, optimizer):
            counts.add(sum(param.grad is not None for param in self.parameters()))

    runs = []
    for extra in [StepInBackwardCallback()], []:
        counts, folder = set(), tmp_path / str(len(extra))
        callbacks = [*extra, MonitorCallback(log_dir=folder)]
        trainer = fit_without_clipping(
            Counting(BGEAdam), callbacks, accumulate_grad_batches=accumulation
        )
        assert counts == ({0} if extra else {4})
        runs.append((snapshot(trainer.optimizers[0]), RunLog(folder)))
    (ours, our_log), (ordinary, log) = runs
    assert_identical(ours, ordinary)
    assert our_log.steps.tolist() == log.steps.tolist()
    for field in "norm", "entropy", "health":
        np.testing.assert_array_equal(our_log[field], log[field], field)


@pytest.mark.parametrize(
    ("make_optimizer", "options", "remedy"),
    [
        (BGEAdam, {"gradient_clip_val": 1.0}, "spike_clip"),
        (partial(BGEAdam, max_grad_norm=1.0), {}, "spike_clip"),
        (torch.optim.AdamW, {}, "must return a gradkeel.BGEAdam"),
        (
            BGEAdam,
            {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))},
            "bf16-mixed",
        ),
    ],
)
def test_stepping_in_backward_refuses_what_needs_all_gradients(make_optimizer, options, remedy):
    module = Regression(make_optimizer)
    with pytest.raises(RuntimeError, match=remedy):
        fit_without_clipping(module, [StepInBackwardCallback()], **options)
    assert_identical(module.state_dict(), Regression(make_optimizer).state_dict())


@pytest.mark.filterwarnings("ignore:step_in_backward.. was left:gradkeel.GradkeelWarning")
def test_an_exception_in_the_backward_pass_leaves_no_hook():
    module = Regression(BGEAdam)
    module.layers[0].weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit_without_clipping(module, [StepInBackwardCallback()])
    assert not any(param._post_accumulate_grad_hooks for param in module.parameters())
