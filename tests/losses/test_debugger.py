import copy
import json
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn

from gradkeel import BGEAdam, GradkeelWarning, LossDebugger, NonFiniteGradientError
from gradkeel.losses._debugger import log
from tests.helpers import assert_identical
from tests.losses.helpers import (
    BEHIND_SIDE,
    NAN,
    Heads,
    at_row,
    check,
    marked_line,
    rooted,
    with_suspect,
)
from tests.tracing.restless import Restless, everything


def flat_gradient(model, term):
    grads = torch.autograd.grad(term, list(model.parameters()), materialize_grads=True)
    return torch.cat([grad.flatten() for grad in grads]).double()


@pytest.mark.parametrize("size", [1.0, 1e-32, 1e30])
def test_healthy_figures_match_autograd(size):
    model, x = Heads(), torch.randn(6, 4)
    model.idle, model.frozen = nn.Linear(1, 1), nn.Parameter(torch.ones(1))

    def terms():
        prediction, z = model(x)
        return {"a": prediction.mean() * size, "gone": None, "b": z.square().sum().reshape(1)}

    a, b = (flat_gradient(model, terms()[name]) for name in "ab")
    model.frozen.requires_grad_(False)
    report = check(model, terms)
    assert (report.ok, report.absent) == (True, ("gone",))
    assert report.unreached == ("idle.weight", "idle.bias")
    assert report.terms["b"].value == terms()["b"].item()
    assert report.terms["a"].grad_norm == pytest.approx(a.norm().item(), rel=1e-6, abs=0)
    assert report.terms["b"].param_norms["trunk.weight"] == pytest.approx(b[1:33].norm().item())
    assert tuple(report.terms["b"].param_norms) == BEHIND_SIDE
    expected = pytest.approx((a @ b / a.norm() / b.norm()).item(), abs=1e-6)
    assert report.terms["a"].cosines["b"] == report.terms["b"].cosines["a"] == expected


def test_a_report_prints_its_faults_and_a_table(capsys):
    model, terms = with_suspect(rooted)
    report = LossDebugger(model).check(terms)
    text = capsys.readouterr().out
    assert str(report) in text
    assert f"helpers.py:{marked_line(rooted)}" in text
    assert "return zero_in_row_2(z).sqrt().mean()" in text
    rows = [line.split() for line in text.splitlines()]
    assert ["parameter", "fit", "suspect"] in rows
    assert ["trunk.bias", "ok", "bad", "(NaN)"] in rows
    assert ["head.bias", "ok", "-"] in rows

    data = json.loads(report.to_json())
    assert (data["ok"], data["faults"][0]["rows"]) == (False, [2])
    assert data["terms"]["suspect"]["grad_norm"] == "nan"


def test_a_name_cannot_drive_the_terminal():
    model = Heads()
    assert "\x1b" not in str(check(model, lambda: {"\x1b[2J": rooted(model(torch.ones(6, 4))[1])}))


@pytest.mark.parametrize("fails", [False, True])
def test_check_leaves_everything_as_it_was(fails):
    model, x = Restless(), torch.randn(6, 3, requires_grad=True)
    other, generator, steps = nn.BatchNorm1d(3), torch.Generator(), []
    model(x).sum().backward()
    model.norm.bias.grad = None
    model.norm.weight.register_post_accumulate_grad_hook(steps.append)
    pending, own_grad = model.norm(x).square().sum(), model.norm.weight.grad

    def terms():
        z = other(model(x)) * torch.rand(3, generator=generator)
        model.zero_grad(set_to_none=False)
        return {"a": z.sum(), "b": 1 / 0 if fails else rooted(z)}

    def state():
        outside = other.running_mean.clone(), generator.get_state()
        return everything(model, x, *other.parameters()), outside

    before = state()
    if fails:
        with pytest.raises(ZeroDivisionError):
            check(model, terms)
    else:
        assert not check(model, terms).ok
    assert_identical(state(), before)
    assert (model.norm.weight.grad is own_grad, steps) == (True, [])
    pending.backward()
    assert len(steps) == 1


@pytest.mark.parametrize("suspect", [torch.sum, rooted])
def test_backward_leaves_what_a_plain_backward_does(suspect):
    def train(backward):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(1)
        model, x = Restless(), torch.randn(6, 3)
        terms = lambda: {"a": (z := model(x)).square().mean(), "b": suspect(z), "c": None}  # noqa: E731
        return [backward(model, terms) for _ in range(2)], everything(model)

    def plain(_, terms):
        values = terms()
        (loss := values["a"] + values["b"]).backward()
        return loss

    def debugged(model, terms):
        return LossDebugger(model, stop_on_nonfinite=False, verbose=False).backward(terms)

    torch.testing.assert_close(train(debugged), train(plain), rtol=0, atol=0, equal_nan=True)


