"""Whole training steps with step_in_backward(), beside ordinary ones."""

import pytest
import torch
import transformers

from gradkeel import BGEAdam
from gradkeel.cli._demo.char_model import CONTEXT, CharTransformer


def gpt2():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    tokens = torch.randint(50_000, (1, 64))
    return model, lambda: model(tokens, labels=tokens).loss


def demo():
    model, batch = CharTransformer(100, 128, 3), torch.randint(100, (16, CONTEXT + 1))
    return model, lambda: model(batch)


CASES = {
    "GPT-2": (gpt2, {}, 25),
    "GPT-2, 8 bits and `spike_clip`": (gpt2, {"state_bits": 8, "spike_clip": 2.0}, 25),
    "the demo's transformer": (demo, {}, 300),
}


@pytest.mark.parametrize("case", CASES)
def test_training_step(race, case):
    make, settings, rounds = CASES[case]
    torch.manual_seed(0)
    model, loss = make()
    optimizer = BGEAdam(model.parameters(), lr=1e-6, **settings)

    def ordinary():
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    def in_backward():
        with optimizer.step_in_backward():
            loss().backward()
        optimizer.step()

    race("`step_in_backward()`", case, in_backward, {"an ordinary step": ordinary}, rounds)
