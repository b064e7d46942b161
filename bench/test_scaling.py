"""How a step's time grows with the parameters and with the tensors. The largest takes 12 GB."""

import pytest
from torch.optim import AdamW

from bench.shapes import parameters_of
from gradkeel import BGEAdam


def step_race(race, table, case, tensors, total, rounds):
    params = parameters_of([(total // tensors,)] * tensors)
    peers = {"fused AdamW": AdamW(params, fused=True).step}
    race(table, case, BGEAdam(params).step, peers, rounds)


@pytest.mark.parametrize("millions", [1, 5, 25, 100, 250, 500])
def test_by_parameters(race, millions):
    rounds = max(1000 // millions, 15)
    step_race(race, "Parameters, in 100 tensors", f"{millions}M", 100, millions * 10**6, rounds)


@pytest.mark.parametrize("tensors", [10, 100, 1000, 10_000])
def test_by_tensors(race, tensors):
    step_race(race, "Tensors, of 10M parameters in all", f"{tensors:,}", tensors, 10**7, 60)
