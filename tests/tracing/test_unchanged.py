"""Each tool puts back what the function changed, or says that it could not."""

import array
import collections
import copy
import functools
import itertools
import logging
import random
import sys
import threading
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.optim.swa_utils import AveragedModel

import gradkeel
from gradkeel import BGEAdam, GradkeelWarning, capture_graph
from gradkeel._dry_run import is_dry_run
from tests.graph.models import Running
from tests.helpers import assert_identical, scripted

X = torch.randn(2, 8, generator=torch.Generator().manual_seed(0))
QUICK = {"dtypes": (torch.float64,), "shapes": (), "second_order": False, "check_numerical": False}
TOOLS = {
    "capture": lambda model: capture_graph(model, X),
    "profile": lambda model: capture_graph(model, X, backward=True, profile=True),
    "audit_model": lambda model: gradkeel.audit_model(model, lambda: model(X).sum()),
    "audit_function": lambda model: gradkeel.audit_function(model, X, config=QUICK),
    "check": lambda model: gradkeel.LossDebugger(model).check(lambda: model(X).sum()),
}


@pytest.fixture(params=TOOLS)
def look(request):
    return TOOLS[request.param]


def doing(action, **parts):
    """Return a model that calls ``action`` on itself in each forward pass."""

    def forward(model, x):
        action(model)
        return x @ model.weight

    return Running(forward, **parts)


class Slotted:
    __slots__ = ("count", "late")
    calls = 0

    def __init__(self):
        self.count = 0

    def bump(self):
        self.count, self.late = self.count + 1, True
        Slotted.calls += 1


def make_helpers():
    return SimpleNamespace(
        slotted=Slotted(),
        nested={"a": [SimpleNamespace(value=0)]},
        seen={0},
        recent=collections.deque([0, 1], maxlen=2),
        ordered=collections.OrderedDict(a=0, b=1),
        counter=collections.Counter(a=1),
        raw=bytearray(b"a"),
        packed=array.array("i", [0]),
        values=np.zeros(3),
        small=torch.zeros(3),
        large=torch.zeros(1 << 16),
        sparse=torch.eye(2).to_sparse(),
        rngs=(
            torch.Generator(),
            random.Random(0),
            np.random.default_rng(0),
            np.random.RandomState(0),
        ),
    )


def change_helpers(h):
    h.slotted.bump()
    h.nested["a"][0].value += 1
    h.seen.add(len(h.seen))
    h.recent.append(2)
    h.ordered.move_to_end("a")
    h.counter.update("ab")
    h.raw.extend(b"b")
    h.packed[0] += 1
    h.values += 1
    h.small.numpy()[0] += 1
    h.large.add_(1)
    h.sparse.mul_(2)
    h.added = draws(h)


def draws(h):
    return [torch.rand(1, generator=h.rngs[0]).item(), *(rng.random() for rng in h.rngs[1:])]


def assert_as_new(h):
    new = make_helpers()
    assert vars(h).keys() == vars(new).keys()
    assert (h.slotted.count, hasattr(h.slotted, "late"), Slotted.calls) == (0, False, 0)
    for name in ("nested", "seen", "recent", "ordered", "counter", "raw", "packed"):
        assert getattr(h, name) == getattr(new, name)
    for name in ("values", "small", "large", "sparse"):
        assert_identical(getattr(h, name), getattr(new, name))
    assert draws(h) == draws(new)


def test_helper_objects_come_back(look):
    model = doing(lambda m: change_helpers(m.helpers), helpers=make_helpers())
    look(model)
    assert_as_new(model.helpers)


HELPERS, TABLE = make_helpers(), None


def change_globals():
    global TABLE, LATE
    TABLE = LATE = torch.ones(2)
    change_helpers(HELPERS)


def test_closures_bound_arguments_and_globals_come_back():
    first, second, third, fourth = (make_helpers() for _ in range(4))
    count, collected = 0, []
    bound = functools.partial(change_helpers, second)

    @torch.no_grad()
    def function(argument, default=third):
        nonlocal count
        count += 1
        collected.append(is_dry_run())
        for helpers in (first, argument, default):
            change_helpers(helpers)
        bound()
        change_globals()

    capture_graph(function, [fourth])
    for helpers in (first, second, third, fourth, HELPERS):
        assert_as_new(helpers)
    assert (count, TABLE, "LATE" in globals()) == (0, None, False)
    assert (collected, is_dry_run()) == ([True], False)


