"""The real DeepSpeed, over gloo: `make deepspeed`."""

import os
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist

from gradkeel import BGEAdam, GradientMonitor, GradkeelWarning, NonFiniteGradientError, RunLog
from tests.distributed import setups
from tests.helpers import assert_identical

pytestmark = pytest.mark.deepspeed

STAGES = 1, 2, 3
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def groups_of(model):
    named = list(model.named_parameters())
    return [
        {"params": [pair for pair in named if pair[1].ndim > 1]},
        {"params": [pair for pair in named if pair[1].ndim == 1], "weight_decay": 0},
    ]


def make_model():
    """The first layer is large enough for 8 bits, and spans the ranks' partitions."""
    rest = setups.make_model()
    return torch.nn.Sequential(torch.nn.Linear(7, 700), torch.nn.Linear(700, 7), rest)


def start(stage, kind=BGEAdam, zero=(), config=(), **settings):
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    import deepspeed

    model = make_model()
    optimizer = kind(groups_of(model), lr=0.01, **settings)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, "sub_group_size": 5000, **dict(zero)},
        **dict(config),
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0], optimizer


def loss_of(model, seed, rows=slice(None)):
    x = torch.randn(12, 4, 7, generator=torch.Generator().manual_seed(seed))[rows]
    x = x.to(next(model.parameters()).dtype) * (6 if seed == 12 else 1)
    return (model(x) - x.sum(-1, keepdim=True).sin()).square().mean()


def train(engine, seeds):
    for seed in seeds:
        engine.backward(loss_of(engine, seed, slice(dist.get_rank(), None, dist.get_world_size())))
        engine.step()


