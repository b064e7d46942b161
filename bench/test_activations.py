"""Whole training steps with activations=True, beside monitored ones without."""

import contextlib
import copy

import pytest
import torch
import transformers

from gradkeel import BGEAdam, GradientMonitor

# The sizes of a GPT-2, the shape of its batch, and the rounds.
CASES = {
    "GPT-2 124M, 128 tokens": ({}, (1, 128), 5),
    "4 blocks of 256, 4 x 512 tokens": (
        {"n_layer": 4, "n_embd": 256, "n_head": 4, "vocab_size": 500},
        (4, 512),
        7,
    ),
    "2 blocks of 64, 8 x 64 tokens": (
        {"n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 500},
        (8, 64),
        100,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_ten_training_steps(race, case):
    sizes, shape, rounds = CASES[case]
    config = transformers.GPT2Config(**sizes, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    first, tokens = transformers.GPT2LMHeadModel(config), torch.randint(500, shape)

    def trainer(model, activations):
        optimizer = BGEAdam(model.parameters(), lr=1e-6)
        monitors.enter_context(GradientMonitor(model, optimizer, activations=activations))

        def train():
            for _ in range(10):  # One of them is sampled.
                optimizer.zero_grad()
                model(tokens, labels=tokens).loss.backward()
                optimizer.step()

        return train

    with contextlib.ExitStack() as monitors:
        peers = {"the same without": trainer(copy.deepcopy(first), False)}
        race("Ten steps with `activations=True`", case, trainer(first, True), peers, rounds)
