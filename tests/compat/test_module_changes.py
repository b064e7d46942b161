"""A module's private dictionaries show each change to it, and wrappers show in its names."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from gradkeel._compat.modules import ModuleStructure, names_with_wrappers, without_wrappers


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


def test_the_wrappers_prefixes_are_known():
    inner = torch.compile(checkpoint_wrapper(nn.Linear(1, 1, bias=False)), backend="eager")
    model = nn.DataParallel(nn.Sequential(inner))
    ((full_name, _),) = model.named_parameters()
    assert without_wrappers(full_name) == "0.weight"
    assert [*names_with_wrappers(model).values()] == ["module.0._checkpoint_wrapped_module.weight"]
