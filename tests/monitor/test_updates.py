"""What each step does to the weights, and the alerts about too little or too much of it."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import LambdaLR

from gradkeel import BGEAdam, GradientMonitor, RunLog
from gradkeel._backends.torch_ops.residuals import exact_weights
from tests.helpers import assert_identical, make_params, set_grads, snapshot
from tests.monitor.helpers import assert_update, loss_of, make_model, of_kind, told, train

optimizers = pytest.mark.parametrize("make", [BGEAdam, AdamW, SGD])


def copies(params):
    return [param.detach().clone() for param in params]


@pytest.mark.parametrize(
    "settings",
    [{}, {"single_pass": True}, {"state_bits": 16}, {"state_bits": 8, "max_grad_norm": 1.0}],
    ids=str,
)
def test_bge_adam_tells_of_every_element_and_keeps_its_bits(backend, dtype, settings):
    params, twins = (make_params((), 7, (33, 5), (300, 131), dtype=dtype) for _ in range(2))
    optimizer, unwatched = (
        BGEAdam(x, lr=0.05, weight_decay=0, backend=backend, **settings) for x in (params, twins)
    )
    monitor = GradientMonitor(nn.ParameterList(params), optimizer)
    for seed in range(3):
        before = copies(params)
        for own, each in ((params, optimizer), (twins, unwatched)):
            set_grads(own, seed)
            own[3].grad[:100] = 0
            each.step()
        for layer, *pair in zip(monitor.results().layers.values(), before, params, strict=True):
            assert_update(layer, *pair, rel=1e-4)
            assert layer.lr == 0.05
    assert monitor.results()["3"].unchanged_fraction == pytest.approx(1 / 3, abs=1e-3)
    assert_identical(snapshot(optimizer), snapshot(unwatched))


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16], ids=str)
def test_what_bge_adam_keeps_of_a_16_bit_update_counts(backend, kind):
    (param,) = make_params(5000, dtype=kind)
    optimizer = BGEAdam([param], lr=1e-4, backend=backend)
    monitor, before = GradientMonitor(nn.ParameterList([param]), optimizer), param.detach().float()
    set_grads([param], 0)
    optimizer.step()
    after = exact_weights(param.detach(), optimizer.state[param]["residual"])
    assert_update(monitor.results()["0"], before, after, rel=0.02)
    assert (param == before).float().mean() > 0.5


@pytest.mark.parametrize("make", [AdamW, SGD])
def test_other_optimizers_are_sampled_across_rows_and_columns(make):
    params = make_params(7, (1024, 256), (256, 1024))
    optimizer = make([{"params": params[:1]}, {"params": params[1:], "lr": 0.5}], 0.1)
    optimizer.param_groups[1]["weight_decay"] = 0
    monitor, before = GradientMonitor(nn.ParameterList(params), optimizer), copies(params)
    set_grads(params, 0)
    for param in params:
        param.grad.normal_()
    params[1].grad[:, ::2] = params[2].grad[:128] = 0
    optimizer.step()
    layers = monitor.results().layers.values()
    for layer, *pair, rel in zip(layers, before, params, (1e-5, 0.08, 0.08), strict=True):
        assert_update(layer, *pair, rel=rel)
    assert [layer.lr for layer in layers] == [0.1, 0.5, 0.5]


@pytest.mark.filterwarnings("ignore::gradkeel.GradkeelWarning")
def test_the_log_has_the_global_norm_the_clip_factor_and_the_skips(tmp_path):
    model, norms = make_model(), []
    optimizer = BGEAdam(model.parameters(), max_grad_norm=0.1)
    with GradientMonitor(model, optimizer, log_dir=tmp_path):
        for factor in 1, 1e-3, math.nan, 1:
            optimizer.zero_grad()
            (factor * loss_of(model)).backward()
            norms.append(torch.cat([x.grad.flatten() for x in model.parameters()]).norm().item())
            optimizer.step()
    log = RunLog(tmp_path)
    np.testing.assert_allclose(log["global_norm"], norms, rtol=1e-5)
    factors = np.minimum(0.1 / np.array(norms), 1)
    np.testing.assert_allclose(log["global_clip_factor"], factors, rtol=1e-4)
    assert log["skipped"].tolist() == [0, 0, 1, 0]
    assert (log["unchanged_fraction"][2] == 1).all()
    assert (log["update_norm"][[0, 1, 3]] > 0).all()


def scheduled(make, schedule, steps, every=1, lr=0.01):
    model = make_model()
    optimizer = make(model.parameters(), lr=lr)
    scheduler, monitor = LambdaLR(optimizer, schedule), GradientMonitor(model, optimizer)
    for step in range(1, steps + 1):
        train(model, optimizer, 1)
        if step % every == 0:
            scheduler.step()
    return monitor


@optimizers
@pytest.mark.parametrize(
    ("schedule", "every", "words"),
    [
        (
            lambda step: min(step / 500, 1),
            1000,
            "is 0 of a planned 0.01, and the scheduler has never",
        ),
        (lambda step: min((step + 1) / 500, 1), 20, "raises it only now and then"),
        (lambda step: max(1 - step / 30, 0), 1, "the learning rate is 0, down from 0.01"),
    ],
    ids=["never stepped", "by the epoch", "too short"],
)
def test_a_rate_near_zero_stalls_and_the_alert_says_why(make, schedule, every, words):
    (alert,) = (monitor := scheduled(make, schedule, 90, every)).alerts
    assert (alert.kind, alert.layers) == ("stalled", monitor.names)
    assert words in alert.message
    assert monitor.results().health == "critical"


@optimizers
def test_the_ends_of_a_warm_up_and_a_decay_are_healthy(make):
    def schedule(step):
        return min((step / 150) ** 2, (1 + math.cos(math.pi * step / 299)) / 2)

    assert scheduled(make, schedule, 300).alerts == []


def test_the_first_epoch_of_a_short_warm_up_is_only_a_warning():
    (alert,) = (monitor := scheduled(AdamW, lambda x: 0.01 + x / 5, 50, every=40)).alerts
    assert (alert.kind, alert.severity, monitor.results().ok) == ("stalled", "warning", True)
    assert "If it is measured in epochs, nothing is wrong" in alert.advice


@pytest.mark.parametrize(("make", "kinds"), [(AdamW, ["stalled"]), (BGEAdam, [])])
def test_updates_that_round_away(make, kinds):
    model = make_model().bfloat16()
    optimizer = make(model.parameters(), lr=1e-5)
    monitor, before = GradientMonitor(model, optimizer), copies(model.parameters())
    scheduler = LambdaLR(optimizer, lambda step: min(step / 15, (120 - step) / 105))
    for x in torch.randn(120, 32, 6, dtype=torch.bfloat16):
        optimizer.zero_grad()
        (model(x) - x[:, :3]).square().mean().backward()
        optimizer.step()
        scheduler.step()
    assert [alert.kind for alert in monitor.alerts] == kinds
    assert monitor.results().ok == (not kinds)
    for alert in monitor.alerts:
        assert "(bfloat16), and round away" in alert.message
        stuck = (model[2].weight == before[2]).float().mean().item()
        assert (alert.layer, alert.value) == ("2.weight", pytest.approx(stuck, abs=0.05))


@pytest.mark.parametrize(("steps", "passes"), [(0, 120), (1, 600)])
def test_an_optimizer_that_never_steps_or_stops(steps, passes):
    model = make_model()
    monitor = GradientMonitor(model, optimizer := AdamW(model.parameters()))
    train(model, optimizer, steps)
    for _ in range(passes):
        if not steps:
            optimizer.zero_grad()
        loss_of(model).backward()
    (alert,) = monitor.alerts
    assert alert.kind == "stalled"
    assert "optimizer.step() was never called" in alert.message


def with_rates(make, rates, model=None):
    model = model or make_model()
    groups = [{"params": model[2 * i].parameters(), "lr": x} for i, x in enumerate(rates)]
    monitor = GradientMonitor(model, optimizer := make(groups))
    train(model, optimizer, 40)
    return monitor


@pytest.mark.parametrize("make", [BGEAdam, AdamW])
def test_a_rate_that_is_too_high_is_named_with_its_group(make):
    (alert,) = of_kind(with_rates(make, (1e-3, 0.3, 1e-3)), "large_update")
    assert (alert.layer, alert.layers) == ("2.weight", ("2.weight", "2.bias"))
    assert "at a learning rate of 0.3 in parameter group 1" in alert.message


@pytest.mark.parametrize("make", [BGEAdam, AdamW])
@pytest.mark.parametrize(
    ("rates", "steps"),
    [
        ([2e-5] * 20 + [2e-2] + [2e-5] * 5, [20]),
        ([2e-5] * 20 + [2e-4] * 5, []),
        ([1e-2] * 5 + [1e-5] * 20 + [1e-2] * 5, []),
        ([1e-8] * 15 + [1e-2] * 5, []),
    ],
    ids=["one huge step", "tenfold", "a warm restart", "a warm-up by epoch"],
)
def test_a_sudden_update_is_named_at_its_step(make, rates, steps):
    monitor = GradientMonitor(model := make_model(), optimizer := make(model.parameters()))
    for rate in rates:
        optimizer.param_groups[0]["lr"] = rate
        train(model, optimizer, 1)
    alerts = of_kind(monitor, "large_update")
    assert [alert.step for alert in alerts] == steps
    for alert in alerts:
        assert "as far as any earlier step, at a learning rate of 0.02" in alert.message
        assert 100 < alert.size < 1100


@pytest.mark.parametrize("make", [BGEAdam, AdamW])
def test_the_first_gradient_after_weight_decay_alone_is_not_a_sudden_update(make):
    nn.init.zeros_((model := make_model())[4].weight)
    optimizer = make(model.parameters(), lr=1e-2, weight_decay=0.01)
    monitor = GradientMonitor(model, optimizer)
    train(model, optimizer, 20)
    assert of_kind(monitor, "large_update") == []


@pytest.mark.parametrize("make", [BGEAdam, AdamW])
def test_a_fast_head_and_a_layer_that_starts_at_zero_are_healthy(make):
    assert with_rates(make, (1e-4, 1e-4, 2e-2)).alerts == []
    nn.init.zeros_((model := make_model())[2].weight)
    assert of_kind(with_rates(make, (1e-2,) * 3, model), "large_update") == []


@optimizers
@pytest.mark.filterwarnings("ignore::gradkeel.GradkeelWarning")
def test_one_nan_among_many_weights_is_found_in_its_layer(make, tmp_path):
    model = nn.Sequential(nn.Linear(6, 200), nn.Linear(200, 200), nn.Linear(200, 3))
    monitor = GradientMonitor(model, optimizer := make(model.parameters()))
    train(model, optimizer, 3)
    model[1].weight.data[0, 1] = math.nan
    train(model, optimizer, 1)
    (alert,) = (alert for alert in monitor.alerts if "weights" in alert.message)
    assert (alert.kind, alert.step, alert.layers) == ("nonfinite", 3, ("1.weight",))
    assert monitor.results().stories[0].startswith("weights in 1.weight became NaN")
    monitor.save_report(tmp_path / "page.html")
    assert "Weights in 1.weight became NaN" in (tmp_path / "page.html").read_text()


def test_an_infinite_mask_among_the_weights_is_healthy():
    logits = nn.Parameter(torch.tensor([0.0, 1.0, -math.inf]))
    optimizer = BGEAdam([logits])
    monitor = GradientMonitor(nn.ParameterList([logits]), optimizer)
    for _ in range(3):
        optimizer.zero_grad()
        logits.softmax(0)[0].backward()
        optimizer.step()
    assert monitor.alerts == []


def test_a_resumed_monitor_stalls_at_the_same_step():
    model = make_model()
    optimizer = AdamW(model.parameters(), lr=0.0)
    with GradientMonitor(model, optimizer) as first:
        train(model, optimizer, 15)
    with GradientMonitor(model, optimizer) as second:
        second.load_state_dict(first.state_dict())
        train(model, optimizer, 20)
    assert told(second) == [("stalled", 27, *second.names)]