def test_flags_hooks_and_replaced_parts_come_back(look):
    calls = []

    def action(m):
        m.other.eval().double()
        m.other.weight.register_hook(calls.append)
        m.other.register_forward_hook(lambda *_: calls.append(1))
        m.other.bias.requires_grad_(False)
        m.other.bias = nn.Parameter(torch.ones(8))
        nn.utils.parametrize.register_parametrization(m.other, "weight", nn.Tanh())
        m.total.add_(m.weight.sum())
        m.extra = nn.Linear(1, 1)

    other = nn.Linear(8, 8)
    model = doing(lambda m: action(SimpleNamespace(**vars(m), weight=m.weight, other=other)))
    model.total = torch.zeros(())
    before, bias = copy.deepcopy(other.state_dict()), other.bias
    look(model)
    assert_identical(other.state_dict(), before)
    assert (type(other), other.training, other.bias is bias) == (nn.Linear, True, True)
    assert (bias.requires_grad, model.total.requires_grad, model.total.item()) == (True, False, 0)
    other(X).sum().backward()
    assert calls == []


class Training:
    def __init__(self, kind, steps):
        torch.manual_seed(0)
        self.net = nn.Linear(8, 8)
        self.optimizer = kind(self.net.parameters(), lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=1)
        self.average = AveragedModel(self.net)
        for _ in range(steps):
            self.step()

    @torch.enable_grad()
    def step(self):
        self.optimizer.zero_grad()
        self.scaler.scale(self.net(X).square().mean()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        self.average.update_parameters(self.net)

    def state(self):
        numbers = [self.optimizer.param_groups[0]["lr"], self.scaler.get_scale()]
        if isinstance(self.optimizer, BGEAdam):
            numbers += [self.optimizer.performance_stats().steps, self.optimizer.grad_norm]
        tensors = self.net.state_dict(), self.average.state_dict(), self.net.weight.grad
        return numbers, self.scheduler.last_epoch, tensors, self.optimizer.state_dict()["state"]


@pytest.mark.parametrize("kind", [BGEAdam, torch.optim.AdamW])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_training_step_comes_back_whole(look, kind, steps):
    looked, twin = Training(kind, steps), Training(kind, steps)
    look(doing(lambda m: m.training_loop.step(), training_loop=looked))
    assert_identical(looked.state(), twin.state())
    looked.step()
    twin.step()
    assert_identical(looked.state(), twin.state())


@pytest.mark.parametrize("kind", [BGEAdam, torch.optim.AdamW])
def test_an_optimizer_is_found_by_its_step_in_a_hook(kind, monkeypatch):
    net = nn.Linear(8, 8)
    before, optimizer = copy.deepcopy(net.state_dict()), kind([net.weight])
    monkeypatch.setattr(sys, "hidden_optimizer", optimizer, raising=False)
    net.weight.register_post_accumulate_grad_hook(lambda _: sys.hidden_optimizer.step())
    graph = capture_graph(lambda: net(X).sum().backward())
    assert "sqrt" in [node.op for node in graph]
    assert_identical(net.state_dict(), before)
    assert (optimizer.state, net.weight.grad) == ({}, None)


@pytest.mark.parametrize("kind", [BGEAdam, torch.optim.AdamW])
def test_a_step_alone_sees_the_gradients_and_spares_a_pending_graph(kind):
    net = nn.Linear(8, 8)
    net(X).sum().backward()
    pending, grad = net(net(X)).sum(), net.weight.grad.clone()
    assert "sqrt" in [node.op for node in capture_graph(kind(net.parameters()).step)]
    assert_identical(net.weight.grad, grad)
    pending.backward()


def test_a_step_on_fake_tensors_is_reported():
    net = nn.Linear(8, 8)
    optimizer = torch.optim.AdamW(net.parameters())
    with pytest.warns(GradkeelWarning, match="lack the step of AdamW"):
        capture_graph(lambda: (net(X).sum().backward(), optimizer.step()), fake=True)


def test_no_fake_tensor_stays_in_a_cache():
    table = functools.cache(lambda: torch.ones(8))

    def forward(m, x):
        keys = (x @ m.weight * table()).view(1, 1, 2, 8)
        return m.cache.update(keys, keys, 0)[0]

    model = Running(forward, cache=transformers.DynamicCache())
    capture_graph(model, X, fake=True)
    first = model(X)
    capture_graph(model, X, fake=True)
    assert type(first) is torch.Tensor
    assert_identical(model(X), torch.cat([first, first], 2))


def test_each_call_of_an_audit_starts_afresh():
    def forward(m, x):
        m.calls += 1
        m.lazy = x.new_ones(8, 8) if m.lazy is None else m.lazy
        return m.calls * x @ m.lazy @ m.weight

    model = Running(forward, calls=0, lazy=None)
    audit = gradkeel.audit_function(model, X, config={"shapes": ()})
    assert (audit.status, len(audit.supported_dtypes)) == ("implemented", 4)
    assert (model.calls, model(X).dtype) == (0, torch.float32)


def test_an_iterator_is_reported_only_if_it_moved(look):
    model = doing(lambda m: next(m.used), used=itertools.count(), idle=iter([1]))
    with pytest.warns(GradkeelWarning, match=r"changed model\.used, which gradkeel cannot"):
        look(model)


def forever(batches):
    while True:
        yield from batches


@pytest.mark.parametrize(
    "make",
    [
        lambda: iter([0, 0, 0, 0]),
        lambda: enumerate(range(9)),
        lambda: itertools.cycle([0, 1]),
        lambda: (x for x in [0, 0, 0, 0]),
        lambda: forever([0, 0, 0, 0]),
        lambda: iter(torch.utils.data.DataLoader(range(9))),
    ],
)
def test_each_kind_of_iterator_is_watched(make):
    batches = make()
    for _ in range(3):
        next(batches)
    capture_graph(lambda: batches)
    with pytest.warns(GradkeelWarning, match="changed batches"):
        capture_graph(lambda: next(batches))


def test_a_dataset_is_not_copied_and_a_change_to_it_is_reported():
    data = SimpleNamespace(
        pixels=np.zeros(1 << 25, np.float32),
        tensor=torch.zeros(1 << 25),
        rows=[{"label": index} for index in range(100_000)],
    )
    model = doing(lambda m: m.data.pixels[5], data=data)
    capture_graph(model, X)  # Torch imports much on first use.
    tracemalloc.start()
    capture_graph(model, X)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 << 20
    with pytest.warns(GradkeelWarning, match=r"changed model\.data\.pixels"):
        capture_graph(doing(lambda m: m.data.pixels.put(5, 1), data=data), X)


def test_logging_and_other_threads_are_left_alone(caplog, monkeypatch):
    param = nn.Parameter(torch.zeros(()))
    param.grad = torch.ones(())
    monkeypatch.setattr(
        sys, "thread", threading.Thread(target=torch.optim.SGD([param], 1).step), False
    )
    logger = logging.getLogger("looked_at")
    capture_graph(lambda: (logger.error("seen"), sys.thread.start(), sys.thread.join()))
    assert (caplog.messages, param.item()) == (["seen"], -1)


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(8, 8), 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.calls, self.total = self.calls + 1, self.total + 1
        return self.layer(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_comes_back(look):
    look(model := scripted(Counts()))
    assert (model.calls, model.total.item()) == (0, 0)


@pytest.mark.parametrize("kind", [BGEAdam, torch.optim.AdamW])
def test_a_monitor_does_not_count_an_undone_step(look, kind):
    loop = Training(kind, 0)
    with gradkeel.GradientMonitor(loop.net, loop.optimizer) as monitor:
        look(doing(lambda m: loop.step()))
        loop.step()
        assert monitor.state_dict()["steps"] == 1


def test_the_diagnosis_inside_an_audit_is_undone_too():
    model, helpers = nn.Linear(8, 8), make_helpers()
    audit = gradkeel.audit_model(
        model, lambda: change_helpers(helpers) or (0 * model(X)).sqrt().sum()
    )
    assert audit.findings[0].kind == "nonfinite"
    assert_as_new(helpers)


def test_a_step_after_a_backward_pass_through_several_layers_gives_no_warning():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(3, 4)
    optimizer, before = torch.optim.SGD(model.parameters()), copy.deepcopy(model.state_dict())

    def train():
        model(x).square().mean().backward()
        optimizer.step()

    capture_graph(train)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