def test_a_healthy_backward_runs_compiled_code():
    runs = []

    def backend(graph, _):
        return lambda *inputs: runs.append(1) or graph(*inputs)

    model, terms = with_suspect(torch.sum, torch.compile(Heads(), backend=backend))
    LossDebugger(model).backward(terms)
    assert runs == [1]


def test_a_healthy_backward_runs_the_terms_once_and_says_nothing(capsys):
    calls = []
    model, terms = with_suspect(lambda z: calls.append(1) or z.sum())
    debugger = LossDebugger(model)
    assert not debugger.backward(terms).requires_grad
    assert (calls, debugger.last_report, capsys.readouterr().out) == ([1], None, "")


@pytest.mark.parametrize(
    "draw",
    [lambda: int(torch.randint(6, ())), lambda: random.randrange(6), lambda: np.random.randint(6)],
)
def test_a_failure_is_replayed_from_the_same_random_state(draw):
    rows = []

    def suspect(z):
        rows.append(draw())
        return (z.exp() * at_row(rows[-1], 0.0)).sqrt().sum()

    model, terms = with_suspect(suspect)
    for _ in range(4):
        model.zero_grad()
        with pytest.raises(NonFiniteGradientError, match=r"'suspect' gives a NaN") as raised:
            LossDebugger(model, verbose=False).backward(terms)
        assert raised.value.report.faults[0].rows == (rows[-2],)
    assert pickle.loads(pickle.dumps(raised.value)).report.faults == raised.value.report.faults


def test_the_replay_starts_from_the_buffers_before_the_failure():
    model = Heads()
    model.register_buffer("average", torch.zeros(()))

    def suspect(z):
        logs = (z.exp() * at_row(2, 0.0)).log()
        term = ((logs - model.average.clone()) * z).mean()
        model.average.lerp_(logs.detach().mean() * 0, 0.1)
        return term

    with pytest.raises(NonFiniteGradientError) as raised:
        LossDebugger(model, verbose=False).backward(with_suspect(suspect, model)[1])
    assert raised.value.report.faults[0].op == "log"
    assert model.average.isnan()


def test_a_large_buffer_that_the_failure_spoiled_is_not_blamed():
    model = Heads()
    model.register_buffer("queue", torch.zeros(1 << 19, 3))

    def suspect(z):
        term = (z * model.queue[:6].clone()).sum() + (logs := (z - 9).sqrt()).sum()
        model.queue[:6] = logs.detach()
        return term

    with pytest.raises(NonFiniteGradientError) as raised:
        LossDebugger(model, verbose=False).backward(with_suspect(suspect, model)[1])
    assert raised.value.report.faults[0].op == "sqrt"
    assert model.queue.isnan().sum() == 18


def test_tensors_that_the_terms_make_are_not_rolled_back():
    kept, model, x = [], Heads(), torch.randn(6, 4)
    before = x.clone()

    def terms():
        kept.extend([copy.deepcopy(x), torch.tensor([1.0]).add_(5)])
        return model(x.add_(1))[1].sum()

    check(model, terms)
    assert_identical([x, *kept], [before, before, torch.tensor([6.0])])


def test_a_sum_that_overflows_is_a_fault_of_no_term():
    model = nn.ParameterList([torch.zeros((), dtype=torch.float16)])
    (fault,) = check(model, lambda: dict.fromkeys("ab", model[0] * 40000.0)).faults
    assert (fault.term, fault.kind) == (None, "inf")


def test_outputs_of_any_class_are_kept_without_their_graph():
    model = nn.Linear(1, 1)
    model.register_forward_hook(lambda _, __, loc: torch.distributions.Normal(loc, 1))
    debugger = LossDebugger(model, keep_grads=True)
    debugger.backward(lambda: model(torch.ones(1)).mean)
    assert not debugger.logs[0].outputs.loc.requires_grad


def test_without_stopping_it_reports_and_the_optimizer_skips(capsys):
    model, terms = with_suspect(rooted)
    debugger, before = LossDebugger(model, stop_on_nonfinite=False), copy.deepcopy(model)
    assert debugger.backward(terms).isfinite()
    assert "backward pass of sqrt" in capsys.readouterr().out
    assert debugger.last_report is debugger.logs[-1].report
    with pytest.warns(GradkeelWarning):
        BGEAdam(model.parameters(), nonfinite="skip_step").step()
    assert_identical(model.state_dict(), before.state_dict())


@pytest.mark.parametrize(
    ("factors", "why"), [([NAN, 1.0], "finite in the replay"), ([NAN], "StopIteration")]
)
def test_a_failure_that_does_not_repeat_still_stops(factors, why):
    batches = iter(factors)
    model, terms = with_suspect(lambda z: z.sum() * next(batches))
    with pytest.raises(NonFiniteGradientError, match=why) as raised:
        LossDebugger(model, verbose=False).backward(terms)
    (fault,) = raised.value.report.faults
    assert (fault.term, fault.kind, fault.params) == (None, "nan", BEHIND_SIDE)


