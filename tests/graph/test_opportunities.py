"""Each kind of finding, on a model that has it and on near misses that do not."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from gradkeel import Graph, analyze_graph, capture_graph
from tests.graph.models import Running, blocks
from tests.losses.helpers import marked_line

SIZE = 8 * 8 * 4


def found(kind, model, x=None, config=None, **options):
    if not isinstance(model, nn.Module):
        model = Running(model, layer=nn.Linear(8, 8), other=nn.Linear(8, 8))
    graph = capture_graph(model, torch.randn(8, 8) if x is None else x, **options)
    return [each for each in analyze_graph(graph, config).opportunities if each.kind == kind]


def keeping(model, x):
    model.penalty = x.square().sum()
    return x + 1


def changed_between(_, x):
    x = x.clone()
    first = x.exp()
    return first + x.add_(1).exp()


def replacing_its_buffer(model, x):
    model.table = model.table.exp()
    return x + model.table


def filling(_, x):
    result = torch.zeros(8, 8)
    result[0] = x[0]
    return result


def attention(x):
    return F.dropout((x @ x.T / 3).masked_fill(x > 9, -torch.inf).softmax(-1), 0.5) @ x


# A model that has it, with the saving; and models that do not.
KINDS = {
    "fuse_matmul_add": (
        (lambda m, x: x @ m.weight + x[0], {"traffic": 2 * SIZE}),
        lambda m, x: m.layer(x),
        lambda m, x: (y := x @ m.weight) + y.sum(),
        lambda m, x: ((y := x @ m.weight), y + 1),
        lambda m, x: F.linear(x.view(2, 4, 8).transpose(0, 1), m.weight, x[0]),
    ),
    "fuse_elementwise": (
        (lambda m, x: (x * 2 + 1).relu(), {"traffic": 4 * SIZE}),
        lambda m, x: m.other(m.layer(x).relu()).tanh(),
        lambda m, x: (y := x.exp()) / y.sum(),
        lambda m, x: F.dropout(x),
    ),
    "handwritten_attention": (
        (lambda m, x: attention(x), {"memory": SIZE}),
        lambda m, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
        lambda m, x: m.other(m.layer(x).softmax(-1)),
    ),
    "repeated_subexpression": (
        (lambda m, x: m.layer(x).exp() * m.layer(x).exp(), {"flops": 1024 + 2 * 64}),
        lambda m, x: m.layer(x) * m.other(x),
        lambda m, x: (x * 2) @ (x * 3) + x[0].exp() + x[1].exp() + x.T.sum(0) + x.sum(0),
        lambda m, x: F.dropout(x) + F.dropout(x) + torch.rand_like(x) + torch.rand_like(x),
        lambda m, x: x.exp().add_(1) * x.exp(),
        changed_between,
    ),
    "dead_result": (
        (lambda m, x: [m.other(x).tanh(), m.layer(x)][1], {"flops": 1024 + 2 * 64}),
        lambda m, x: {"a": m.other(x), "b": torch.distributions.Normal(m.layer(x), 1)},
        lambda m, x: [m.table.add_(x.exp()), x + 1][1],
        lambda m, x: x * x.exp().sum().item() * x.cos().tolist()[0][0] * x.sin().numpy().sum(),
        keeping,
    ),
    "recomputed_constant": (
        (lambda m, x: x @ torch.ones(8, 8).tril() @ m.table.T, {"traffic": 3 * SIZE}),
        lambda m, x: x @ m.table.T + m.weight.exp(),
        lambda m, x: x + torch.randn(8, 8).exp(),
        lambda m, x: x + torch.full((8,), x.sum().item()).exp(),
        lambda m, x: x + torch.tensor(np.random.rand(8)).exp(),
        replacing_its_buffer,
        filling,
    ),
    "needless_copy": (
        (lambda m, x: m.layer(x.clone()), {"traffic": 2 * SIZE}),
        lambda m, x: x.clone().add_(1),
        lambda m, x: x.T.reshape(-1).exp() + x.contiguous().sum(),
        lambda m, x: m.table.clone(),
    ),
    "needless_cast": (
        (lambda m, x: m.layer(x.double().float()), {"traffic": 6 * SIZE}),
        lambda m, x: x.double().exp().float(),
        lambda m, x: x.long().float(),
    ),
    "host_read_in_loop": (
        (lambda m, x: x * sum(row.sum().item() for row in x), {"traffic": 8 * 4}),
        lambda m, x: x * x.min().item() * x.max().item() * x.sum().item(),
        lambda m, x: x * sum(row.sum() for row in x).item(),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_that_has_it(kind):
    forward, saving = KINDS[kind][0]
    for backward in (False, True):
        x = torch.randn(8, 8, requires_grad=backward)
        (finding,) = found(kind, forward, x, backward=backward)
        assert {name: getattr(finding.saving, name) for name in saving} == saving
        assert finding.file == __file__
        assert finding.priority == (
            "high" if finding.share >= 0.1 else "medium" if finding.share >= 0.01 else "low"
        )


@pytest.mark.parametrize(
    ("kind", "index"), [(kind, x) for kind, models in KINDS.items() for x in range(1, len(models))]
)
def test_a_model_that_does_not(kind, index):
    assert found(kind, KINDS[kind][index]) == []


def test_what_depends_on_a_number_among_the_arguments_is_no_constant():
    graph = capture_graph(lambda x, step: x + torch.full((8,), step).exp(), (torch.ones(8), 3))
    assert "recomputed_constant" not in [x.kind for x in analyze_graph(graph).opportunities]


def test_a_constant_is_found_after_an_unrelated_read():
    assert found("recomputed_constant", lambda m, x: x * x.sum().item() @ torch.ones(8, 8).tril())


def test_attention_is_found_when_its_weights_are_returned():
    (finding,) = found("handwritten_attention", lambda m, x: ((w := (x @ x.T).softmax(1)) @ x, w))
    assert "returned" in finding.message


def test_an_unused_norm_is_dead_despite_its_statistics():
    model = Running(lambda m, x: [m.norm(m.layer(x)), x + 1][1])
    model.norm, model.layer = nn.BatchNorm1d(8), nn.Linear(8, 8)
    assert any(x.saving.flops > 1024 for x in found("dead_result", model))


def test_a_loop_over_one_layer_is_checkpointed_in_stretches():
    def looping(model, x):
        for _ in range(36):
            x = model.layer(x).tanh()
        return x

    def advised(model, x):
        step = nn.Sequential(model.layer, nn.Tanh())
        return checkpoint_sequential([step] * 36, 6, x, False)

    (finding,) = found("checkpoint", looping, x := torch.ones(4096, 8), backward=True)
    models = (Running(forward, layer=nn.Linear(8, 8)) for forward in (looping, advised))
    before, after = (analyze_graph(capture_graph(m, x, backward=True)).memory for m in models)
    assert finding.saving.memory == pytest.approx(before.peak - after.peak, rel=0.15)


def test_a_batch_norm_folds_only_with_fixed_statistics():
    model, x = nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4)), torch.ones(2, 2, 3, 3)
    assert found("fuse_conv_batch_norm", model.train(), x) == []
    (finding,) = found("fuse_conv_batch_norm", model.eval(), x)
    assert (finding.module, finding.saving.flops) == ("0", 4 * 72)
    assert found("fuse_conv_batch_norm", model.insert(1, nn.ReLU()), x) == []


def test_a_large_tensor_is_one_over_the_threshold():
    def outer(_, x):
        return x[:, None] * x  # here

    assert found("large_tensor", outer, torch.ones(5000), fake=True) == []
    (finding,) = found("large_tensor", outer, torch.ones(6000), fake=True)
    assert (finding.saving.memory, finding.line) == (44_000_000, marked_line(outer))
    assert found("large_tensor", outer, torch.ones(4), {"size_threshold": 63})


def test_lower_precision_is_for_wide_products():
    model, x = nn.Linear(8, 8, bias=False), torch.ones(8, 8)
    (finding,) = found("lower_precision", model, x)
    assert finding.saving.traffic == 3 * SIZE // 2
    with torch.autocast("cpu"):
        assert found("lower_precision", model, x) == []


def test_weights_are_constants_only_when_nothing_trains():
    with torch.no_grad():
        assert found("recomputed_constant", lambda m, x: x @ m.weight.exp())


def test_the_saving_of_a_checkpoint_is_what_following_the_advice_gives():
    layers, x = blocks(6), torch.ones(2048, 32)

    def advised(model, x):
        for layer in model.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    models = layers, Running(advised, layers=layers)
    before, after = (analyze_graph(capture_graph(model, x, backward=True)) for model in models)
    (finding,) = (each for each in before.opportunities if each.kind == "checkpoint")
    assert finding.saving.memory == pytest.approx(before.memory.peak - after.memory.peak, rel=0.1)
    assert "checkpoint" not in [each.kind for each in after.opportunities]
    assert found("checkpoint", layers, x[:1], backward=True) == []


def test_a_flat_stack_is_checkpointed_in_segments():
    layers = nn.Sequential(*(x for _ in range(18) for x in (nn.Linear(8, 8), nn.Tanh())))
    (finding,) = found("checkpoint", layers, x := torch.ones(4096, 8), backward=True)
    assert "segments of 6" in finding.message
    advised = Running(lambda m, x: checkpoint_sequential(m.layers, 6, x, False), layers=layers)
    peaks = [
        analyze_graph(capture_graph(m, x, backward=True)).memory.peak for m in (layers, advised)
    ]
    assert finding.saving.memory == pytest.approx(peaks[0] - peaks[1], rel=0.15)


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (nn.TransformerEncoderLayer(8, 2, 16, 0.0), torch.ones(3, 2, 8)),
        (nn.GRU(8, 8), torch.ones(3, 2, 8)),
        (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()), torch.ones(3, 8)),
    ],
)
def test_torchs_own_layers_are_not_held_against_the_user(model, x):
    analysis = analyze_graph(capture_graph(model, x, backward=True))
    assert {each.kind for each in analysis.opportunities} <= {"lower_precision", "checkpoint"}
    assert analysis.recommendations == tuple(map(str, analysis.opportunities))


def test_a_handmade_graph_has_findings_too():
    shape = (4, 4)
    nodes = [(x, "input", [], shape) for x in "xw"] + [
        (x, "matmul", ["x", "w"], shape) for x in "ab"
    ]
    graph = Graph([*nodes, ("sum", "add", ["a", "b"], shape), ("y", "relu", ["sum"], shape)])
    kinds = {finding.kind for finding in analyze_graph(graph).opportunities}
    assert kinds == {
        "fuse_matmul_add",
        "fuse_elementwise",
        "repeated_subexpression",
        "lower_precision",
    }
