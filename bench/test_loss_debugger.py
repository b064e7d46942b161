"""What LossDebugger adds to a training step of the demo's transformer."""

import pytest
import torch

from gradkeel import BGEAdam, LossDebugger
from gradkeel.cli._demo.char_model import CONTEXT, CharTransformer


@pytest.mark.filterwarnings("ignore:Anomaly")
@pytest.mark.parametrize(("method", "rounds"), [("backward", 200), ("check", 30)])
def test_training_step(race, method, rounds):
    torch.manual_seed(0)
    model, batch = CharTransformer(100, 128, 3), torch.randint(100, (16, CONTEXT + 1))
    optimizer, debugger = BGEAdam(model.parameters(), lr=1e-5), LossDebugger(model)

    def terms():
        return {"text": model(batch), "size": model.positions.square().mean()}

    def step(backward):
        optimizer.zero_grad()
        backward(terms)
        optimizer.step()

    def plain():
        step(lambda terms: sum(terms().values()).backward())

    def under_detect_anomaly():
        with torch.autograd.detect_anomaly():
            plain()

    peers = {"a plain step": plain, "a step under `detect_anomaly`": under_detect_anomaly}
    cases = {
        "backward": ("a step with `backward`", lambda: step(debugger.backward)),
        "check": ("`check` of two terms", lambda: debugger.check(terms)),
    }
    race("`LossDebugger`", *cases[method], peers, rounds)
