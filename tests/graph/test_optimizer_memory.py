"""An optimizer's state and temporaries in a capture, and the workspaces of fused kernels."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

from gradkeel import BGEAdam, Graph, analyze_graph, capture_graph
from gradkeel._compat.profiling import measure_peak
from tests.graph.models import blocks
from tests.helpers import assert_identical, snapshot


def for_matrices(kind, **settings):
    return lambda params: kind([x for x in params if x.ndim == 2], **settings)


OPTIMIZERS = {
    "AdamW": optim.AdamW,
    "foreach": partial(optim.AdamW, foreach=True),
    "fused": partial(optim.AdamW, fused=True),
    "amsgrad": partial(optim.Adam, amsgrad=True),
    "SGD": partial(optim.SGD, momentum=0.9),
    **{x: getattr(optim, x) for x in ("Adafactor", "Adagrad", "NAdam", "RAdam", "RMSprop")},
    "torch's Muon": for_matrices(optim.Muon),
    "BGEAdam": BGEAdam,
    "16 bits": partial(BGEAdam, state_bits=16, single_pass=True),
    "8 bits": partial(BGEAdam, state_bits=8, spike_clip=2.0, max_grad_norm=1.0),
    "torch backend": partial(BGEAdam, backend="torch"),
    "torch backend, 8 bits": partial(BGEAdam, backend="torch", state_bits=8),
    "Muon": for_matrices(BGEAdam, update="muon"),
}


def memory_of(*args, **options):
    return analyze_graph(capture_graph(*args, **options), {"opportunities": False}).memory


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float32) for name in OPTIMIZERS), ("BGEAdam", torch.bfloat16)],
)
def test_the_peak_is_that_of_a_real_step_in_the_steady_state(name, dtype):
    torch.set_num_threads(1)  # oneDNN has a little scratch memory for each thread.
    model, x = blocks(1, 192).to(dtype), torch.randn(4, 192, dtype=dtype)
    optimizer = OPTIMIZERS[name](model.parameters())
    predicted = [memory_of(model, x, optimizer=optimizer, fake=fake) for fake in (False, True)]

    def step():
        model(x).sum().backward()
        optimizer.step()
        model.zero_grad()

    for _ in range(6):
        step()
    state = sum(x.nbytes for own in optimizer.state.values() for x in own.values())
    peak = state + sum(param.nbytes for param in model.parameters()) + x.nbytes + measure_peak(step)
    predicted += [memory_of(model, x, optimizer=optimizer, fake=fake) for fake in (False, True)]
    for memory in predicted:
        assert memory.by_kind["optimizer_state"] == state
        assert memory.peak == pytest.approx(peak, rel=0.03)


@pytest.mark.parametrize("options", [{}, {"fake": True}, {"profile": True}], ids=str)
@pytest.mark.parametrize("kind", [optim.AdamW, BGEAdam])
def test_the_optimizer_and_the_model_are_left_as_they_were(kind, options):
    model, x, calls = blocks(1), torch.randn(4, 32), []
    optimizer = kind(model.parameters())
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model(x).sum().backward()
    optimizer.step()
    scheduler.step()
    optimizer.register_step_post_hook(lambda *_: calls.append("step"))
    before = snapshot(optimizer), copy.deepcopy([param.grad for param in model.parameters()])
    memory = memory_of(model, x, optimizer=optimizer, **options)
    assert_identical((snapshot(optimizer), [param.grad for param in model.parameters()]), before)
    assert (calls, optimizer.param_groups[0]["lr"]) == ([], 5e-4)
    assert kind is not BGEAdam or optimizer.performance_stats().steps == 1
    assert memory.measured_peak in (None, pytest.approx(memory.peak, rel=0.01))


def test_a_meta_model_with_frozen_layers_and_a_saved_graph():
    with torch.device("meta"):
        model, x = blocks(2), torch.ones(4, 32)
    model[0].requires_grad_(False)
    graph = capture_graph(model, x, optimizer=optim.Adam(model.parameters()))
    states = {value.name: value for value in graph.values if value.kind == "optimizer_state"}
    assert (states["1.0.weight.exp_avg"].bytes, states["1.0.bias.step"].module) == (
        128 * 32 * 4,
        "1.0",
    )
    assert not any(name.startswith("0.") for name in states)
    assert [*dict.fromkeys(node.phase for node in graph)] == ["forward", "backward", "optimizer"]
    assert Graph.from_json(graph.to_json()) == graph
    analysis, plain = analyze_graph(graph), analyze_graph(capture_graph(model, x, backward=True))
    assert "optimizer state" in str(analysis)
    assert [x.kind for x in analysis.opportunities] == [x.kind for x in plain.opportunities]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda _: optim.AdamW, TypeError, "must be an instance"),
        (lambda model: optim.LBFGS(model.parameters()), ValueError, "needs a closure"),
        (lambda _: optim.SGD(blocks(1).parameters()), ValueError, "no parameter of the optimizer"),
    ],
)
def test_an_optimizer_that_cannot_be_captured(make, error, message):
    with pytest.raises(error, match=message):
        capture_graph(model := blocks(1), torch.ones(1, 32), optimizer=make(model))


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.LSTM(128, 256, 2, batch_first=True), (4, 64, 128)),
        (lambda: nn.LSTM(100, 40, bidirectional=True), (50, 7, 100)),
        (lambda: nn.Conv2d(32, 64, 3, padding=1), (4, 32, 32, 32)),
        (lambda: nn.Conv2d(64, 32, 3).to(memory_format=torch.channels_last), (1, 64, 9, 9)),
        (lambda: nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval(), (2, 100, 64)),
    ],
)
def test_the_workspaces_of_fused_kernels_are_counted(make, shape, backward):
    torch.set_num_threads(1)  # oneDNN has a little scratch memory for each thread.
    model, x = make(), torch.randn(shape)
    if torch.__version__ < "2.11":
        if isinstance(model, nn.LSTM):
            pytest.xfail("torch 2.10's LSTM has a larger workspace than the formula gives")
        if isinstance(model, nn.TransformerEncoderLayer) and not backward:
            pytest.xfail("torch 2.10 cannot run the fast path on fake tensors")
    with torch.set_grad_enabled(backward):
        real, fake = (
            memory_of(model, x, backward=backward, **{key: True}) for key in ("profile", "fake")
        )
    assert [real.peak, fake.peak] == pytest.approx([real.measured_peak] * 2, rel=0.05)