@pytest.mark.parametrize("scales_itself", [False, True])
@pytest.mark.parametrize("is_faulty", [False, True])
def test_under_a_scaler_only_a_real_fault_stops(is_faulty, scales_itself):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    model, plain = with_suspect(rooted if is_faulty else lambda z: z.float().square().mean())
    plain = torch.autocast("cpu", torch.float16)(plain)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    debugger = LossDebugger(model, verbose=False, scaler=None if scales_itself else scaler)
    terms = (lambda: {k: scaler.scale(v) for k, v in plain().items()}) if scales_itself else plain
    if is_faulty:
        with pytest.raises(NonFiniteGradientError) as raised:
            debugger.backward(terms)
        assert [(x.term, x.op) for x in raised.value.report.faults] == [("suspect", "sqrt")]
        return
    for _ in range(12):
        optimizer.zero_grad()
        debugger.backward(terms)
        scaler.unscale_(optimizer)
        norm = nn.utils.get_total_norm([param.grad for param in model.parameters()])
        scaler.step(optimizer)
        scaler.update()
    assert not np.isfinite(debugger.logs[0].grad_norm)
    assert debugger.last_report is None
    factor = scaler.get_scale() if scales_itself else 1
    assert debugger.logs[-1].grad_norm / factor == pytest.approx(norm.item())


def test_logs_are_bounded_and_numbered():
    model, terms = with_suspect(torch.sum)
    debugger = LossDebugger(model, max_logs=3)
    for _ in range(4):
        debugger.backward(terms)
    debugger.check(terms, step=10, epoch=2)
    debugger.backward(terms)
    assert [(x.step, x.epoch) for x in debugger.logs] == [(3, None), (10, 2), (11, None)]
    assert debugger.logs[0].values == {name: term.item() for name, term in terms().items()}
    assert debugger.logs[1].grads is debugger.logs[1].outputs is None
    assert json.loads(debugger.logs[1].to_json())["report"]["ok"]
    debugger.reset()
    assert (debugger.logs, debugger.last_report) == ([], None)


def test_keep_grads_keeps_copies_up_to_a_limit(monkeypatch):
    model, x = nn.Sequential(Heads()), torch.randn(6, 4)
    _, terms = with_suspect(torch.sum, model, x)
    debugger = LossDebugger(model, keep_grads=True)
    debugger.check(terms)
    debugger.backward(terms)
    expected = {name: param.grad.clone() for name, param in model.named_parameters()}
    model.zero_grad(set_to_none=False)
    for entry in debugger.logs:
        torch.testing.assert_close(entry.grads, expected)
        assert_identical(entry.outputs, model(x))
        assert not entry.outputs[0].requires_grad
    assert_identical(debugger.logs[0].term_grads["fit"]["0.head.bias"], expected["0.head.bias"])
    assert not model._forward_hooks

    monkeypatch.setattr(log, "_MAX_KEPT_BYTES", 1000)
    debugger.backward(terms)
    assert [entry.grads is None for entry in debugger.logs] == [True, False, False]


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, torch.autograd.detect_anomaly]
)
@pytest.mark.filterwarnings("ignore:Anomaly")
def test_check_works_in_any_grad_mode(context):
    model, terms = with_suspect(rooted)
    with context():
        assert check(model, terms).faults[0].op == "sqrt"


@pytest.mark.parametrize("method", ["check", "backward"])
@pytest.mark.parametrize(
    ("terms", "error", "message"),
    [
        ({"a": torch.ones(())}, TypeError, "must be a function"),
        (lambda: [1.0], TypeError, "must return a dict"),
        (lambda: {1: None}, TypeError, "must be strings"),
        (lambda: {"a": torch.ones(3)}, ValueError, r"'a' must be one real number.*\(3,\)"),
        (lambda: {"a": "1"}, TypeError, "'a' must be a tensor"),
    ],
)
def test_bad_terms_are_refused(method, terms, error, message):
    with pytest.raises(error, match=message):
        getattr(LossDebugger(Heads()), method)(terms)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LossDebugger(lambda x: x), "must be a torch.nn.Module"),
        (lambda: LossDebugger(nn.ReLU()), "no parameters"),
        (lambda: LossDebugger(Heads(), "yes"), "keep_grads must be True or False"),
        (lambda: LossDebugger(Heads(), scaler=2.0), "GradScaler"),
        (lambda: LossDebugger(Heads(), max_logs=0), "max_logs"),
        (lambda: LossDebugger(Heads()).check(dict, epoch="1"), "epoch"),
        (lambda: LossDebugger(Heads()).backward(lambda: {"a": None}), "no term has a gradient"),
        (lambda: LossDebugger(nn.LazyLinear(1)).check(dict), "lazy"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
