"""Muon's update, and all that holds for it as it does for Adam's."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from gradkeel import BGEAdam, GradientMonitor, GradkeelWarning, NonFiniteGradientError
from gradkeel._backends import exact_weights, moment_values
from gradkeel.optim._muon import newton_schulz, rounds
from tests.helpers import (
    LAYOUTS,
    Wrapper,
    assert_identical,
    make_params,
    params_of,
    set_grads,
    snapshot,
    train,
)
from tests.oracle import MuonOracle, Oracle, orthogonalized, to_numpy

# Wide, tall, square and repeated ones, a single row, two kinds of filters, and stacked experts.
SHAPES = (5, 33), (40, 9), (12, 12), (12, 12), (1, 7), (6, 4, 3), (5, 3, 2, 2), (3, 10, 17)
TOLERANCE = {torch.float32: 2e-4, torch.float64: 1e-10}


def muon(params, **settings):
    return BGEAdam(params, **{"lr": 0.05, "update": "muon"} | settings)


def oracles_for(params, **settings):
    return [MuonOracle(x, x.shape == SHAPES[-1], **{"lr": 0.05} | settings) for x in params]


def error_of_move(actual, expected, start):
    return np.linalg.norm(to_numpy(actual) - expected) / np.linalg.norm(expected - start)


def assert_follows(optimizer, oracles, scales=(1, 1, 1), tolerance=None):
    params, starts = params_of(optimizer), [oracle.p for oracle in oracles]
    for seed, scale in enumerate(scales):
        set_grads(params, seed, scale)
        norm = np.linalg.norm([np.linalg.norm(to_numpy(x.grad)) for x in params])
        optimizer.step()
        clip = min(1, (optimizer.defaults["max_grad_norm"] or np.inf) / (norm + 1e-6))
        for param, oracle in zip(params, oracles, strict=True):
            oracle.step(param.grad, clip)
    for param, oracle, start in zip(params, oracles, starts, strict=True):
        state, weights = optimizer.state[param], param.detach()
        if "residual" in state:
            weights = exact_weights(weights, state["residual"])
        bound = tolerance or TOLERANCE[weights.dtype]
        assert state["step"] == oracle.t
        assert error_of_move(weights, oracle.p, start) <= bound
        assert error_of_move(moment_values(state, "exp_avg"), oracle.m, 0) <= bound


@pytest.mark.parametrize(
    "settings",
    [{}, {"momentum": 0.5, "weight_decay": 0.3, "maximize": True}, {"max_grad_norm": 40.0}],
    ids=str,
)
def test_it_follows_the_oracle(backend, dtype, settings):
    params = make_params(*SHAPES, dtype=dtype)
    optimizer = muon(params, backend=backend, **settings)
    assert_follows(optimizer, oracles_for(params, **settings))
    assert list(optimizer.state[params[0]]) == ["step", "exp_avg", "entropy_state"]


@pytest.mark.parametrize("shape", [(24, 96), (96, 24), (400, 272)])
def test_it_is_torchs_muon_to_within_that_ones_bfloat16(shape):
    (ours,), (theirs,) = make_params(shape), make_params(shape)
    start, settings = to_numpy(ours), {"lr": 0.02, "weight_decay": 0.1}
    train(muon([ours], **settings), range(4))
    train(torch.optim.Muon([theirs], adjust_lr_fn="match_rms_adamw", **settings), range(4))
    assert error_of_move(ours, to_numpy(theirs), start) < 0.03


@pytest.mark.parametrize("has_bfloat16", [False, True])
@pytest.mark.parametrize("shape", [(400, 410), (700, 390)])
def test_large_matrices_in_either_type(monkeypatch, has_bfloat16, shape):
    monkeypatch.setattr(newton_schulz, "cpu_has_bfloat16_products", lambda: has_bfloat16)
    for backend in "native", "torch":
        params = make_params(shape)
        optimizer = muon(params, backend=backend)
        assert_follows(optimizer, oracles_for(params), [1], 0.03 if has_bfloat16 else 2e-4)


@pytest.mark.parametrize("power", [0, 1, 2, 6])
def test_a_steep_spectrum_stays_accurate_in_float32(power):
    left, right = (
        torch.linalg.qr(torch.randn(rows, 48, dtype=torch.float64)).Q for rows in (48, 400)
    )
    matrix = ((left / torch.arange(1, 49) ** power) @ right.T).float()
    expected = orthogonalized(to_numpy(matrix))
    newton_schulz.orthogonalize([matrix])
    assert error_of_move(matrix, expected, 0) < 2e-4


def test_lowered_precision_of_products_takes_single_steps():
    assert newton_schulz._runs_of_steps(torch.zeros(1, 4, 9)) == (2, 3)
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        assert newton_schulz._runs_of_steps(torch.zeros(1, 4, 9)) == (1,) * 5
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.parametrize("shape", [(6, 20), (260, 256)])
def test_zero_rank_one_tiny_and_huge_gradients_give_bounded_steps(backend, shape):
    rank_one = torch.randn(shape[0], 1) @ torch.randn(1, shape[1])
    lone = torch.zeros(shape).index_put((torch.tensor(1),) * 2, torch.tensor(1.0))
    for grad in 0 * lone, rank_one, lone, torch.ones(shape), 1e-42 * lone, 3e38 * rank_one.sign():
        param = nn.Parameter(torch.zeros(shape))
        optimizer = muon([param], lr=1.0, weight_decay=0, backend=backend)
        param.grad = grad
        optimizer.step()
        largest = torch.linalg.matrix_norm(param.detach(), 2) / (0.2 * max(shape) ** 0.5)
        assert 0.65 < largest < 1.25 if grad.max() > 1e-30 else largest == 0
        param.grad = -grad
        optimizer.step()
        assert param.isfinite().all()
        assert optimizer.state[param]["exp_avg"].isfinite().all()


def test_a_zero_gradient_coasts_on_the_momentum(backend):
    params = make_params((5, 8))
    assert_follows(muon(params, backend=backend), oracles_for(params), [0, 1, 0, 0])


def test_spikes_are_clipped(backend):
    params = make_params((5, 8), (9, 4))
    optimizer = muon(params, backend=backend, spike_clip=2.0, single_pass=True)
    assert_follows(optimizer, oracles_for(params, spike_clip=2.0), [1] * 11 + [1000, 1])


@pytest.mark.parametrize(
    ("stacked", "shape"), [(True, (9, 4, 3)), (False, (2, 4, 5)), (True, (2, 4, 3, 3))]
)
def test_a_group_can_say_whether_its_tensors_are_stacks(stacked, shape):
    params = make_params(shape)
    optimizer = muon([{"params": params, "stacked": stacked}])
    assert_follows(optimizer, [MuonOracle(params[0], stacked, lr=0.05)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_keep_their_residual(backend, dtype):
    params = make_params(*SHAPES, dtype=dtype)
    assert_follows(
        muon(params, lr=1e-3, backend=backend), oracles_for(params, lr=1e-3), tolerance=1e-3
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("bits", "tolerance"), [(16, 0.02), (8, 0.06)])
def test_narrow_momentum(backend, dtype, bits, tolerance):
    params = make_params((33, 130), (6, 7), dtype=dtype)
    optimizer = muon(params, lr=1.0, state_bits=bits, backend=backend)
    assert_follows(optimizer, oracles_for(params, lr=1.0), tolerance=tolerance)
    state = optimizer.state[params[0]]
    assert state["exp_avg"].itemsize * 8 == bits
    assert not any(key.startswith("exp_avg_sq") for key in state)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_layout_does_not_change_the_result(backend, layout):
    plain = make_params((6, 10), (5, 3, 2, 2), (2, 4, 6))
    others = [nn.Parameter(LAYOUTS[layout](param.detach())) for param in plain]
    for params in plain, others:
        train(muon(params, backend=backend), range(2))
    assert_identical(others, plain)


def test_a_wrapper_subclass_and_a_parameter_without_elements():
    (plain,), empty = make_params((4, 6)), nn.Parameter(torch.ones(0, 3))
    wrapped = Wrapper(plain.detach().clone()).requires_grad_()
    set_grads([plain, empty], 0)
    wrapped.grad = Wrapper(plain.grad)
    muon([plain, wrapped, empty]).step()
    torch.testing.assert_close(wrapped.inner, plain.detach())


def test_groups_of_both_updates_share_one_clipping_norm(backend):
    matrix, bias = make_params((6, 9), 9)
    groups = [{"params": [matrix], "update": "muon"}, {"params": [bias]}]
    optimizer = BGEAdam(groups, lr=0.05, max_grad_norm=1.0, backend=backend)
    assert_follows(optimizer, [MuonOracle(matrix, lr=0.05), Oracle(bias, lr=0.05)], [1, 0.01, 5])


@pytest.mark.parametrize("policy", ["skip_tensor", "skip_step", "raise"])
def test_the_policies_for_nan(backend, policy):
    params = make_params((4, 6), (4, 6))
    optimizer = muon(params, nonfinite=policy, backend=backend)
    train(optimizer, [0])
    twin = copy.deepcopy(optimizer)
    before = snapshot(optimizer)
    set_grads(params, 1)
    params[0].grad[1, 1] = torch.nan
    is_raised = policy == "raise"
    with pytest.raises(NonFiniteGradientError) if is_raised else pytest.warns(GradkeelWarning):
        optimizer.step()
    train(twin, [1])
    expected = snapshot(twin)[1] if policy == "skip_tensor" else before[1]
    assert_identical(snapshot(optimizer), [before[0], expected])


def make_model():
    torch.manual_seed(0)
    hidden = [nn.Linear(200, 200) for _ in range(3)]
    return nn.Sequential(nn.Linear(6, 200), *hidden, nn.Tanh(), nn.Linear(200, 2))


def loss_of(model, seed):
    inputs = torch.randn(8, 6, generator=torch.Generator().manual_seed(seed))
    return model(inputs.to(model[0].weight.dtype)).float().square().mean()


def fit(model, optimizer, seeds, scheduler=None):
    for seed in seeds:
        optimizer.zero_grad()
        loss_of(model, seed).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


@pytest.mark.parametrize("threads", [1, 2, 4])
@pytest.mark.parametrize("bits", [32, 8])
def test_a_step_in_backward_has_the_bits_of_an_ordinary_one(threads, bits):
    torch.set_num_threads(threads)
    models = make_model(), make_model()
    ordinary, early = (BGEAdam.with_muon(x, state_bits=bits, spike_clip=2.0) for x in models)
    fit(models[0], ordinary, range(2))
    for seed in range(2):
        with early.step_in_backward():
            loss_of(models[1], seed).backward()
        early.step()
    assert_identical(snapshot(early), snapshot(ordinary))


def test_the_workspace_is_bounded_and_does_not_change_the_result(monkeypatch):
    sizes, orthogonalize = [], rounds.orthogonalize

    def counted(matrices):
        sizes.append(sum(matrix.numel() for matrix in matrices))
        orthogonalize(matrices)

    optimizers = [muon(make_params(*[(8, 8)] * 9, (30, 10))) for _ in range(2)]
    train(optimizers[0], [0])
    monkeypatch.setattr(rounds, "_CPU_ROUND", 256)
    monkeypatch.setattr(rounds, "orthogonalize", counted)
    train(optimizers[1], [0])
    assert sizes == [256, 256, 64, 300]
    assert_identical(*map(snapshot, optimizers))


def test_autocast_and_inference_mode_change_nothing():
    results = []
    for context in torch.enable_grad(), torch.autocast("cpu"), torch.inference_mode():
        optimizer = muon(params := make_params((8, 20)))
        set_grads(params, 0)
        with context:
            optimizer.step()
        train(optimizer, [1])
        results.append(snapshot(optimizer))
    assert_identical(results[1:], results[:1] * 2)


def test_autograd_notices_the_step(backend):
    optimizer = muon(params := make_params((3, 4)), backend=backend)
    loss = params[0].square().sum()
    train(optimizer, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_the_monitor_sees_the_real_update(backend):
    model = make_model()
    optimizer = BGEAdam.with_muon(model, lr=0.01, max_grad_norm=0.01, backend=backend)
    before = model[1].weight.detach().clone()
    with GradientMonitor(model, optimizer) as monitor:
        fit(model, optimizer, [0])
    layer, after = monitor.results()["1.weight"], model[1].weight.detach()
    assert layer.weight_norm == pytest.approx(after.norm().item(), rel=1e-5)
    assert layer.update_ratio == pytest.approx(
        ((after - before).norm() / after.norm()).item(), rel=1e-3
    )
    assert layer.clip_factor == pytest.approx(0.01 / optimizer.grad_norm, rel=1e-4)


@pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.float32, 32), (torch.bfloat16, 32), (torch.bfloat16, 8)]
)
def test_a_scheduled_run_resumes_exactly(dtype, bits):
    def start():
        model = make_model().to(dtype)
        optimizer = BGEAdam.with_muon(model, state_bits=bits, spike_clip=2.0)
        return model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 6)

    run, resumed, file = start(), start(), io.BytesIO()
    fit(*run[:2], range(2), run[2])
    torch.save([part.state_dict() for part in run], file)
    pickled = pickle.loads(pickle.dumps(run))
    for part, saved in zip(resumed, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(saved)
    for model, optimizer, scheduler in run, resumed, pickled:
        fit(model, optimizer, range(2, 4), scheduler)
    assert_identical([snapshot(resumed[1]), snapshot(pickled[1])], [snapshot(run[1])] * 2)


def test_it_carries_on_from_adamws_first_moment():
    model = make_model()
    adamw = torch.optim.AdamW(model.named_parameters())
    fit(model, adamw, [0])
    optimizer = BGEAdam.with_muon(model)
    optimizer.load_state_dict(adamw.state_dict())
    state = optimizer.state[model[1].weight]
    assert [group["update"] for group in optimizer.param_groups] == ["muon", "adam"]
    assert_identical(state["exp_avg"], adamw.state[model[1].weight]["exp_avg"])
    assert "exp_avg_sq" not in state


def test_a_checkpoint_brings_its_updates_and_is_refused_where_they_would_mix():
    model = make_model()
    fit(model, saved := BGEAdam.with_muon(model), [0])
    by_hand = BGEAdam([{"params": group["params"]} for group in saved.param_groups])
    by_hand.load_state_dict(saved.state_dict())
    assert [group["update"] for group in by_hand.param_groups] == ["muon", "adam"]
    for other in (
        BGEAdam(model.named_parameters()),
        BGEAdam.with_muon(model, override={"1": "adam"}),
    ):
        with pytest.raises(ValueError, match=r"Muon updated some parameters of group \d and Adam"):
            other.load_state_dict(saved.state_dict())
        assert not other.state


def test_a_group_keeps_the_update_that_it_was_given():
    adam, other = (muon(make_params((4, 5)), update=update) for update in ("adam", "muon"))
    adam.param_groups[0]["update"] = "adam"
    train(adam, [0])
    other.load_state_dict(adam.state_dict())
    saved = other.state_dict()
    assert (saved["param_groups"][0]["update"], saved["param_groups"][0]["momentum"]) == (
        "muon",
        0.95,
    )
    with pytest.raises(ValueError, match="Muon updated parameters that Adam updates here"):
        adam.load_state_dict(saved)


def test_a_scheduler_for_other_groups_is_warned_of():
    adamw = torch.optim.AdamW((model := make_model()).named_parameters())
    torch.optim.lr_scheduler.StepLR(adamw, 1)
    with pytest.warns(GradkeelWarning, match="make a new scheduler"):
        BGEAdam.with_muon(model).load_state_dict(adamw.state_dict())


def test_a_running_group_can_turn_to_muon_but_not_back():
    optimizer = BGEAdam(params := make_params((4, 5)))
    train(optimizer, [0])
    optimizer.param_groups[0]["update"] = "muon"
    train(optimizer, [1])
    assert optimizer.memory_usage().moment_bytes == params[0].nbytes
    optimizer.param_groups[0]["update"] = "adam"
    with pytest.raises(RuntimeError, match=r"no 'exp_avg_sq' \(Muon does not keep one\)"):
        train(optimizer, [2])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"update": "lion"}, "update must be"),
        ({"momentum": 1.0}, "momentum must be at least 0 and below 1"),
        ({"momentum": None}, "momentum must be"),
        ({"stacked": "yes"}, "stacked must be"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        muon([{"params": make_params((2, 2)), **settings}])


def test_a_group_for_adam_may_keep_a_momentum_key_of_its_own():
    optimizers = [BGEAdam([{"params": make_params(3), **x}]) for x in ({}, {"momentum": (1, 2)})]
    for optimizer in optimizers:
        train(optimizer, [0])
    assert_identical(*map(snapshot, optimizers))


def test_a_vector_is_refused_by_name():
    layer = nn.Linear(2, 3)
    with pytest.raises(ValueError, match=r"'bias': Muon needs two or more .* shape \(3,\)"):
        muon(layer.named_parameters())
    optimizer = BGEAdam([layer.weight])
    with pytest.raises(ValueError, match="Muon needs two or more dimensions"):
        optimizer.add_param_group({"params": [layer.bias], "update": "muon"})
    assert len(optimizer.param_groups) == 1
    optimizer = BGEAdam(layer.parameters())
    train(optimizer, [0])
    before, optimizer.param_groups[0]["update"] = layer.weight.clone(), "muon"
    with pytest.raises(RuntimeError, match="Muon needs two or more dimensions"):
        train(optimizer, [1])
    assert_identical(layer.weight, before)
