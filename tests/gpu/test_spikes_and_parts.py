"""spike_clip, and steps that are taken a parameter at a time, on a GPU."""

import contextlib

import pytest
import torch

from gradkeel import BGEAdam, GradientMonitor, GradkeelWarning
from tests.gpu.helpers import Oracles, make_params, no_waiting, poison, set_grads, snapshot
from tests.helpers import assert_identical


@pytest.mark.parametrize("options", [{"single_pass": True}, {"max_grad_norm": 500.0}], ids=str)
def test_spikes_and_a_lasting_rise_follow_the_oracle(backend, options):
    model = torch.nn.ParameterList(params := make_params(0, 3, 3, 8300))
    options = options | {"lr": 0.05, "spike_clip": 1.5}
    optimizer, oracles = BGEAdam(params, backend=backend, **options), Oracles(params, **options)
    for seed, scale in enumerate([0] + [1] * 10 + [30] * 11):
        set_grads(params, 3 * seed, scale)
        with no_waiting() if seed else contextlib.nullcontext():
            optimizer.step()
        oracles.step()
    set_grads(params, 0, 1e4)
    with GradientMonitor(model, optimizer) as monitor:
        optimizer.step()
    oracles.step()
    oracles.check(optimizer)
    clip = min(1, oracles.max_grad_norm / oracles.norm)
    expected = clip * oracles.each[3].spikes.factors[-1]
    assert monitor.results()["3"].clip_factor == pytest.approx(expected, rel=1e-5)


def test_a_step_in_backward_does_not_wait_and_is_the_ordinary_one(backend):
    results = []
    for in_backward in True, False:
        model = torch.nn.ParameterList([*make_params(5, 8300), *make_params(7, device="cpu")])
        params = list(model)
        optimizer = BGEAdam(model.named_parameters(), backend=backend)
        warns = pytest.warns(GradkeelWarning, match="gradient of parameter '0' and")
        with GradientMonitor(model, optimizer) as monitor, warns:
            for seed in range(3):
                set_grads(params, seed)
                if seed == 1:
                    poison(params[0])
                with no_waiting() if seed else contextlib.nullcontext():
                    if in_backward:
                        run_hooks(optimizer, params)
                    optimizer.step()
            stats = optimizer.performance_stats()
        norms = [layer.norm for layer in monitor.results().layers.values()]
        results.append((snapshot(optimizer), stats, optimizer.grad_norm, norms))
    (state, stats, norm, norms), ordinary = results
    assert_identical(state, ordinary[0])
    assert (stats, pytest.approx(norm, rel=1e-14), norms) == ordinary[1:]


def run_hooks(optimizer, params):
    """Do what autograd does when a gradient is ready. The emulator has no backward()."""
    with optimizer.step_in_backward():
        for param in reversed(params):
            for hook in param._post_accumulate_grad_hooks.values():
                hook(param)
            assert param.grad is None
