"""spike_clip: each tensor's gradient, held to a multiple of its own running mean."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradkeel import BGEAdam, GradientMonitor, GradkeelWarning, RunLog
from tests.helpers import (
    assert_identical,
    assert_matches,
    make_params,
    params_of,
    set_grads,
    snapshot,
    train,
)
from tests.oracle import Oracle


def factors_for(norms, backend, spike_clip=2.0, **settings):
    """Return the factor that each gradient of these norms got. None stands for no gradient."""
    model = torch.nn.ParameterList(make_params(16))
    optimizer = BGEAdam(model.parameters(), spike_clip=spike_clip, backend=backend, **settings)
    factors = []
    with GradientMonitor(model, optimizer) as monitor:
        for norm in norms:
            model[0].grad = None if norm is None else torch.full((16,), norm / 4)
            optimizer.step()
            factors.append(monitor.results()["0"].clip_factor)
    return factors


@given(
    scales=st.lists(st.sampled_from([0, 0.01, 1, 1, 1.5, 30, 30, 1e4]), min_size=12, max_size=45),
    ratio=st.sampled_from([1.1, 2, 5.0]),
    options=st.sampled_from(
        [
            {},
            {"single_pass": True},
            {"maximize": True},
            {"entropy_weighting": False, "adaptive_parameters": False},
        ]
    ),
    limit=st.sampled_from([None, 100.0]),
)
def test_it_follows_the_oracle(backend, scales, ratio, options, limit):
    params = make_params(7, 7, (9, 11), dtype=torch.float64)
    options = options | {"lr": 0.01, "spike_clip": ratio}
    optimizer = BGEAdam(params, backend=backend, max_grad_norm=limit, **options)
    oracles = [Oracle(param, **options) for param in params]
    for seed, scale in enumerate(scales):
        set_grads(params, seed)
        for param in params[1:]:
            param.grad *= scale
        norm = torch.cat([param.grad.flatten() for param in params]).norm().item()
        optimizer.step()
        for param, oracle in zip(params, oracles, strict=True):
            oracle.step(param.grad, min(1, (limit or math.inf) / (norm + 1e-6)))
    for param, oracle in zip(params, oracles, strict=True):
        assert_matches(optimizer, param, oracle)


def test_a_spike_is_cut_to_the_limit_and_barely_moves_the_mean(backend):
    factors = factors_for([1] * 30 + [100, 100, 1], backend)
    assert factors == pytest.approx([1] * 30 + [2 / 100, 2 * 1.05 / 100, 1])


def test_nothing_is_cut_during_the_warm_up(backend):
    assert factors_for([1] * 9 + [11, 40], backend) == pytest.approx([1] * 10 + [4 / 40])


@pytest.mark.parametrize("idle", [0, None])
@pytest.mark.parametrize("uses_entropy", [True, False])
def test_steps_without_a_gradient_do_not_lower_the_limit(backend, idle, uses_entropy):
    """So it is for LoRA's first matrix at the start, and for an expert that gets no tokens."""
    flags = {"entropy_weighting": uses_entropy, "adaptive_parameters": uses_entropy}
    factors = factors_for(([idle] * 15 + [1]) * 12 + [50], backend, **flags)
    assert [*factors[15::16], factors[-1]] == pytest.approx([1] * 12 + [2 / 50])


@pytest.mark.parametrize("ratio", [1.1, 2.0])
@pytest.mark.parametrize("rise", [10, 1e12])
def test_a_rise_for_good_is_accepted_after_ten_steps(backend, ratio, rise):
    factors = factors_for([1e-6] * 30 + [1e-6 * rise] * 15 + [1e-4 * rise], backend, ratio)
    assert max(factors[30:40]) < 1
    assert factors[40:] == pytest.approx([1] * 5 + [ratio / 100])


def test_a_rise_is_accepted_although_some_steps_stay_low(backend):
    factors = factors_for([1] * 30 + [1e3, 1e3, 1e3, 1] * 8, backend, 1.5)
    assert factors[-8:] == [1] * 8


def test_frequent_spikes_stay_cut(backend):
    factors = factors_for([1] * 30 + [1e3, 1, 1, 1] * 50, backend)
    assert max(factors[30::4]) < 0.004


