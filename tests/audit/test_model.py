import copy
import inspect
import json

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from gradkeel import audit_model
from tests.graph.models import small_gpt2
from tests.helpers import assert_identical
from tests.losses.helpers import marked_line
from tests.tracing.restless import Restless, everything

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FIRST = ("first.weight", "first.bias")


class Chain(nn.Module):
    def __init__(self, between):
        super().__init__()
        torch.manual_seed(0)
        self.between, self.first, self.last = between, nn.Linear(4, 4), nn.Linear(4, 1)
        self.x = torch.randn(6, 4)

    def loss(self):
        self.log = self.first(self.x).detach().mean().item()  # A cut that leads nowhere.
        return self.last(self.between(self.first, self.x)).square().mean()


class Blocks(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: None)


class Quantizes(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (x.detach() * 8).long().float() / 8)
    backward = staticmethod(lambda ctx, grad: grad)


class Reverses(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


def reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


def under_no_grad(first, x):
    with torch.no_grad():
        hidden = first(x)  # here
    return hidden.tanh()


def written_through_data(first, x):
    result = torch.zeros(6, 4)
    result.data.copy_(first(x))  # here
    return result


def wrapped_later(first, x):
    hidden = first(x)
    hidden = nn.Parameter(hidden)  # here
    return hidden.t().t() + 1


def with_a_mask_too(first, x):
    hidden = first(x)
    mask = hidden > 0
    return mask * hidden.detach()  # here


def after_functions(first, x):
    hidden = Reverses.apply(Quantizes.apply(first(x)))
    return hidden.detach()  # here


def inside_a_checkpoint(first, x):
    def block(hidden):
        return hidden.detach() + first.bias.new_ones(1) * x.requires_grad_()  # here

    return checkpoint(block, first(x), use_reentrant=False)


def discarding(first, x):
    first(x)
    return x


CUTS = [
    (lambda f, x: f(x).detach(), "absent", "detach"),
    (lambda f, x: f(x).tanh().detach_()[:], "absent", "detach"),
    (lambda f, x: f(x).detach().requires_grad_().view(6, 4), "absent", "detach"),
    (lambda f, x: torch.from_numpy(np.tanh(f(x).detach().numpy())), "absent", "detach"),
    (lambda f, x: f(x).data, "absent", "data"),
    (lambda f, x: F.linear(x, f.weight.data, f.bias.data), "absent", "data"),
    (lambda f, x: x * f(x).sum().item(), "absent", "item"),
    (lambda f, x: x * torch.tensor(f(x).sum().item()), "absent", "item"),
    (lambda f, x: x * (2 + float(f(x).sum())), "absent", "item"),
    (lambda f, x: torch.tensor(f(x).tolist()), "absent", "tolist"),
    (lambda f, x: torch.tensor(f(x), requires_grad=True), "absent", "rewrap"),
    (lambda f, x: x * torch.tensor([f(x).sum()]), "absent", "rewrap"),
    (lambda f, x: x.new_tensor(f(x)), "absent", "rewrap"),
    (lambda f, x: (f(x) * 9).long().float(), "absent", "integer_cast"),
    (lambda f, x: ((h := f(x)) / h.detach().max()).char().float(), "absent", "integer_cast"),
    (lambda f, x: x * torch.Tensor([f(x).sum()]), "absent", "item"),
    (lambda f, x: f(x) // 0.1, "absent", "floor_divide"),
    (lambda f, x: reentrant(lambda y: f(y).detach() + y, x.requires_grad_()), "absent", "detach"),
    (lambda f, x: [y := x.clone(), setattr(y, "data", f(x))][0], "absent", "data"),
    (lambda f, x: F.one_hot(f(x).argmax(1), 4).float(), "absent", "argmax"),
    (lambda f, x: x[f(x).topk(2, dim=0).indices[0]], "absent", "topk"),
    (lambda f, x: (f(x) > 0).float(), "absent", "gt"),
    (lambda f, x: checkpoint(f, x, use_reentrant=True), "absent", "checkpoint"),
    (lambda f, x: torch.special.airy_ai(f(x)), "absent", "special_airy_ai"),
    (lambda f, x: Blocks.apply(f(x).exp()), "absent", "Blocks"),
    (lambda f, x: (f(x) * 9).round(), "zero", "round"),
    (lambda f, x: f(x).sign().exp(), "zero", "sign"),
    (lambda f, x: (f(x) - 99).relu(), "zero", "relu"),
    (lambda f, x: reentrant(lambda y: f(y).floor(), x.requires_grad_()), "zero", "floor"),
    (lambda f, x: (f(x) * 0).sqrt(), "nonfinite", "sqrt"),
    (under_no_grad, "absent", "no_grad"),
    (written_through_data, "absent", "data"),
    (wrapped_later, "absent", "rewrap"),
    (with_a_mask_too, "absent", "detach"),
    (after_functions, "absent", "detach"),
    (inside_a_checkpoint, "absent", "detach"),
]


@pytest.mark.parametrize(("between", "kind", "cause"), CUTS)
def test_each_cut_is_named_with_its_line(between, kind, cause):
    model = Chain(between)
    (finding,) = (x for x in audit_model(model, model.loss).findings if "first.bias" in x.params)
    is_lambda = between.__name__ == "<lambda>"
    line = inspect.getsourcelines(between)[1] if is_lambda else marked_line(between)
    assert (finding.kind, finding.cause, finding.params) == (kind, cause, FIRST)
    assert (finding.file, finding.line) == (__file__, line)


@pytest.mark.parametrize(
    "between",
    [
        lambda f, x: (h := f(x)) + (h.round() - h).detach(),
        lambda f, x: Reverses.apply(Quantizes.apply(f(x))),
        lambda f, x: (h := f(x)) / h.abs().max().item() * (h > 0),
        lambda f, x: checkpoint(f, x, use_reentrant=False),
        lambda f, x: checkpoint(f, x.requires_grad_(), use_reentrant=True),
        lambda f, x: torch.compile(f)(x),
    ],
)
def test_a_cut_beside_a_whole_path_is_no_finding(between):
    model = Chain(between)
    assert audit_model(model, model.loss).findings == []


def test_each_parameter_gets_its_own_cut():
    model = nn.ModuleDict({name: nn.Linear(2, 1, bias=False) for name in "abcde"})
    x = torch.ones(2)

    def loss():
        model.d(x)
        return (model.a(x).detach() + model.b(x).round() + model.c(x).data).sum()

    causes = {x.params: x.cause for x in audit_model(model, loss).findings}
    expected = dict(zip("abcde", ("detach", "round", "data", "unused", "unused"), strict=True))
    assert causes == {(f"{name}.weight",): cause for name, cause in expected.items()}


def test_a_loss_that_is_a_number_or_lacks_a_graph():
    model, x = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Tanh()), torch.ones(2).requires_grad_()
    assert audit_model(model, lambda: model(x).sum().item()).findings[0].cause == "item"

    def penalty():
        return torch.autograd.grad(model(x).sum(), x)[0].square().sum()

    assert "create_graph" in audit_model(model, penalty).findings[0].fix


def test_a_backward_pass_that_raises_is_a_finding():
    model = Chain(lambda f, x: torch.special.zeta(f(x).exp() + 1, 2))
    (finding,) = audit_model(model, model.loss).findings
    assert finding.cause == "special_zeta"
    assert "not implemented" in finding.message


def test_a_nan_term_with_a_finite_gradient_is_not_a_finding_beside_a_nan_gradient():
    model, x = nn.Linear(2, 1), torch.ones(3, 2)

    def terms():
        return {"root": (model(x) * 0).sqrt().sum(), "empty": model(x)[:0].mean()}

    (finding,) = audit_model(model, terms).findings
    assert (finding.cause, finding.params) == ("sqrt", ("weight", "bias"))


def test_what_the_optimizer_lacks():
    model = Chain(lambda f, x: f(x))
    stale = torch.optim.SGD(model.parameters())
    assert audit_model(model, model.loss, stale).ok
    model.first = nn.Linear(4, 4)
    (finding,) = audit_model(model, model.loss, stale).findings
    assert (finding.kind, finding.params) == ("not_optimized", FIRST)
    assert "replaced" in str(finding)
    assert audit_model(model, model.loss, [stale, torch.optim.SGD(model.first.parameters())]).ok


def test_healthy_gpt2_and_resnet():
    gpt2, tokens = small_gpt2().train(), torch.randint(999, (2, 8))
    assert audit_model(gpt2, lambda: gpt2(tokens, labels=tokens)).findings == []
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    resnet, images = transformers.ResNetForImageClassification(config), torch.randn(2, 3, 32, 32)
    assert audit_model(resnet, lambda: resnet(images, labels=torch.tensor([0, 1])).loss).ok


def test_layers_that_start_at_zero_wake_those_behind_them():
    frozen = nn.Linear(4, 4).requires_grad_(False)
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(2)), frozen)
    x = torch.randn(3, 4)

    def loss():
        return (frozen(x) + model(x)).square().sum()

    nn.init.zeros_(model[1].weight)
    audit = audit_model(model, loss)
    assert audit.ok
    assert "0.weight" in audit.notes[0]
    assert not model[1].weight.any()

    nn.init.zeros_(model[0].weight)  # Now neither can move.
    assert {x.kind for x in audit_model(model, loss).findings} == {"zero"}


def test_the_model_is_left_as_it_was():
    model = Restless()
    model(x := torch.randn(6, 3)).sum().backward()
    before = copy.deepcopy(everything(model))
    audit_model(model, lambda: (model(x) * 0).sqrt().sum())
    assert_identical(everything(model), before)
    assert "_make_subclass" not in vars(torch.Tensor)


def test_the_audit_prints_and_converts():
    model = Chain(under_no_grad)
    audit = audit_model(model, model.loss)
    assert "No gradient for first.weight, first.bias" in str(audit)
    assert "hidden = first(x)" in str(audit)
    assert json.loads(audit.to_json())["findings"][0]["cause"] == "no_grad"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda m: (m.loss, m.loss), "must be a torch.nn.Module"),
        (lambda m: (m, m.loss()), "pass lambda"),
        (lambda m: (m, lambda: None), "must return a scalar"),
        (lambda m: (m, lambda: m.first(m.x)), "one real number"),
        (lambda m: (m, m.loss, "adam"), "must be a torch optimizer"),
        (lambda m: (m.requires_grad_(False), m.loss), "no parameter that requires"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        audit_model(*arguments(Chain(discarding)))
