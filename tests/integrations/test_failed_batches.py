"""The batch that fails under a trainer: its diagnosis, its incident, and the trainer's own logs."""

import copy
import csv
import math

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim import AdamW
from torch.utils.tensorboard import SummaryWriter

from gradkeel import BGEAdam, NonFiniteGradientError, RunLog
from gradkeel.integrations import lightning as for_lightning
from gradkeel.integrations import transformers as for_transformers
from gradkeel.integrations.tensorboard import write_to_tensorboard
from tests.helpers import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# With batches of 2 and two of those in a step, this is row 1 of step 3's first micro-batch.
BAD_SAMPLE = 13


def make_data(is_bad=True):
    x = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
    sizes = torch.ones(24)
    sizes[BAD_SAMPLE] = -1 if is_bad else 1
    return [{"x": row, "size": size} for row, size in zip(x, sizes, strict=True)]


class Model(lightning.LightningModule):
    def __init__(self, make_optimizer):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2))
        self.make_optimizer = make_optimizer

    def terms(self, batch):
        output = self.layers(batch["x"]).float().mean(1)
        return {"fit": output.square().mean(), "size": (output * batch["size"].sqrt()).mean()}

    def forward(self, x, size):
        return {"loss": sum(self.terms({"x": x, "size": size}).values())}

    def training_step(self, batch):
        self.log("loss", loss := self(**batch)["loss"])
        return loss

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters(), lr=0.01)


class InLightning:
    module = for_lightning

    def __init__(self, folder, model, callbacks, scaler=None, is_bad=True, logs=False):
        self.model, self.data = model, torch.utils.data.DataLoader(make_data(is_bad), 2)
        self.trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            accumulate_grad_batches=2,
            gradient_clip_val=1.0,
            callbacks=callbacks,
            plugins=scaler and MixedPrecision("16-mixed", "cpu", scaler),
            logger=logs and [TensorBoardLogger(folder, "", ""), CSVLogger(folder, "", "")],
            log_every_n_steps=2,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

    def train(self):
        self.trainer.fit(self.model, self.data)


