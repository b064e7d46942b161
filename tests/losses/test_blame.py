"""Each fault must be laid at the right operation, and look-alikes at none."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Normal
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.losses.helpers import (
    BEHIND_SIDE,
    INF,
    NAN,
    Heads,
    at_row,
    check,
    marked_line,
    only_fault,
    positive,
    rooted,
    with_suspect,
    zero_in_row_2,
)

ALL_ROWS = tuple(range(6))
OTHERS = at_row(2, 0.0).bool()
MISSING, INFINITE = at_row(2, NAN), at_row(2, INF)
FUTURE = torch.ones(6, 6, dtype=torch.bool).triu(1)
CAUSAL = torch.zeros(6, 6).masked_fill(FUTURE, -INF)


def negative_in_row_2(z):
    return positive(z) * at_row(2, -1.0)


def huge_in_row_2(z):
    return positive(z) * at_row(2, 200.0)


def root_of_a_slice_in_place(z):
    copy = zero_in_row_2(z)
    copy[:, 1].sqrt_()
    return copy


def after_a_harmless_nan(z):
    harmless = negative_in_row_2(z).detach().log()
    return torch.where(OTHERS, harmless, 1.0) * (positive(z) * at_row(4, 0.0)).sqrt()


def beside_a_harmless_nan(z):
    harmless, harmful = negative_in_row_2(z).detach().log(), at_row(4, 2.0, 0.5).acos()
    return torch.cat([harmless, harmful], dim=1).flip(1)[:, :3] * z


def with_a_gradient_penalty(z):
    (slope,) = torch.autograd.grad((z * at_row(2, 0.0)).square().sum(), z, create_graph=True)
    return slope.square().sum(1).sqrt()


def normalized_by_a_hook(z):
    z.register_hook(lambda grad: grad / grad.norm(dim=1, keepdim=True))
    return z * at_row(2, 0.0)


def tails(z):
    return Normal(z[:, 0], z[:, 1].exp(), validate_args=False)


# The suspect's values before their mean, then the operation, the phase and the rows.
FAULTS = {
    "discarded root": (
        lambda z: torch.where(OTHERS, negative_in_row_2(z).sqrt(), z),
        ("sqrt", "forward", (2,)),
    ),
    "distance to itself": (
        lambda z: (z[:, None] - z[None]).square().sum(-1).sqrt(),
        ("sqrt", "backward", ALL_ROWS),
    ),
    "entropy": (lambda z: (p := zero_in_row_2(z)) * p.log(), ("log", "forward", (2,))),
    "log of softmax": (
        lambda z: (z + at_row(2, 200.0, column=0)).softmax(1).log(),
        ("log", "forward", (2,)),
    ),
    "discarded softplus": (
        lambda z: torch.where(OTHERS, huge_in_row_2(z).exp().log1p(), z),
        ("exp", "forward", (2,)),
    ),
    "handmade sigmoid": (
        lambda z: 1 / (1 + huge_in_row_2(z).exp()),
        ("exp", "forward", (2,)),
    ),
    "discarded division": (
        lambda z: (z / zero_in_row_2(z))[OTHERS],
        ("div", "forward", (2,)),
    ),
    "nan_to_num": (
        lambda z: negative_in_row_2(z).pow(1.5).nan_to_num(),
        ("pow", "forward", (2,)),
    ),
    "power at zero": (lambda z: zero_in_row_2(z) ** 0.3, ("pow", "backward", (2,))),
    "arcsine at one": (lambda z: (1 - zero_in_row_2(z) / 9).asin(), ("asin", "backward", (2,))),
    "pole of lgamma": (lambda z: zero_in_row_2(z).lgamma(), ("lgamma", "forward", (2,))),
    "hypot at zero": (
        lambda z: torch.hypot(zero_in_row_2(z), zero_in_row_2(z)),
        ("hypot", "backward", (2,)),
    ),
    "half precision": (
        lambda z: (huge_in_row_2(z) * 1e3).half().float().square(),
        ("to_copy", "forward", (2,)),
    ),
    "spread of one value": (lambda z: z[:1, 0].std(), ("std", "forward", (0,))),
    "repeated eigenvalues": (
        lambda z: torch.linalg.eigh(torch.eye(3) * positive(z).mean())[1] * z[:3],
        ("linalg_eigh", "backward", None),
    ),
    "complex log": (
        lambda z: torch.complex(zero_in_row_2(z), zero_in_row_2(z)).log().real,
        ("log", "forward", (2,)),
    ),
    "row without an open position": (
        lambda z: (z @ z.T + CAUSAL.masked_fill(~OTHERS[:, :1], -INF)).softmax(1)[:2],
        ("softmax", "forward", (2,)),
    ),
    "mask times zero": (
        lambda z: (z + (1 - OTHERS.float()) * -INF).softmax(1),
        ("mul", "forward", (0, 1, 3, 4, 5)),
    ),
    "entropy of masked logits": (
        lambda z: (logs := (z @ z.T + CAUSAL).log_softmax(1)) * logs.exp(),
        ("mul", "forward", (0, 1, 2, 3, 4)),
    ),
    "far tail": (
        lambda z: (1 - tails(z).cdf(at_row(2, 99.0, 0.0)[:, 0])).log(),
        ("log", "forward", (2,)),
    ),
    "infinite bound": (
        lambda z: tails(z).cdf(torch.tensor([1, 1, INF, 1, 1, 1])).log(),
        ("mul", "backward", (2,)),
    ),
    "missing label": (
        lambda z: F.mse_loss(z, MISSING, reduction="none")[OTHERS],
        (None, "input", (2,)),
    ),
    "infinite label": (lambda z: F.mse_loss(z, INFINITE), (None, "input", (2,))),
    "in place": (lambda z: zero_in_row_2(z).sqrt_(), ("sqrt", "backward", (2,))),
    "in place on a view": (root_of_a_slice_in_place, ("sqrt", "backward", (2,))),
    "row by row": (
        lambda z: sum(row.sqrt() for row in zero_in_row_2(z) * at_row(5, 0.0)),
        ("sqrt", "backward", (2, 5)),
    ),
    "some of the rows": (lambda z: zero_in_row_2(z)[1:4].sqrt(), ("sqrt", "backward", (2,))),
    "one row rescued": (
        lambda z: (positive(z) * at_row(1, -1.0)).relu().mul(at_row(2, 0.0)).sqrt(),
        ("sqrt", "backward", (2,)),
    ),
    "after a harmless NaN": (after_a_harmless_nan, ("sqrt", "backward", (4,))),
    "beside a harmless NaN": (beside_a_harmless_nan, ("acos", "forward", (4,))),
    "gradient penalty": (with_a_gradient_penalty, ("sqrt", "backward", (2,))),
    "vmap": (lambda z: torch.vmap(torch.sqrt)(zero_in_row_2(z)), ("sqrt", "backward", (2,))),
    "func.grad": (
        lambda z: torch.vmap(torch.func.grad(lambda row: row.sum().sqrt()))(zero_in_row_2(z)),
        ("sqrt", "backward", (2,)),
    ),
    "sparse operand": (
        lambda z: torch.sparse.mm(at_row(2, 0.0)[:, 0].pow(-0.5).diag().to_sparse(), z),
        ("pow", "forward", (2,)),
    ),
    "cond": (
        lambda z: torch.cond(
            z.sum() < 99, lambda x: x.sqrt(), lambda x: x.sin(), (zero_in_row_2(z),)
        ),
        ("sqrt", "backward", (2,)),
    ),
    "hook": (normalized_by_a_hook, ("div", "backward", (2,))),
    "shuffled": (lambda z: zero_in_row_2(z)[[2, 0, 1, 3, 4, 5]].sqrt(), ("sqrt", "backward", (2,))),
    "sorted": (lambda z: zero_in_row_2(z).sum(1).sort()[0].sqrt(), ("sqrt", "backward", (2,))),
    "flipped": (lambda z: zero_in_row_2(z).flip(0).sqrt() * z, ("sqrt", "backward", (2,))),
    "checkpoint": (
        lambda z: checkpoint(lambda y: negative_in_row_2(y).sqrt(), z, use_reentrant=False),
        ("sqrt", "forward", (2,)),
    ),
    "reentrant checkpoint": (
        lambda z: checkpoint(lambda y: zero_in_row_2(y).sqrt(), z, use_reentrant=True),
        ("sqrt", "backward", (2,)),
    ),
    "log in a reentrant checkpoint": (
        lambda z: checkpoint(lambda y: zero_in_row_2(y).log(), z, use_reentrant=True),
        ("log", "forward", (2,)),
    ),
}

CONTROLS = {
    "built-in norm at zero": lambda z: zero_in_row_2(z).norm(dim=1),
    "causal mask": lambda z: (z @ z.T).masked_fill(FUTURE, -INF).softmax(1) @ z,
    "additive mask": lambda z: (z @ z.T + CAUSAL).softmax(1) @ z,
    "NaN that relu drops": lambda z: negative_in_row_2(z).relu().sqrt() * OTHERS,
    "discarded log of a negative": lambda z: torch.where(OTHERS, negative_in_row_2(z).log(), z),
    "label masked in time": lambda z: F.mse_loss(z[OTHERS], at_row(2, NAN)[OTHERS]),
    "NaN in a statistic": lambda z: z + negative_in_row_2(z).detach().sqrt().nanmean(),
    "while_loop": lambda z: torch.while_loop(
        lambda count, _: count < 2, lambda count, x: (count + 1, x.sin()), (torch.tensor(0), z)
    )[1],
    "infinite clamp": lambda z: z.clamp(at_row(2, -INF, -1.0), at_row(3, INF)),
}


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_traced_to_its_birth(name):
    suspect, expected = FAULTS[name]
    model, terms = with_suspect(lambda z: suspect(z).mean())
    (fault,) = check(model, terms).faults
    assert (fault.term, fault.op, fault.phase, fault.rows) == ("suspect", *expected)
    assert fault.file == __file__
    assert fault.fix

    terms()["suspect"].backward()
    grads = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    assert set(fault.params) == {name for name, grad in grads.items() if not grad.isfinite().all()}
    assert fault.kind == ("nan" if any(grad.isnan().any() for grad in grads.values()) else "inf")


@pytest.mark.parametrize("name", CONTROLS)
def test_a_look_alike_is_no_fault(name):
    assert check(*with_suspect(lambda z: CONTROLS[name](z).mean())).ok


HARMLESS = [
    lambda x: x.flip(1),
    lambda x: x * 2 + 1,
    lambda x: x.T.contiguous().T,
    lambda x: x.clone().add_(1),
    lambda x: x.cumsum(1),
    lambda x: x.double().float(),
    lambda x: x @ torch.ones(3, 3),
    lambda x: torch.cat([x, (x.detach() * 0 - 1).log()], 1)[:, :3],
    lambda x: torch.maximum(x, torch.full_like(x, -INF)),
    lambda x: x + torch.where(OTHERS, at_row(2, NAN), 0),
    lambda x: x.clone().masked_fill_(at_row(0, 1.0, 0.0, 1).bool(), -INF).softmax(1) + x,
]
HARMFUL = {
    ("sqrt", "backward"): lambda x, zeros: x + (positive(x) * zeros).sqrt(),
    ("log10", "forward"): lambda x, zeros: x + (positive(x) * zeros).log10().clamp_min(-1),
    ("rsqrt", "forward"): lambda x, zeros: x + (positive(x) * zeros).rsqrt().nan_to_num(0, 0),
    ("acosh", "backward"): lambda x, zeros: x + (1 + positive(x) * zeros).acosh(),
}
SOME_HARMLESS = st.lists(st.sampled_from(HARMLESS), max_size=4)


@given(SOME_HARMLESS, st.sampled_from(list(HARMFUL)), SOME_HARMLESS, st.integers(0, 5))
def test_a_fault_is_found_among_any_decoys(before, planted, after, row):
    def suspect(z):
        for step in (*before, lambda x: HARMFUL[planted](x, at_row(row, 0.0)), *after):
            z = step(z)
        return z.mean()

    fault = only_fault(suspect)
    assert (fault.op, fault.phase) == planted
    assert fault.rows in ((row,), None)
    assert "More NaN or inf" not in fault.message


def test_an_infinite_gradient_is_not_called_nan():
    model = Heads()
    model.cosine = nn.Parameter(torch.tensor([0.2, 1.0, -0.4, 0, 0, 0]))
    fault = only_fault(lambda z: model.cosine.acos().mean(), model)
    assert (fault.kind, fault.params, fault.op, fault.rows) == ("inf", ("cosine",), "acos", None)
    assert "clamp" in fault.fix


@pytest.mark.parametrize("mask", [torch.tensor(True), torch.tensor(-INF)])
def test_a_sequence_of_padding_is_traced_into_torchs_attention(mask):
    model, padding = Heads(), torch.zeros(2, 3, dtype=mask.dtype)
    model.attention = nn.MultiheadAttention(3, 1, batch_first=True)
    padding[0, 2] = padding[1] = mask

    def suspect(z):
        x = z.view(2, 3, 3)
        return model.attention(x, x, x, key_padding_mask=padding)[0][0].sum()  # here

    fault = only_fault(suspect, model)
    assert (fault.op, fault.phase, fault.module) == ("softmax", "forward", "attention")
    assert (fault.line, fault.rows) == (marked_line(suspect), (3, 4, 5))


@pytest.mark.parametrize("value", [NAN, INF, -INF])
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Linear(4, 4),
        lambda: nn.LayerNorm(4),
        lambda: nn.BatchNorm1d(5),
        lambda: nn.Conv1d(5, 2, 3),
        lambda: nn.LSTM(4, 4, batch_first=True),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    ],
)
def test_a_bad_feature_came_in_with_the_data(layer, value):
    model, dataset = nn.Sequential(layer()), torch.randn(20, 5, 4)
    dataset[12, 1, 3] = value

    def terms():
        output = model(dataset[torch.arange(9, 15)] / 2)
        return (output[0] if isinstance(output, tuple) else output).tanh().sum()

    (fault,) = check(model, terms).faults
    assert (fault.term, fault.op, fault.phase, fault.rows) == ("loss", None, "input", (3,))


def test_a_spoiled_parameter_is_named():
    model, terms = with_suspect(torch.mean)
    model.trunk.bias.data[1] = NAN
    report = check(model, terms)
    assert [fault.term for fault in report.faults] == ["fit", "suspect"]
    for fault in report.faults:
        assert (fault.op, fault.phase, fault.module, fault.rows) == (None, "input", "trunk", None)
        assert "the parameter trunk.bias" in fault.message


def test_rows_are_not_told_from_a_size_that_matches_by_chance():
    def suspect(z):
        wide = torch.cat([z, z * torch.tensor([1, 0, 1])], dim=1)
        return wide.square().mean(0).sqrt().sum()

    assert only_fault(suspect).rows is None


def test_each_term_has_its_own_fault():
    model, x = Heads(), torch.randn(6, 4)

    def terms():
        prediction, z = model(x)
        both = zero_in_row_2(z).log().sum() + rooted(z)
        return {"both": both, "fit": prediction.sum(), "root": rooted(z)}

    both, root = check(model, terms).faults
    assert (both.term, both.op, root.term, root.op) == ("both", "log", "root", "sqrt")


@pytest.mark.parametrize("is_claimed", [True, False])
def test_stacked_terms_are_judged_apart(is_claimed):
    model, x = Heads(), torch.randn(6, 4)

    def terms():
        prediction, z = model(x)
        weighted = torch.stack([prediction.sum(), z.sum(), rooted(z)]) * torch.tensor([1, 2, 3])
        return dict(zip("abc" if is_claimed else "ab", weighted, strict=False))

    faults = check(model, terms).faults
    assert [(x.term, x.op) for x in faults] == [(x, "sqrt") for x in ("c" if is_claimed else "ab")]


def assigned(good, bad):
    losses = torch.zeros(2)
    losses[0], losses[1] = good.sum(), torch.where(bad > 0, bad.sqrt(), 0).sum()
    return losses


@pytest.mark.parametrize(
    "stack",
    [
        assigned,
        lambda good, bad: torch.stack([good.sum(1), bad.sqrt().sum(1)]).mean(1),
        lambda good, bad: torch.stack([good.sum(), bad[2].sum()]).sqrt(),
        lambda good, bad: torch.stack([good[:, 0], bad[:, 0]], dim=1).sqrt().mean(0),
    ],
)
def test_a_vector_of_terms_is_taken_apart_however_it_was_made(stack):
    model, x = Heads(), torch.randn(6, 4)

    def terms(bad=zero_in_row_2):
        losses = stack(positive(z := model(x)[1]), bad(z))
        return {"good": 2 * losses[0], "bad": losses[1]}

    report = check(model, terms)
    assert [(fault.term, fault.op) for fault in report.faults] == [("bad", "sqrt")]
    terms(positive)["good"].backward()
    expected = model.side.weight.grad.norm().item()
    assert report.terms["good"].param_norms["side.weight"] == pytest.approx(expected)


def test_a_model_may_run_under_torch_func_or_on_slices_of_the_batch():
    model, x = nn.Linear(4, 3), torch.randn(6, 4)
    assert check(model, lambda: torch.vmap(torch.func.jacrev(model))(x).square().sum()).ok
    for run in (torch.vmap(model), lambda x: torch.cat([model(part) for part in x.split(2)])):
        (fault,) = check(model, lambda run=run: rooted(run(x))).faults
        assert (fault.op, fault.rows in ((2,), None)) == ("sqrt", True)


def test_a_compiled_model_is_replayed_eagerly():
    model, terms = with_suspect(rooted, torch.compile(Heads(), backend="aot_eager"))
    (fault,) = check(model, torch.compile(terms, backend="aot_eager")).faults
    assert (fault.term, fault.op, fault.line) == ("suspect", "sqrt", marked_line(rooted))
    assert fault.params == BEHIND_SIDE


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(root := x.sqrt())
        return root

    @staticmethod
    def backward(ctx, grad):
        return grad / (2 * ctx.saved_tensors[0])  # here


class RawRoot(torch.autograd.Function):
    """Like a kernel of the user's, it works where torch cannot see."""

    @staticmethod
    def forward(ctx, x):
        ctx.root = np.sqrt(x.detach().numpy())
        return torch.from_numpy(ctx.root)

    @staticmethod
    def backward(ctx, grad):
        result = torch.empty(grad.shape)  # here
        np.divide(grad.numpy(), 2 * ctx.root, out=result.numpy())
        return result


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("function", [Root, RawRoot])
def test_a_custom_function_is_blamed_for_its_own_faults_only(function):
    fault = only_fault(lambda z: function.apply(zero_in_row_2(z)).sum())
    assert (fault.op, fault.phase, fault.rows) == (function.__name__, "backward", (2,))
    assert fault.line == marked_line(function)

    fault = only_fault(lambda z: function.apply(negative_in_row_2(z)).sum())
    assert (fault.op, fault.phase) == (function.__name__, "forward")
    assert only_fault(lambda z: rooted(function.apply(positive(z)))).op == "sqrt"
    assert only_fault(lambda z: function.apply(negative_in_row_2(z).log1p()).sum()).op == "log1p"


