"""The real Trainer, on a tiny GPT-2."""

from functools import partial

import numpy as np
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from gradkeel import BGEAdam, GradkeelWarning, NonFiniteGradientError, RunLog
from gradkeel.integrations.transformers import LossDebuggerCallback, MonitorCallback, bge_adam
from tests.helpers import assert_identical, snapshot
from tests.monitor.helpers import told

TOKENS = torch.randint(50, (32, 12), generator=torch.Generator().manual_seed(0))


def make_trainer(folder, settings, dtype=torch.float32, **overrides):
    """Return a Trainer with BGEAdam, or with its own AdamW if ``settings`` is None."""
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=50, n_positions=12, n_embd=16, n_layer=1, n_head=2)
    arguments = {
        "max_steps": 6,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "weight_decay": 0.3,
        "adam_beta1": 0.8,
        "adam_beta2": 0.95,
        "adam_epsilon": 1e-4,
        "max_grad_norm": 0.1,
        "save_steps": 3,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    args = TrainingArguments(str(folder), **arguments | overrides)
    return Trainer(
        GPT2LMHeadModel(config).to(dtype),
        args,
        train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS],
        optimizer_cls_and_kwargs=None if settings is None else bge_adam(args, **settings),
    )


@pytest.mark.parametrize("overrides", [{}, {"bf16": True}], ids=["float32", "autocast"])
def test_without_entropy_it_trains_as_the_trainers_own_adamw(tmp_path, overrides):
    settings = {"entropy_weighting": False, "adaptive_parameters": False}
    ours = make_trainer(tmp_path, settings, **overrides)
    ours.train()
    theirs = make_trainer(tmp_path, None, **overrides)  # This seeds dropout afresh.
    theirs.train()
    assert isinstance(ours.optimizer.optimizer, BGEAdam)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)
def test_it_resumes_exactly(tmp_path, kind):
    whole, resumed = make_trainer(tmp_path, {}, kind), make_trainer(tmp_path / "again", {}, kind)
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert resumed.optimizer.optimizer.performance_stats().steps == 3
    assert_identical(snapshot(resumed.optimizer), snapshot(whole.optimizer))


def test_the_optimizer_sees_the_trainers_clipped_gradients(tmp_path):
    class Recorder(TrainerCallback):
        def on_optimizer_step(self, args, state, control, optimizer, **_):
            norms.append(optimizer.optimizer.grad_norm)
            assert not optimizer.step_was_skipped

    norms, trainer = [], make_trainer(tmp_path, {})
    trainer.add_callback(Recorder())
    trainer.train()
    assert norms == pytest.approx([0.1] * 6, rel=1e-4)


def test_a_weight_decay_that_would_be_ignored_is_refused(tmp_path):
    with pytest.raises(ValueError, match="set it in TrainingArguments"):
        make_trainer(tmp_path, {"weight_decay": 0.1})


@pytest.mark.parametrize(("settings", "max_grad_norm"), [({}, 0.1), (None, 0.1), ({}, 0)])
def test_the_monitor_sees_accumulated_gradients_before_clipping(tmp_path, settings, max_grad_norm):
    trainer = make_trainer(tmp_path, settings, max_grad_norm=max_grad_norm, logging_steps=1)
    trainer.add_callback(callback := MonitorCallback(log_dir=tmp_path / "log"))
    trainer.train()
    log = RunLog(tmp_path / "log")
    reported = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    assert log.steps.tolist() == list(range(6))
    assert min(reported) > 0.1
    np.testing.assert_allclose(np.linalg.norm(log["norm"], axis=1), reported, rtol=1e-5)
    assert np.isnan(log["beta1"]).all() == (settings is None)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    np.testing.assert_allclose(log["loss"], losses, rtol=1e-4)
    np.testing.assert_allclose(log["global_norm"], reported, rtol=1e-5)
    factors = np.divide(max_grad_norm, reported) if max_grad_norm else 1
    np.testing.assert_allclose(log["global_clip_factor"], factors, rtol=1e-4)
    assert callback.monitor.alerts == []
    assert "training_step" not in vars(trainer)


def test_the_monitor_resumes_with_the_trainer(tmp_path):
    monitors = []
    for checkpoint in (None, str(tmp_path / "checkpoint-3")):
        trainer = make_trainer(tmp_path, {})
        trainer.add_callback(callback := MonitorCallback(log_dir=tmp_path / "log"))
        trainer.train(resume_from_checkpoint=checkpoint)
        monitors.append(callback.monitor)
    assert RunLog(tmp_path / "log").steps.tolist() == list(range(6))
    assert_identical(*(monitor.state_dict()["arrays"]["rules.samples"] for monitor in monitors))


@pytest.mark.parametrize("max_grad_norm", [0, 1])
def test_a_nan_is_pinned_to_its_layer_and_the_trainers_step(tmp_path, max_grad_norm):
    make = partial(make_trainer, tmp_path, None, max_grad_norm=max_grad_norm, save_strategy="no")
    (earlier := make(max_steps=2)).add_callback(MonitorCallback(log_dir=tmp_path / "log"))
    earlier.train()

    trainer = make(max_steps=3)
    trainer.add_callback(callback := MonitorCallback(log_dir=tmp_path / "log"))
    trainer.model.transformer.ln_f.bias.register_hook(
        lambda grad: grad * torch.nan if trainer.state.global_step == 2 else grad
    )
    # As accelerate 1.15 does, whatever the limit.
    trainer.accelerator.clip_grad_norm_ = torch.nn.utils.clip_grad_norm_
    with pytest.warns(GradkeelWarning, match="now in .*earlier-1"):
        trainer.train()
    assert trainer.model.transformer.wte.weight.isnan().all()
    assert told(callback.monitor) == [("nonfinite", 2, "transformer.ln_f.bias")]
    assert RunLog(tmp_path / "log").steps.tolist() == [0, 1, 2]
    assert RunLog(tmp_path / "log/earlier-1").steps.tolist() == [0, 1]