def test_a_clipped_gradient_below_eps_still_counts(backend):
    factors = factors_for([3e-9] * 10 + [1e-3] * 11, backend, 1.1, eps=1e-8)
    assert factors[-1] == 1


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("policy", ["skip_tensor", "skip_step"])
def test_a_skipped_step_leaves_the_mean_alone(backend, policy, value):
    params = make_params(5, 6)
    optimizer = BGEAdam(params, spike_clip=2, nonfinite=policy, single_pass=True, backend=backend)
    train(optimizer, range(12))
    before = [optimizer.state[param]["spike_state"].clone() for param in params]
    params[0].grad[0] = value
    with pytest.warns(GradkeelWarning, match="NaN or inf"):
        optimizer.step()
    after = [optimizer.state[param]["spike_state"] for param in params]
    assert list(map(torch.equal, before, after)) == [True, policy == "skip_step"]


def test_the_largest_gradient_is_cut_to_the_limit_too(backend):
    ours, twin = (BGEAdam(make_params(16), spike_clip=x, backend=backend) for x in (2, None))
    for value in [1.0] * 10 + [3e38]:
        params_of(ours)[0].grad = torch.full((16,), value)
        params_of(twin)[0].grad = torch.full((16,), min(value, 2.0))
        ours.step()
        twin.step()
    for key in "param", "exp_avg", "exp_avg_sq":
        torch.testing.assert_close(snapshot(ours)[0][key], snapshot(twin)[0][key])


def test_groups_may_differ_and_it_can_be_turned_on_and_off(backend):
    params = make_params(5, 5)
    groups = [{"params": params[:1], "spike_clip": 3}, {"params": params[1:]}]
    optimizer = BGEAdam(groups, backend=backend)
    for expected in [True, False], [False, True]:
        train(optimizer, range(2))
        assert ["spike_state" in optimizer.state[param] for param in params] == expected
        optimizer.param_groups[0]["spike_clip"], optimizer.param_groups[1]["spike_clip"] = None, 2


def test_without_a_spike_it_changes_no_bit_and_never_writes_the_gradient(backend):
    clipped, plain = (BGEAdam(make_params(50), spike_clip=x, backend=backend) for x in (9, None))
    for optimizer in clipped, plain:
        train(optimizer, range(15))
    (param,) = params_of(clipped)
    assert_identical(param, params_of(plain)[0])
    param.grad.fill_(1e3)
    clipped.step()
    assert (param.grad == 1e3).all()
    assert clipped.grad_norm == pytest.approx(1e3 * 50**0.5)


@pytest.mark.parametrize("bits", [32, 8])
def test_it_resumes_exactly_in_the_middle_of_a_rise(backend, bits, tmp_path):
    options = {"state_bits": bits, "backend": backend}
    first = BGEAdam(make_params(5, 4100, dtype=torch.bfloat16), spike_clip=1.5, **options)

    def run(optimizer, seeds):
        for seed in seeds:
            set_grads(params_of(optimizer), seed, 1 if seed < 12 else 100)
            optimizer.step()

    run(first, range(16))
    torch.save(first.state_dict(), tmp_path / "state.pt")
    second = BGEAdam(copy.deepcopy(params_of(first)), **options)
    second.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    for optimizer in first, second:
        run(optimizer, range(16, 26))
    assert_identical(snapshot(second), snapshot(first))


@pytest.mark.parametrize("damage", [math.nan, math.inf, -1.0])
def test_a_damaged_mean_starts_the_warm_up_again(backend, damage):
    optimizer = BGEAdam(params := make_params(5), spike_clip=2, backend=backend)
    train(optimizer, range(12))
    optimizer.state[params[0]]["spike_state"][0] = damage
    optimizer.step()
    expected = [params[0].grad.norm().item(), 1, 0, 0]
    assert optimizer.state[params[0]]["spike_state"].tolist() == pytest.approx(expected)


def test_the_log_has_the_unclipped_norm_and_both_cuts(backend, tmp_path):
    model = torch.nn.ParameterList(make_params(16))
    optimizer = BGEAdam(model.parameters(), spike_clip=2, max_grad_norm=10, backend=backend)
    with GradientMonitor(model, optimizer, log_dir=tmp_path):
        for norm in [1] * 10 + [100]:
            model[0].grad = torch.full((16,), norm / 4)
            optimizer.step()
    log = RunLog(tmp_path)
    np.testing.assert_allclose(np.c_[log["norm"], log["clip_factor"]][-2:], [[1, 1], [100, 0.02]])


@pytest.mark.parametrize("value", [1, 0.5, 0, -2, math.nan, "2", True])
def test_a_bad_value_is_refused(value):
    with pytest.raises(ValueError, match=r"spike_clip .* must be above 1"):
        BGEAdam(make_params(2), spike_clip=value)
