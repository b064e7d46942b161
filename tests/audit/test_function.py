import json
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gradkeel import assert_gradients, audit_function
from gradkeel.audit import AuditConfig
from tests.audit.backwards import RIGHT, WRONG, SavesItsSlope, function, only_in, unimplemented
from tests.helpers import assert_identical, run

ALL = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def audits(fn, count):
    for seed in range(2):
        torch.manual_seed(seed)
        yield audit_function(fn, *(torch.randn(4, 5) for _ in range(count)), config={"seed": seed})


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_backward_is_caught_and_reproduced(name):
    fn, count, check = WRONG[name]
    for audit in audits(fn, count):
        assert audit.status == "wrong"
        assert check in [failure.check for failure in audit.failures]
        for failure in audit.failures:
            with pytest.raises((AssertionError, RuntimeError)):
                failure.reproduce()


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_backward_passes(name):
    for audit in audits(*RIGHT[name]):
        assert (audit.status, audit.failures, audit.supported_dtypes) == ("implemented", (), ALL)


def test_a_reproducer_passes_once_the_fault_is_mended():
    factor = [1.1]
    fn = function(torch.sin, lambda grad, x: factor[0] * grad * x.cos())
    (failure,) = audit_function(fn, torch.randn(4, 5)).failures
    with pytest.raises(AssertionError, match="differences"):
        failure.reproduce()
    factor[0] = 1
    failure.reproduce()


def test_a_reproducer_needs_no_gradkeel():
    script = audit_function(SavesItsSlope, torch.randn(4, 5)).failures[0].reproducer
    assert "gradkeel" not in script.replace(sys.path[0], "")
    catching = f"try: exec({script!r})\nexcept AssertionError as error: print(error)"
    assert "differences" in run(sys.executable, "-c", catching)


@pytest.mark.parametrize(
    ("fn", "check"),
    [
        (function(torch.sin, unimplemented), "raises"),
        (lambda x: torch.from_numpy(x.double().numpy() * 2), "raises"),
        (function(torch.sin, lambda grad, x: None), "dropped"),
        (lambda x: x.detach().exp(), "dropped"),
    ],
)
def test_a_missing_gradient(fn, check):
    audit = audit_function(fn, torch.randn(4, 5))
    assert (audit.status, audit.missing_dtypes, audit.coverage) == ("missing", ALL, 0)
    assert audit.failures[0].check == check
    with pytest.raises((AssertionError, RuntimeError)):
        audit.failures[0].reproduce()


def test_one_of_two_gradients_is_missing():
    audit = audit_function(lambda a, b: a * b.detach(), torch.randn(3), torch.randn(3))
    assert audit.status == "missing"
    assert "input 1" in audit.failures[0].message
    marked = torch.randn(3, requires_grad=True)
    assert_gradients(lambda a, b: a * b.detach(), marked, torch.randn(3))


def test_one_of_two_outputs_is_silently_dropped():
    audit = audit_function(lambda x: (x.sin(), 2 * torch.special.airy_ai(x)), torch.randn(3))
    assert audit.status == "missing"
    assert "output 1" in audit.failures[0].case


def test_partial_by_dtype_and_by_shape():
    x = torch.randn(4, 5)
    audit = audit_function(function(torch.sin, only_in(torch.float16, unimplemented, torch.cos)), x)
    assert (audit.status, audit.supported_dtypes) == ("partial", ALL[:3])
    assert audit.missing_dtypes == (torch.float16,)

    flat = function(torch.neg, lambda grad, x: unimplemented() if x.dim() == 3 else -grad)
    audit = audit_function(flat, x)
    assert (audit.status, audit.failing_shapes) == ("partial", ((4, 5, 6),))
    assert audit.passing_shapes == ((4, 5), (2, 3), (1, 10), ())
    assert 0.5 < audit.coverage < 1


@pytest.mark.parametrize("fn", [torch.argmax, torch.zeros_like, lambda x: (x > 0).float(), len])
def test_nothing_to_differentiate(fn):
    audit = audit_function(fn, torch.randn(4, 5))
    assert (audit.status, audit.coverage) == ("not_applicable", None)


def test_noise_and_kinks_are_never_wrong():
    generator = torch.Generator()

    def noisy(x):
        return x * torch.rand(x.shape, generator=generator).to(x.dtype)

    assert audit_function(noisy, torch.randn(4, 5)).status == "inconclusive"
    for fn in (torch.relu, torch.abs, torch.sqrt, torch.norm, torch.max, torch.sign):
        assert audit_function(fn, torch.zeros(4, 5)).status in ("inconclusive", "implemented")


def test_other_arguments_outputs_and_modules():
    x, labels = torch.randn(4, 5), torch.tensor([0, 4, 2, 1])
    assert_gradients(F.cross_entropy, x, labels)
    assert_gradients(lambda x, dim, how: {how: x.max(dim), "both": [x, None]}, x, -1, "max")
    assert_gradients(torch.cat, [x, x + 1], 0)
    assert_gradients(torch.fft.fft, torch.randn(4, dtype=torch.complex64))
    assert_gradients(nn.Embedding(5, 3, sparse=True), labels)
    assert (1, 10) not in assert_gradients(torch.mm, x, torch.randn(5, 2)).passing_shapes


def test_the_examples_the_module_and_the_random_state_are_left_alone():
    norm, x = nn.BatchNorm1d(5), torch.randn(4, 5)
    before = [x.clone(), norm.running_mean.clone(), torch.get_rng_state()]
    assert_gradients(norm, x)
    audit_function(WRONG["overwrites the input"][0], x)
    assert_identical([x, norm.running_mean, torch.get_rng_state()], before)
    assert norm.weight.grad is None


def test_the_config_is_followed():
    x, off = torch.randn(4, 5), WRONG["slightly off"][0]
    assert_gradients(off, x, config={"tolerance": 0.01})
    assert_gradients(off, x, config={"check_numerical": False})
    assert_gradients(SavesItsSlope, x, config=AuditConfig(second_order=False))
    narrow = {"dtypes": ["float32"], "shapes": [(7,)]}
    audit = assert_gradients(WRONG["bfloat16"][0], x, config=narrow)
    assert (audit.supported_dtypes, audit.passing_shapes) == ((torch.float32,), ((4, 5), (7,)))


def test_the_pytest_form_gives_the_evidence():
    with pytest.raises(AssertionError, match=r"(?s)SavesItsSlope: wrong.*To reproduce"):
        assert_gradients(SavesItsSlope.apply, torch.randn(3))
    data = json.loads(audit_function(torch.sin, torch.randn(3)).to_json())
    assert (data["name"], data["supported_dtypes"][0]) == ("sin", "float64")


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        ((3, torch.ones(2)), None, "fn must be a function"),
        ((torch.sin,), None, "needs example inputs"),
        ((torch.mm, torch.ones(2, 3), torch.ones(2, 3)), None, "fails on its example inputs"),
        ((torch.sin, torch.ones(2, device="meta")), None, "must have values"),
        ((torch.sin, torch.ones(2)), {"dtypes": [torch.int32]}, "dtypes must be"),
        ((torch.sin, torch.ones(2)), {"shapes": (2, 3)}, "shapes must be"),
        ((torch.sin, torch.ones(2)), {"tolerance": 0}, "tolerance must be"),
        ((torch.sin, torch.ones(2)), "strict", "config must be"),
    ],
)
def test_bad_arguments(arguments, config, message):
    with pytest.raises((TypeError, ValueError), match=message):
        audit_function(*arguments, config=config)