@pytest.mark.parametrize("max_grad_norm", [0, 1])
def test_steps_that_the_optimizer_skips_keep_the_numbers_in_line(tmp_path, max_grad_norm):
    class SkipsStepOne(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            vars(optimizer).pop("step", None)
            if state.global_step == 1:
                optimizer.step = lambda: None

    trainer = make_trainer(tmp_path, {}, max_grad_norm=max_grad_norm, max_steps=3, save_steps=9)
    trainer.add_callback(MonitorCallback(log_dir=tmp_path / "log"))
    trainer.add_callback(SkipsStepOne())
    trainer.train()
    assert trainer.optimizer.optimizer.performance_stats().steps == 2
    assert RunLog(tmp_path / "log").steps.tolist() == [0, 1, 2]


PROBE = {"input_ids": TOKENS[:2], "labels": TOKENS[:2]}


@pytest.mark.parametrize(("every", "checks"), [(4, [(4, 0), (8, 0)]), (None, [(8, 0), (10, 1)])])
def test_the_loss_debugger_probes_without_changing_the_run(tmp_path, every, checks):
    callback = LossDebuggerCallback(lambda model, x: {"lm": model(**x).loss}, PROBE, every=every)
    runs = []
    for callbacks in ([callback], []):
        runs.append(trainer := make_trainer(tmp_path, {}, max_steps=10, save_strategy="no"))
        trainer.callback_handler.callbacks += callbacks
        trainer.train()
    assert [(entry.step, entry.epoch) for entry in callback.debugger.logs] == checks
    assert_identical(*(trainer.model.state_dict() for trainer in runs))


def test_the_loss_debugger_puts_back_what_its_terms_refer_to(tmp_path):
    counts = {"calls": 0}

    def terms(model, batch):
        counts["calls"] += 1
        return model(**batch).loss

    trainer = make_trainer(tmp_path, {}, max_steps=2, save_strategy="no")
    trainer.add_callback(callback := LossDebuggerCallback(terms, PROBE, every=1))
    trainer.train()
    assert (len(callback.debugger.logs), counts) == (2, {"calls": 0})


def test_the_loss_debugger_stops_the_trainer_with_its_report(tmp_path):
    def terms(model, batch):
        output = model(**batch)
        return {"lm": output.loss, "gap": (output.logits - output.logits).square().sqrt().mean()}

    trainer = make_trainer(tmp_path, {}, bf16=True)
    trainer.add_callback(LossDebuggerCallback(terms, PROBE, every=2))
    with pytest.raises(NonFiniteGradientError) as raised:
        trainer.train()
    assert trainer.state.global_step == 2
    assert [(fault.term, fault.op) for fault in raised.value.report.faults] == [("gap", "sqrt")]


def test_stepping_in_backward_changes_no_weight_norm_or_log_and_resumes(tmp_path):
    runs = []
    for is_early in True, False:
        folder = tmp_path / str(is_early)
        settings = {"step_in_backward": is_early, "spike_clip": 2}
        trainer = make_trainer(folder, settings, max_grad_norm=0, logging_steps=1)
        trainer.add_callback(MonitorCallback(log_dir=folder / "log"))
        trainer.add_callback(watcher := GradientCounter())
        trainer.train()
        assert (set(watcher.counts) == {0}) == is_early
        assert {"backward", "log"}.isdisjoint({*vars(trainer), *vars(trainer.accelerator)})
        norms = [entry["grad_norm"] for entry in trainer.state.log_history[:6]]
        runs.append((snapshot(trainer.optimizer), norms, RunLog(folder / "log")))
    (ours, our_norms, our_log), (ordinary, norms, log) = runs
    assert_identical(ours, ordinary)
    assert our_norms == pytest.approx(norms, rel=1e-5)
    assert our_log.steps.tolist() == list(range(6))
    for field in log.fields:
        np.testing.assert_array_equal(our_log[field], log[field], field)

    resumed = make_trainer(tmp_path / "again", {"step_in_backward": True}, max_grad_norm=0)
    resumed.train(resume_from_checkpoint=str(tmp_path / "True/checkpoint-3"))
    assert_identical(snapshot(resumed.optimizer), ours)


class GradientCounter(TrainerCallback):
    def __init__(self):
        self.counts = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.counts.append(sum(param.grad is not None for param in model.parameters()))


def test_stepping_in_backward_refuses_the_trainers_clipping(tmp_path):
    with pytest.raises(ValueError, match=r"Set max_grad_norm=0 .* spike_clip"):
        make_trainer(tmp_path, {"step_in_backward": True})
    trainer = make_trainer(tmp_path, {"step_in_backward": True}, max_grad_norm=0)
    trainer.args.max_grad_norm = 1.0
    with pytest.raises(ValueError, match="Set max_grad_norm=0"):
        trainer.train()