def test_a_sparse_gradient_is_traced():
    model, tokens = nn.Embedding(9, 3, sparse=True), torch.arange(6)
    report = check(model, lambda: {"a": model(tokens).sum(), "b": rooted(model(tokens))})
    assert [(fault.term, fault.op) for fault in report.faults] == [("b", "sqrt")]
    assert report.terms["a"].grad_norm == pytest.approx(18**0.5)


def detached(z):
    return z.detach().square().mean()  # here


def itemized(z):
    return z.square().mean().item()  # here


def rewrapped(z):
    return torch.tensor(z.square().mean().item(), requires_grad=True)  # here


def through_data(z):
    return z.data.square().mean()  # here


def unrecorded(z):
    with torch.no_grad():
        return z.square().mean()  # here


def counted(z):
    choices = z.argmax(1)  # here
    return choices.float().mean()


@pytest.mark.parametrize(
    ("suspect", "cause"),
    [
        (detached, "detach()"),
        (itemized, "item()"),
        (rewrapped, "item()"),
        (through_data, ".data"),
        (unrecorded, "no_grad()"),
        (counted, "argmax"),
    ],
)
def test_a_cut_term_is_told_with_the_line_that_cut_it(suspect, cause):
    fault = only_fault(suspect)
    assert (fault.kind, fault.params, fault.op, fault.phase) == (
        "no_grad",
        BEHIND_SIDE,
        None,
        "graph",
    )
    assert (fault.file, fault.line) == (__file__, marked_line(suspect))
    assert cause in fault.message


def test_a_constant_term_is_cut_but_one_for_another_model_is_not():
    assert only_fault(lambda z: torch.zeros(())).params == ()
    other = nn.Linear(3, 1)
    assert check(*with_suspect(lambda z: other(z.detach()).sum())).ok


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_of_frozen_inputs_leaves_parameters_unreached():
    model, x = Heads(), torch.randn(6, 4)
    model.adapter = nn.Linear(4, 8)

    def adapted(z):
        return model.side(checkpoint(model.adapter, x, use_reentrant=True)).sum()  # here

    report = check(*with_suspect(adapted, model))
    assert report.ok
    assert report.unreached == ("adapter.weight", "adapter.bias")
    assert f"reentrant checkpoint ({__file__}:{marked_line(adapted)})" in report.notes[0]