def train_alone(model, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        loss_of(model, seed).backward()
        optimizer.step()


def weights(engine):
    from deepspeed.utils import safe_get_full_fp32_param

    if engine.zero_round_robin_gradients():  # DeepSpeed's own getter overlooks the reordering.
        return list(engine.module.parameters())
    return [safe_get_full_fp32_param(param).clone() for param in engine.module.parameters()]


def _matches_one_process(stage, zero, settings):
    # Without whole tensors' entropies, these settings would give quite other weights.
    settings = {"entropy_scaling": 5, "beta1_adaptation": 0.5} | settings
    engine, optimizer = start(stage, zero=zero, **settings)
    train(engine, range(14))
    alone = BGEAdam(groups_of(model := make_model()), lr=0.01, **settings)
    train_alone(model, alone, range(14))
    torch.testing.assert_close(weights(engine), list(model.parameters()), rtol=0, atol=1e-4)
    assert optimizer.performance_stats().steps == 14
    assert optimizer.performance_stats().backend == "native"
    assert optimizer.grad_norm == pytest.approx(alone.grad_norm, rel=1e-3)
    assert optimizer.entropy_stats().mean == pytest.approx(alone.entropy_stats().mean, rel=1e-4)


@pytest.mark.parametrize(
    "settings", [{"single_pass": True}, {"max_grad_norm": 0.5}, {"spike_clip": 1.5}], ids=str
)
@pytest.mark.parametrize("stage", STAGES)
def test_it_matches_one_process(ranks, stage, settings):
    ranks.run(2, _matches_one_process, stage, {}, settings)


@pytest.mark.parametrize(
    ("size", "stage", "zero"),
    [
        (1, 2, {}),
        (3, 2, {"round_robin_gradients": True}),
        (3, 3, {}),
        (2, 2, OFFLOAD),
        (2, 3, OFFLOAD),
    ],
    ids=str,
)
def test_other_layouts_match_one_process(ranks, size, stage, zero):
    ranks.run(size, _matches_one_process, stage, zero, {"max_grad_norm": 0.5})


def _resumes_exactly(stage, config, bits, folder):
    settings = {"config": config, "state_bits": bits, "spike_clip": 1.5}
    first, optimizer = start(stage, **settings)
    train(first, range(11))
    first.save_checkpoint(folder)
    second, _ = start(stage, **settings)
    second.load_checkpoint(folder)
    for engine in first, second:
        train(engine, range(11, 14))
    assert_identical(weights(second), weights(first))
    usage = optimizer.memory_usage()
    assert usage.moment_bytes / usage.parameters == pytest.approx(bits / 4, abs=0.9)


BFLOAT16 = {"bf16": {"enabled": True}}


@pytest.mark.parametrize(
    ("stage", "config", "bits"),
    [
        *((stage, {}, bits) for stage in STAGES for bits in (32, 8)),
        (2, BFLOAT16, 16),
        (3, BFLOAT16, 16),
        (1, BFLOAT16 | {"data_types": {"grad_accum_dtype": "fp32"}}, 32),
    ],
    ids=str,
)
def test_it_resumes_exactly(ranks, tmp_path, stage, config, bits):
    ranks.run(2, _resumes_exactly, stage, config, bits, str(tmp_path))


def _carries_on(stage, saved_by, bits, folder):
    from deepspeed.utils import safe_get_full_optimizer_state

    plain = {"entropy_weighting": False, "adaptive_parameters": False}
    if saved_by == "AdamW":
        first, _ = start(stage, torch.optim.AdamW)
    else:
        first, _ = start(stage, state_bits=saved_by, **plain)
    train(first, range(5))
    first.save_checkpoint(folder)
    second, optimizer = start(stage, state_bits=bits, **plain)
    second.load_checkpoint(folder)
    for engine in first, second:
        train(engine, [5])
    is_narrow = 8 in (saved_by, bits)
    torch.testing.assert_close(
        weights(second), weights(first), rtol=0, atol=2e-3 if is_narrow else 1e-6
    )
    usage = optimizer.memory_usage()
    assert usage.moment_bytes / usage.parameters == pytest.approx(bits / 4, abs=0.9)
    if not is_narrow:
        moments = [
            safe_get_full_optimizer_state(x.module[0].weight, "exp_avg") for x in (first, second)
        ]
        torch.testing.assert_close(*moments)


@pytest.mark.parametrize(("saved_by", "bits"), [("AdamW", 32), (32, 8), (8, 32)])
@pytest.mark.parametrize("stage", [2, 3])
def test_it_carries_on_from_adamw_and_from_another_width(ranks, tmp_path, stage, saved_by, bits):
    ranks.run(2, _carries_on, stage, saved_by, bits, str(tmp_path))


def _skips(policy):
    # Otherwise DeepSpeed would skip the step itself.
    config = {"bf16": {"enabled": True, "check_grad_overflow": False}}
    engine, optimizer = start(2, config=config, nonfinite=policy)
    train(engine, [0])
    before = weights(engine)
    engine.module[1].bias.register_hook(lambda grad: grad * (torch.nan if dist.get_rank() else 1))
    if policy == "raise":
        expected = pytest.raises(NonFiniteGradientError, match=r"parameter '1\.bias';")
    else:
        expected = pytest.warns(GradkeelWarning, match=r"of parameter '1\.bias' and skipped")
    with expected:
        train(engine, [1])
    names = [name for name, _ in engine.module.named_parameters()]
    kept = [x for x, old, new in zip(names, before, weights(engine), strict=True) if old.equal(new)]
    assert kept == (["1.bias"] if policy == "skip_tensor" else names)
    assert optimizer.performance_stats().skips == 1


@pytest.mark.parametrize("policy", ["skip_tensor", "skip_step", "raise"])
def test_a_nan_skips_its_own_tensor_or_all_groups(ranks, policy):
    ranks.run(2, _skips, policy)


def _monitors(stage, kind, given, folder):
    from accelerate import Accelerator
    from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    Accelerator(cpu=True)  # Its wrapper needs one.
    zero = OFFLOAD if kind == "CPUAdam" else {}
    hosted = {"BGEAdam": BGEAdam, "AdamW": torch.optim.AdamW, "CPUAdam": DeepSpeedCPUAdam}[kind]
    engine, inner = start(stage, hosted, zero, {"gradient_clipping": 0.5}, weight_decay=0.01)
    optimizer = {"inner": inner, "zero": engine.optimizer}.get(given)
    optimizer = optimizer or DeepSpeedOptimizerWrapper(engine.optimizer)
    with GradientMonitor(engine, optimizer, log_dir=folder / "ours") as monitor:
        for seed in range(4):
            train(engine, [seed])
            monitor.update()
    assert (monitor.results().ok, monitor.alerts) == (True, [])
    model = make_model()
    if kind == "BGEAdam":
        alone = BGEAdam(groups_of(model), lr=0.01, max_grad_norm=0.5)
    else:
        alone = torch.optim.AdamW(groups_of(model), lr=0.01)
    with GradientMonitor(model, alone, log_dir=folder / "alone") as reference:
        for seed in range(4):
            alone.zero_grad()
            loss_of(model, seed).backward()
            if kind != "BGEAdam":
                reference.update()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            alone.step()
    if dist.get_rank() == 0:
        ours, expected = RunLog(folder / "ours"), RunLog(folder / "alone")
        assert (ours.names, ours.steps.tolist()) == (expected.names, [0, 1, 2, 3])
        for field in "norm", "std", "max", "entropy", "zero_fraction", "beta1", "clip_factor":
            np.testing.assert_allclose(ours[field], expected[field], 1e-3, 1e-6, err_msg=field)


@pytest.mark.parametrize(
    ("stage", "kind", "given"),
    [
        (1, "BGEAdam", "inner"),
        (2, "BGEAdam", "zero"),
        (3, "BGEAdam", "accelerate"),
        (2, "AdamW", "accelerate"),
        (3, "AdamW", "inner"),
        (3, "CPUAdam", "zero"),
    ],
)
def test_the_monitor_sees_whole_unclipped_layers(ranks, tmp_path, stage, kind, given):
    ranks.run(2, _monitors, stage, kind, given, tmp_path)


def _warns_once():
    engine, optimizer = start(2)
    del engine.optimizer.param_names
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(engine, range(3))
    (message,) = (str(x.message) for x in caught if x.category is GradkeelWarning)
    assert "go by each rank's partitions" in message
    assert [state["step"] for state in optimizer.state.values()] == [3, 3]


def test_an_unknown_layout_gives_one_warning_and_still_trains(ranks):
    ranks.run(2, _warns_once)


def _refuses():
    engine, optimizer = start(2)
    train(engine, [0])
    with pytest.raises(RuntimeError, match="DeepSpeed steps the optimizer itself"):
        optimizer.step_in_backward().__enter__()


def test_step_in_backward_is_refused(ranks):
    ranks.run(2, _refuses)


def _refuses_muon(stage):
    def muon(groups, **settings):
        return BGEAdam([groups[0] | {"update": "muon"}, groups[1]], **settings)

    with pytest.raises(RuntimeError, match="DeepSpeed's ZeRO flattens them"):
        train(start(stage, muon)[0], [0])


@pytest.mark.parametrize("stage", [1, 3])
def test_muon_is_refused(ranks, stage):
    ranks.run(2, _refuses_muon, stage)
