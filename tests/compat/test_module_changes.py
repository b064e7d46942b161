"""A module's private dictionaries show each change to its structure."""

import pytest
import torch
from torch import nn

from gradkeel._compat.module_changes import ModuleStructure


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.append(nn.Tanh()),
        lambda model: model.pop(1),
        lambda model: model.register_parameter("scale", nn.Parameter(torch.ones(1))),
        lambda model: model[0].add_module("adapter", nn.Tanh()),
    ],
)
def test_new_and_lost_members_are_a_change(change):
    structure = ModuleStructure(model := nn.Sequential(nn.Linear(1, 1), nn.ReLU()))
    assert not structure.has_changed()
    change(model)
    assert structure.has_changed()


def test_the_views_show_a_replaced_parameter():
    (view,) = ModuleStructure(model := nn.Linear(1, 1, bias=False)).parameter_views
    model.weight = nn.Parameter(torch.ones(1, 1))
    assert next(iter(view)) is model.weight