class InTransformers:
    module = for_transformers

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(torch.utils.data.DataLoader(self.train_dataset, 2))

    def __init__(self, folder, model, callbacks, scaler=None, is_bad=True, logs=False):
        args = transformers.TrainingArguments(
            str(folder),
            max_steps=6,
            gradient_accumulation_steps=2,
            logging_steps=2,
            save_strategy="no",
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        if logs:
            writer = SummaryWriter(folder)
            callbacks = [transformers.integrations.TensorBoardCallback(writer), *callbacks]
        optimizers = model.configure_optimizers(), None
        self.trainer = self.Trainer(
            model, args, None, make_data(is_bad), callbacks=callbacks, optimizers=optimizers
        )
        if scaler:  # accelerate sets float16 up only on a GPU.
            model.forward = torch.autocast("cpu", torch.float16)(model.forward)
            self.trainer.accelerator.scaler = scaler
            self.trainer.accelerator.unscale_gradients = lambda: scaler.unscale_(optimizers[0])
        self.train = self.trainer.train


trainers = pytest.mark.parametrize("host", [InLightning, InTransformers])


@trainers
@pytest.mark.parametrize(
    ("make", "terms", "is_scaled"),
    [(AdamW, Model.terms, False), (BGEAdam, None, False), (AdamW, Model.terms, True)],
    ids=["terms", "the trainer's loss", "float16"],
)
def test_the_failed_batch_is_diagnosed_before_its_step(tmp_path, host, make, terms, is_scaled):
    scaler = torch.amp.GradScaler("cpu", 2.0**21) if is_scaled else None
    callback, model = host.module.LossDebuggerCallback(terms), Model(make)
    with pytest.raises(NonFiniteGradientError, match="step 3") as raised:
        host(tmp_path, model, [callback], scaler).train()
    (fault,) = raised.value.report.faults
    assert (fault.term, fault.op, fault.rows) == ("size" if terms else "loss", "sqrt", (1,))
    assert fault.file == __file__
    assert all(param.isfinite().all() for param in model.parameters())
    if is_scaled:  # It has let the ordinary overflows before that pass.
        assert scaler.get_scale() < 2.0**21


@trainers
def test_a_run_with_ordinary_overflows_keeps_its_bits(tmp_path, host):
    states = []
    for callbacks in [host.module.LossDebuggerCallback(), host.module.MonitorCallback()], []:
        scaler = torch.amp.GradScaler("cpu", 2.0**21)
        (run := host(tmp_path, model := Model(AdamW), callbacks, scaler, is_bad=False)).train()
        assert 2.0**15 < scaler.get_scale() < 2.0**21
        assert not {"training_step", "log"} & vars(run.trainer).keys()
        states.append(copy.deepcopy(model.state_dict()))
    assert_identical(*states)


@trainers
def test_training_may_go_on_after_one_report(tmp_path, host):
    callback = host.module.LossDebuggerCallback(stop_on_nonfinite=False)
    host(tmp_path, Model(BGEAdam), [callback]).train()
    assert [entry.step for entry in callback.debugger.logs if entry.report] == [3]
    assert callback.debugger.logs[-1].step == 5


@trainers
def test_an_incident_has_the_trainers_micro_batches(tmp_path, host):
    callback = host.module.MonitorCallback(log_dir=tmp_path / "log", keep_incidents=3)
    host(tmp_path, model := Model(AdamW), [callback]).train()
    (incident,) = RunLog(tmp_path / "log").incidents
    assert (incident.step, [x["size"].tolist() for x in incident.batch]) == (3, [[1, -1], [1, 1]])
    report = incident.replay(model, Model.terms)
    assert ([x.term for x in report.faults], report.micro_batch, report.rows) == (["size"], 0, (1,))


@trainers
def test_statistics_and_alerts_reach_the_trainers_own_logs(tmp_path, host):
    host(tmp_path, Model(BGEAdam), [host.module.MonitorCallback()], logs=True).train()
    (events := EventAccumulator(str(tmp_path))).Reload()
    prefix = "train/gradkeel" if host is InTransformers else "gradkeel"
    assert [event.value for event in events.Scalars(f"{prefix}/health")] == [0, 2, 0]
    assert [event.value for event in events.Scalars(f"{prefix}/alerts/nonfinite")] == [2]
    assert 0 < events.Scalars(f"{prefix}/max_update_ratio")[0].value < 1
    assert math.isfinite(events.Scalars(f"{prefix}/global_norm")[0].value)
    (text,) = events.Tensors(f"{prefix}/alert_text/text_summary")
    assert b"step 3: nonfinite" in text.tensor_proto.string_val[0]
    if host is InLightning:
        with (tmp_path / "metrics.csv").open() as file:
            assert "2.0" in [row["gradkeel/health"] for row in csv.DictReader(file)]


@trainers
def test_a_callback_stands_for_its_monitor_before_training(tmp_path, host):
    callback = host.module.MonitorCallback()
    with SummaryWriter(tmp_path) as writer:
        with pytest.raises(TypeError, match="pass the callback itself"):
            write_to_tensorboard(callback.monitor, writer)
        write_to_tensorboard(callback, writer, every=2)
        host(tmp_path, Model(AdamW), [callback], is_bad=False).train()
    (events := EventAccumulator(str(tmp_path))).Reload()
    assert [event.step for event in events.Scalars("gradient_norm/layers.0.bias")] == [0, 2, 4]


@trainers
def test_none_is_a_probe_for_terms_that_need_no_batch(tmp_path, host):
    callback = host.module.LossDebuggerCallback(lambda x, _: x.layers[0].bias.sum(), None, every=3)
    host(tmp_path, Model(AdamW), [callback], is_bad=False).train()
    assert [entry.step for entry in callback.debugger.logs] == [3, 6]


def test_settings_that_need_a_probe_or_terms_are_refused():
    with pytest.raises(ValueError, match="every=5 only applies to a probe batch"):
        for_lightning.LossDebuggerCallback(every=5)
    with pytest.raises(TypeError, match="terms must be a function"):
        for_lightning.LossDebuggerCallback(batch=torch.ones(1))
