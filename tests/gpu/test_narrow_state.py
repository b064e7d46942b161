"""The single pass and narrow moments on a GPU, against the oracle and the CPU kernels."""

import copy

import pytest
import torch

from gradkeel import BGEAdam, GradientMonitor, GradkeelWarning
from tests.gpu.helpers import (
    DTYPES,
    GPU,
    SHAPES,
    Oracles,
    make_params,
    poison,
    set_grads,
    snapshot,
    train,
)
from tests.helpers import assert_identical, params_of


@pytest.mark.parametrize("kind", DTYPES, ids=str)
def test_a_single_pass_follows_the_oracle_through_jumps_and_nans(backend, kind):
    params, options = make_params(*SHAPES, dtype=kind), {"lr": 0.05, "single_pass": True}
    optimizer, oracles = BGEAdam(params, backend=backend, **options), Oracles(params, **options)
    with pytest.warns(GradkeelWarning, match="parameter 5 of"):  # noqa: PT031
        for seed, scale in enumerate([1e-3, 1, 1, 1]):
            set_grads(params, seed, scale)
            if seed == 2:
                poison(params[-1], torch.inf, at=9000)
            optimizer.step()
            oracles.step()
        assert optimizer.performance_stats().skips == 1
    oracles.check(optimizer)


@pytest.mark.parametrize("options", [{"single_pass": True}, {"max_grad_norm": 1.0}], ids=str)
@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("kind", DTYPES, ids=str)
def test_narrow_moments_round_as_on_the_cpu(backend, kind, bits, options):
    results = []
    for device, own_backend in (GPU, backend), ("cpu", "native"):
        params = make_params(0, (33, 5), 4099, 8300, dtype=kind, device=device)
        optimizer = BGEAdam(params, lr=0.01, state_bits=bits, backend=own_backend, **options)
        train(optimizer, range(3))
        results.append(snapshot(optimizer)[2:])
    for on_gpu, on_cpu in zip(*results, strict=True):
        for key in "param", "exp_avg", "exp_avg_sq":
            tolerance = 1e-5 if key == "param" else 0
            is_same = torch.isclose(on_gpu[key].double(), on_cpu[key].double(), 0, tolerance)
            assert is_same.double().mean() > 0.99


@pytest.mark.parametrize("bits", [16, 8])
def test_it_resumes_exactly_with_or_without_a_monitor(backend, bits):
    options = {"state_bits": bits, "single_pass": True, "backend": backend}
    first = BGEAdam(make_params(7, 8300, dtype=torch.bfloat16), **options)
    train(first, range(2))
    model = torch.nn.ParameterList(copy.deepcopy(params_of(first)))
    second = BGEAdam(model.parameters(), **options)
    second.load_state_dict(first.state_dict())
    with GradientMonitor(model, second) as monitor:
        for optimizer in first, second:
            train(optimizer, range(2, 4))
        layer = monitor.results().layers["1"]
    assert_identical(snapshot(second), snapshot(first))
    grad = model[1].grad.cpu().double()
    expected = grad.norm().item(), grad.std(correction=0).item(), grad.min().item()
    assert (layer.norm, layer.std, layer.min) == pytest.approx(expected, rel=1e-5)


def test_parameters_that_share_memory_take_their_single_passes_in_turn():
    results = []
    for device in GPU, "cpu":
        base = torch.ones(20_000, device=device)
        train(BGEAdam([base[:], base[5001:]], single_pass=True), range(3))
        results.append(base.cpu())
    torch.testing.assert_close(*results)
