"""Trainable tensors that a model uses without having registered them."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradkeel import audit_model
from tests.graph.models import Running

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


def audited(function, *, further=(), **parts):
    model = Running(lambda m, x: function(m, x @ m.weight), **parts)
    optimizer = torch.optim.SGD([*model.parameters(), *further])
    return audit_model(model, lambda: model(X).square().mean(), optimizer)


@pytest.mark.parametrize(
    ("make", "use", "names"),
    [
        (lambda: [nn.Linear(8, 8)], lambda p, x: p[0](x), ("part[0].weight", "part[0].bias")),
        (lambda: {"a": nn.PReLU()}, lambda p, x: p["a"](x), ("part['a'].weight",)),
        (lambda: (nn.Parameter(torch.ones(8)),), lambda p, x: p[0] * x, ("part[0]",)),
        (lambda: SimpleNamespace(a=nn.PReLU()), lambda p, x: p.a(x), ("part.a.weight",)),
        (lambda: nn.Parameter(torch.ones(8)).to(torch.float64), torch.mul, ("part",)),
        (lambda: nn.Parameter(torch.ones(8)) * 0.02, torch.mul, ("part",)),
        (lambda: nn.Parameter(torch.ones(8)).unsqueeze(0), torch.mul, ("part",)),
        (lambda: torch.ones(8, requires_grad=True), torch.mul, ("part",)),
        (
            lambda: [nn.PReLU()],
            lambda p, x: checkpoint(p[0], x, use_reentrant=True),
            ("part[0].weight",),
        ),
        (lambda: None, lambda p, x: nn.PReLU()(x), ("a parameter of shape (1,)",)),
    ],
)
def test_each_way_to_miss_registration_is_found(make, use, names):
    (finding,) = audited(lambda m, x: use(m.part, x), part=make()).findings
    assert (finding.kind, finding.cause, finding.params) == ("not_optimized", "unregistered", names)
    assert finding.file == __file__


def test_a_model_with_nothing_registered_needs_no_optimizer():
    model = nn.Module()
    model.layers = [nn.Linear(8, 1)]
    (finding,) = audit_model(model, lambda: model.layers[0](X).sum()).findings
    assert finding.params == ("layers[0].weight", "layers[0].bias")


def test_a_parameter_outside_the_model_is_found_if_the_optimizer_lacks_it():
    temperature = nn.Parameter(torch.ones(()))
    assert audited(lambda m, x: x / temperature).findings[0].params == ("temperature",)
    assert audited(lambda m, x: x / temperature, further=[temperature]).ok


def test_what_is_optimized_or_another_models_gets_a_note_only():
    layer = nn.Linear(8, 8)
    audit = audited(lambda m, x: m.part[0](x), part=[layer], further=layer.parameters())
    assert audit.ok
    assert "will not save them: part[0].weight" in audit.notes[0]
    audit = audited(lambda m, x: layer(x))
    assert audit.ok
    assert "another module" in audit.notes[0]


def test_inputs_aliases_and_frozen_or_unused_layers_are_no_finding():
    model = Running(lambda m, x: m.frozen[0](m.aliases[0](x @ m.weight)) + m.memory)
    model.layer, model.points = nn.Linear(8, 8), X.clone().requires_grad_()
    model.aliases, model.unused = [model.layer], [nn.Linear(8, 8)]
    model.frozen, model.memory = [nn.Linear(8, 8).requires_grad_(False)], model.weight.sum(0)
    audit = audit_model(model, lambda: model(model.points).sum())
    assert (audit.findings, audit.notes) == ([], ())
