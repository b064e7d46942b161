"""The real writer, read back by TensorBoard's own loader."""

import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from gradkeel import BGEAdam, GradientMonitor, RunLog
from gradkeel.cli import main
from gradkeel.integrations.tensorboard import write_to_tensorboard
from tests.monitor.helpers import make_model, train
from tests.monitor.test_log import Run


def test_scalars_and_alerts_arrive(tmp_path):
    model = make_model()
    model[0].bias.requires_grad_(False)
    optimizer = BGEAdam(model.parameters())
    monitor = GradientMonitor(model, optimizer, log_dir=tmp_path / "log")
    with SummaryWriter(tmp_path) as writer:
        write_to_tensorboard(monitor, writer, every=5)
        train(model, optimizer, 12, lambda: torch.zero_(model[4].bias.grad))

    events = EventAccumulator(str(tmp_path)).Reload()
    norms = {event.step: event.value for event in events.Scalars("gradient_norm/0.weight")}
    assert norms == {step: RunLog(tmp_path / "log")["norm"][step, 0] for step in (0, 5, 9, 10)}
    assert events.Scalars("gradient_beta1/0.weight")[0].value == pytest.approx(0.9)
    assert "gradient_norm/0.bias" not in events.Tags()["scalars"]
    (alert,) = events.Tensors("gradient_alerts/text_summary")
    assert alert.tensor_proto.string_val[0].startswith(b"    step 9: no_flow in 4.bias")


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "gradkeel.integrations.tensorboard")
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(ImportError, match=r"pip install .gradkeel\[tensorboard\]"):
        import gradkeel.integrations.tensorboard  # noqa: F401


def test_a_finished_log_is_exported(tmp_path):
    Run(tmp_path / "log").steps(*[1] * 12, torch.nan)
    assert main(["report", str(tmp_path / "log"), f"--tensorboard={tmp_path / 'events'}"]) == 0
    (events := EventAccumulator(str(tmp_path / "events"))).Reload()
    tag = f"gradient_norm/{RunLog(tmp_path / 'log').names[0]}"
    assert [(x.step, str(x.value)) for x in events.Scalars(tag)] == [
        (0, "1.0"),
        (10, "1.0"),
        (12, "nan"),
    ]
    assert [x.step for x in events.Tensors("gradient_alerts/text_summary")] == [12]
