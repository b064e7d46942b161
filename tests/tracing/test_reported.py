"""Lists, caches and datasets that a forward pass changes come back, or a warning names them."""

import collections
import dataclasses
import threading
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import gradkeel
from gradkeel import GradkeelWarning
from gradkeel._tracing import fingerprints, reachable
from tests.tracing.test_unchanged import TOOLS, X, doing

WITH_FAKES = TOOLS | {"fake": lambda model: gradkeel.capture_graph(model, X, fake=True)}


@pytest.fixture(params=WITH_FAKES)
def tool(request):
    return WITH_FAKES[request.param]


def test_lists_on_a_module_and_in_a_closure_come_back(tool):
    recent, cache, total = collections.deque(maxlen=3), collections.defaultdict(list), []

    def action(m):
        m.history.append(m.weight * 2)
        recent.append(m.weight * 2)
        cache["keys"].append(m.weight * 2)
        total.append(len(total))

    tool(model := doing(action, history=[]))
    assert (model.history, list(recent), cache, total) == ([], [], {}, [])


def test_weak_and_thread_local_caches_come_back(tool):
    by_module, by_name = weakref.WeakKeyDictionary(), weakref.WeakValueDictionary()
    modules, local = weakref.WeakSet(), threading.local()

    def action(m):
        by_module[m] = by_name["last"] = local.last = m.weight * 2
        modules.add(m)

    tool(model := doing(action))
    assert (model in by_module, len(by_name), len(modules), vars(local)) == (False, 0, 0, {})


def test_a_list_that_only_collects_is_kept_and_reported(tool):
    outputs, idle = [], []
    model = doing(lambda m: m.training or idle.append(0))
    model.register_forward_hook(lambda module, args, output: outputs.append(output))
    with pytest.warns(GradkeelWarning, match=r"appended to outputs\. "):
        tool(model)
    assert outputs


def test_a_bound_append_is_reported(tool):
    seen = []
    with pytest.warns(GradkeelWarning, match=r"appended to model\.log"):
        tool(doing(lambda m: m.log(1), log=seen.append))


def test_a_collecting_list_that_the_model_holds_comes_back_without_a_warning(tool):
    shared = []
    with warnings.catch_warnings():
        warnings.simplefilter("error", GradkeelWarning)
        tool(doing(lambda m: shared.append(1), shared=shared))
    assert shared == []


@dataclasses.dataclass(slots=True)
class Row:
    visits: int = 0


def bump(row):
    row.visits += 1


LARGE = {
    "dicts": (lambda: [{"n": 0} for _ in range(5000)], lambda x: x[4321].update(n=1)),
    "slots": (lambda: {key: Row() for key in range(5000)}, lambda x: bump(x[17])),
    "lists": (lambda: [[] for _ in range(5000)], lambda x: x[-1].append(0)),
    "nested": (lambda: [[Row() for _ in range(80)] for _ in range(80)], lambda x: bump(x[7][7])),
    "arrays": (lambda: [np.zeros(2) for _ in range(5000)], lambda x: x[9].put(1, 1)),
    "objects": (lambda: np.array([Row() for _ in range(5000)]), lambda x: bump(x[9])),
    "replaced": (lambda: [0] * 1_100_000, lambda x: x.__setitem__(777_777, 1)),
    "strided": (lambda: np.zeros((4096, 4096))[:, ::2], lambda x: x.__setitem__((5, 5), 1)),
}


@pytest.mark.parametrize("case", LARGE)
def test_a_change_inside_a_large_collection_is_reported(case):
    make, change = LARGE[case]
    data = make()
    gradkeel.capture_graph(doing(lambda m: None, data=data), X)
    with pytest.warns(GradkeelWarning, match=r"changed model\.data"):
        gradkeel.capture_graph(doing(lambda m: change(m.data), data=data), X)


def test_every_tool_reports_a_large_collection(tool):
    with pytest.warns(GradkeelWarning, match=r"changed model\.rows"):
        tool(doing(lambda m: bump(m.rows[3]), rows=[Row() for _ in range(5000)]))


def test_what_comes_back_in_a_large_collection_is_not_reported():
    bank = [torch.zeros(2) for _ in range(5000)]
    for item in (row := SimpleNamespace(bank=bank), bank):
        bank.append(item)  # Cycles must not stop the check.
    row.seen = set(range(5000))
    gradkeel.capture_graph(doing(lambda m: (m.bank[5].add_(1), m.bank.pop()), bank=bank), X)
    assert (len(bank), bank[5].tolist()) == (5002, [0, 0])


def test_what_is_too_large_to_check_is_named(monkeypatch):
    monkeypatch.setattr(fingerprints, "_MAX_BYTES", 1000)
    with pytest.warns(GradkeelWarning, match=r"cannot tell whether .* changed model\.rows"):
        gradkeel.capture_graph(doing(lambda m: None, rows=[Row() for _ in range(5000)]), X)


def test_objects_past_the_limit_of_the_search_are_watched(monkeypatch):
    monkeypatch.setattr(reachable, "_MAX_OBJECTS", 100)
    with pytest.warns(GradkeelWarning, match=r"changed model\.rows\[199\]"):
        gradkeel.capture_graph(
            doing(lambda m: bump(m.rows[-1]), rows=[Row() for _ in range(200)]), X
        )


def test_check_puts_back_what_terms_reaches_through_its_closure():
    model, state, calls = nn.Linear(8, 1), {"seen": []}, 0
    generator, average = torch.Generator().manual_seed(0), torch.zeros(())
    before = generator.get_state()

    def terms():
        nonlocal calls
        calls += 1
        state["seen"].append(loss := model(X + torch.rand(8, generator=generator)).sum())
        average.add_(loss.detach())
        return loss

    assert gradkeel.LossDebugger(model).check(terms).ok
    assert (state, calls, average.item()) == ({"seen": []}, 0, 0)
    assert torch.equal(generator.get_state(), before)


def test_a_large_real_tensor_that_is_written_among_fake_ones_comes_back():
    state = SimpleNamespace(counts=torch.zeros(1 << 16))
    gradkeel.capture_graph(doing(lambda m: state.counts.add_(1)), X, fake=True)
    assert not state.counts.any()
