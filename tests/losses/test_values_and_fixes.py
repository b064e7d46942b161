"""A term that is NaN or inf is traced even if its gradient is finite, and each fault has a fix."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gradkeel import LossDebugger, NonFiniteGradientError
from gradkeel.integrations._probe import ProbeCallback
from tests.helpers import assert_identical
from tests.losses.helpers import (
    INF,
    NAN,
    check,
    only_fault,
    positive,
    rooted,
    with_suspect,
    zero_in_row_2,
)

IGNORED, FIRST_CLASS = torch.full((6,), -100), torch.zeros(6, dtype=torch.int64)
NO_BOXES = torch.zeros(0, 3)
MASK = torch.tensor([True, False, False])
ADDITIVE_MASK = torch.zeros(3).masked_fill(MASK, -INF)


def all_ignored(z):
    return F.cross_entropy(z, IGNORED)


# The term, then the fault's kind, its operation, and words from its fix.
BAD_VALUES = {
    "all labels ignored": (all_ignored, "nan_value", "nll_loss", "ignore_index"),
    "all pixels ignored": (
        lambda z: F.cross_entropy(z.view(6, 3, 1, 1), IGNORED.view(6, 1, 1)),
        *("nan_value", "nll_loss2d", "ignore_index"),
    ),
    "mean of no boxes": (lambda z: z[:0].mean(), "nan_value", "mean", "empty"),
    "squared error": (lambda z: F.mse_loss(z[:0], NO_BOXES), "nan_value", "mse_loss", "empty"),
    "Huber": (lambda z: F.huber_loss(z[:0], NO_BOXES), "nan_value", "huber_loss", "empty"),
    "no rows": (lambda z: F.cross_entropy(z[:0], IGNORED[:0]), "nan_value", "nll_loss", "empty"),
    "sum over a count": (lambda z: z[:0].sum() / 0, "nan_value", "div", "count"),
    "constant": (lambda z: z.sum() + torch.zeros(()).log(), "inf_value", "log", "logarithm"),
    "detached": (lambda z: z.detach()[:0].mean(), "nan_value", "mean", "empty"),
    "written NaN": (lambda z: z.sum() + NAN, "nan_value", "add", "writes the NaN"),
    "made from a number": (lambda z: torch.tensor(NAN), "nan_value", None, "Drop or fill"),
    "written infinity": (lambda z: z.sum() + INF, "inf_value", "add", "remove it"),
    "masked label": (
        lambda z: F.cross_entropy(z.masked_fill(MASK, -INF), FIRST_CLASS),
        *("inf_value", "masked_fill", "no label may point"),
    ),
    "smoothing over a mask": (
        lambda z: F.cross_entropy(z + ADDITIVE_MASK, FIRST_CLASS + 1, label_smoothing=0.1),
        *("inf_value", None, "label smoothing"),
    ),
    "infinite target": (
        lambda z: F.l1_loss(z[0], ADDITIVE_MASK),
        "inf_value",
        None,
        "Drop or fill",
    ),
    "float16 sum": (lambda z: (z + 9000).half().sum(), "inf_value", "sum", "float16"),
}


@pytest.mark.parametrize("method", ["check", "backward"])
@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_is_traced_and_stops_nothing(name, method):
    suspect, kind, op, advice = BAD_VALUES[name]
    model, terms = with_suspect(suspect)
    debugger = LossDebugger(model, verbose=False)
    getattr(debugger, method)(terms)
    (fault,) = debugger.logs[-1].report.faults
    assert (fault.term, fault.kind, fault.op, fault.params) == ("suspect", kind, op, ())
    assert fault.file == __file__
    assert fault.line in [line for _, _, line in suspect.__code__.co_lines()]
    assert advice in fault.fix


def test_the_replay_of_a_bad_value_leaves_the_real_gradient(capsys):
    model, terms = with_suspect(all_ignored)
    expected = torch.autograd.grad(sum(terms().values()), list(model.parameters()))
    assert LossDebugger(model).backward(terms).isnan()
    for param, grad in zip(model.parameters(), expected, strict=True):
        assert_identical(param.grad, grad)
    assert "'suspect' has a NaN value but a finite gradient" in capsys.readouterr().out


@pytest.mark.parametrize("in_replay", [torch.sum, rooted])
def test_a_replay_that_differs_neither_hides_a_bad_value_nor_raises(in_replay):
    suspects = iter([all_ignored, in_replay])
    model, terms = with_suspect(lambda z: next(suspects)(z))
    debugger = LossDebugger(model, verbose=False)
    debugger.backward(terms)
    (fault,) = debugger.last_report.faults
    assert (fault.kind, "does not repeat" in fault.message) == ("nan_value", True)


def test_a_bad_value_is_reported_beside_a_scalers_ordinary_overflow():
    model, terms = with_suspect(lambda z: z.half().float().sum() + all_ignored(z))
    debugger = LossDebugger(model, verbose=False, scaler=torch.amp.GradScaler("cpu", 2.0**20))
    debugger.backward(terms)
    assert not model.side.bias.grad.isfinite().any()
    assert [fault.op for fault in debugger.last_report.faults] == ["nll_loss"]


def test_a_bad_gradient_comes_before_a_bad_value():
    model, x = nn.Linear(4, 3), torch.randn(6, 4)
    with pytest.raises(NonFiniteGradientError) as raised:
        LossDebugger(model).backward(lambda: {"a": all_ignored(model(x)), "b": rooted(model(x))})
    assert [fault.kind for fault in raised.value.report.faults] == ["nan", "nan_value"]


def test_a_trainers_probe_goes_on_after_a_bad_value():
    model, terms = with_suspect(all_ignored)
    probe = ProbeCallback(terms, None)
    probe._begin(model, 0)
    probe._check(terms, 0, 0)
    assert probe.debugger.last_report.faults[0].op == "nll_loss"


def test_a_python_number_cannot_be_traced_and_the_report_says_so():
    report = check(*with_suspect(lambda z: all_ignored(z).item()))
    assert report.faults[0].kind == "no_grad"
    assert "is the Python number nan" in report.notes[0]


def overflow_under_autocast(z):
    with torch.autocast("cpu", torch.float16):
        return F.linear(positive(z) * 300, torch.full((2, 3), 300.0)).float().square()


def impossible_alignment(z):
    return F.ctc_loss(z.log_softmax(1)[:, None], torch.ones(1, 5, dtype=torch.int64), [6], [5])


# The term's values before their mean, then the operation and words from its fix.
BAD_GRADIENTS = [
    (overflow_under_autocast, "mm", "bfloat16"),
    (lambda z: (z.half() * 300).float() * 30000, "mul", "bfloat16"),
    (lambda z: z.half() / (zero_in_row_2(z).half() + 1e-12), "div", "rounds values below"),
    (impossible_alignment, "ctc_loss", "zero_infinity=True"),
    (lambda z: (positive(z) * 1e30 * 1e30).sin(), "mul", "too large"),
    (lambda z: (positive(z) * 1e9).prod(), "prod", "logarithms"),
    (lambda z: F.layer_norm(zero_in_row_2(z), (3,), eps=0), "native_layer_norm", "eps"),
    (lambda z: zero_in_row_2(z).digamma(), "digamma", "poles"),
    (lambda z: torch.hypot(zero_in_row_2(z), zero_in_row_2(z)), "hypot", "(0, 0)"),
    (lambda z: torch.linalg.solve_ex(zero_in_row_2(z)[:3], z[0])[0], "linalg_solve_ex", "singular"),
    (lambda z: torch.special.entr(zero_in_row_2(z)), "special_entr", "derivative"),
    (lambda z: torch.special.i0(positive(z) * 200), "i0", "no finite result"),
]


@pytest.mark.parametrize(("suspect", "op", "advice"), BAD_GRADIENTS)
def test_the_fix_fits_the_fault(suspect, op, advice):
    fault = only_fault(lambda z: suspect(z).mean())
    assert (fault.kind in ("nan", "inf"), fault.op) == (True, op)
    assert advice in fault.fix
