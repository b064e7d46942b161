"""Steps in the backward pass, beside ordinary ones on the same model."""

import contextlib
import copy
import gc
import os
import signal
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradkeel
from gradkeel import BGEAdam, GradientMonitor, GradkeelWarning, NonFiniteGradientError, RunLog
from tests.helpers import assert_identical, snapshot

needs_notes = pytest.mark.skipif(sys.version_info < (3, 11), reason="there, the note is a warning")


class Model(nn.Module):
    """It has tied weights, a layer that is never used, and one that some batches leave out."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(70, 64), nn.Linear(64, 70)
        self.head.weight = self.embedding.weight
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.Tanh()) for _ in range(2)
        )
        self.unused, self.rare, self.reentrant = nn.Linear(2, 2), nn.Linear(64, 64), reentrant

    def forward(self, tokens, uses_rare):
        x = self.embedding(tokens)
        for block in self.blocks:
            is_plain = self.reentrant is None
            x = x + (block(x) if is_plain else checkpoint(block, x, use_reentrant=self.reentrant))
        logits = self.head(self.rare(x) if uses_rare else x)
        return nn.functional.cross_entropy(logits, tokens.roll(1))


def loss_of(model, seed):
    tokens = torch.randint(70, (9,), generator=torch.Generator().manual_seed(seed))
    return model(tokens, seed % 2 == 0) * (50 if seed == 12 else 1)


def take_step(model, optimizer, seed, in_backward, micro_batches=1):
    optimizer.zero_grad()
    for index in range(micro_batches - 1, 0, -1):
        loss_of(model, seed + 101 * index).backward()
    with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
        loss_of(model, seed).backward()
    optimizer.step()


def train(model, in_backward, steps=14, micro_batches=1, **settings):
    named = list(model.named_parameters())
    groups = [{"params": named[:3], "weight_decay": 0.2}, {"params": named[3:]}]
    optimizer = BGEAdam(groups, lr=0.01, **settings)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for seed in range(steps):
        take_step(model, optimizer, seed, in_backward, micro_batches)
        scheduler.step()
    return optimizer


def assert_same_run(ours, ordinary):
    assert_identical(snapshot(ours), snapshot(ordinary))
    assert ours.performance_stats() == ordinary.performance_stats()
    assert ours.grad_norm == pytest.approx(ordinary.grad_norm, rel=1e-14, nan_ok=True)


def small():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    return model, BGEAdam(model.named_parameters()), torch.randn(5, 3)


def has_hooks(model):
    return any(param._post_accumulate_grad_hooks for param in model.parameters())


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.float32, {}),
        (torch.float64, {"spike_clip": 2}),
        (torch.bfloat16, {"state_bits": 8, "spike_clip": 2}),
        (torch.float32, {"state_bits": 16, "single_pass": True}),
    ],
    ids=str,
)
def test_it_gives_the_bits_of_an_ordinary_step(backend, kind, settings):
    runs = (train(Model().to(kind), x, backend=backend, **settings) for x in (True, False))
    assert_same_run(*runs)


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(reentrant):
    assert_same_run(train(Model(reentrant), True, 4), train(Model(), False, 4))


def test_accumulation_also_steps_what_the_last_micro_batch_leaves_out():
    assert_same_run(*(train(Model(), x, 4, micro_batches=2) for x in (True, False)))


def test_a_compiled_model():
    models = (torch.compile(Model(), backend="aot_eager") for _ in range(2))
    assert_same_run(*map(train, models, (True, False), (3, 3)))


def test_a_compiled_training_step():
    ours, ordinary = Model(), Model()
    optimizers = [BGEAdam(model.parameters()) for model in (ours, ordinary)]
    compiled = torch.compile(take_step, backend="eager")
    for seed in 0, 0, 0:
        compiled(ours, optimizers[0], seed, True)
        take_step(ordinary, optimizers[1], seed, False)
    assert_same_run(*optimizers)


def test_weights_that_are_tied_through_data_wait_for_step():
    def run(in_backward):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        model[2].weight.data = model[1].weight.data
        optimizer = BGEAdam(model.parameters(), lr=0.1)
        for x in torch.randn(3, 5, 4):
            optimizer.zero_grad()
            with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
                model(x).square().sum().backward()
            optimizer.step()
        return optimizer

    assert_same_run(run(True), run(False))


def test_an_alias_is_found_if_it_is_frozen_or_not_the_next_in_memory():
    whole = nn.Parameter(torch.ones(9))
    first, last, alone, twinned = (nn.Parameter(torch.ones(2)) for _ in range(4))
    first.data, last.data = whole.data[1:3], whole.data[6:8]
    params = [whole, first, last, alone, twinned]
    optimizer = BGEAdam([*params, nn.Parameter(twinned.data, requires_grad=False)])
    with optimizer.step_in_backward():
        torch.cat(params).sum().backward()
    assert [param.grad is None for param in params] == [False, False, False, True, False]


def test_step_frees_the_gradients_that_were_left_for_it():
    model = Model()
    optimizer = BGEAdam(model.parameters())
    loss_of(model, 0).backward()  # Only this micro-batch uses the rare layer.
    with optimizer.step_in_backward():
        loss_of(model, 1).backward()
    optimizer.step()
    assert optimizer.state[model.rare.weight]["step"] == 1
    assert all(param.grad is None for param in model.parameters())
    loss_of(model, 0).backward()
    optimizer.step()
    assert model.rare.weight.grad is not None


def test_a_lazy_model_needs_no_zero_grad():
    model = nn.LazyLinear(2)
    optimizer = BGEAdam(model.parameters())
    for _ in range(2):
        with optimizer.step_in_backward():
            model(torch.ones(3)).sum().backward()
        optimizer.step()
        assert optimizer.grad_norm == pytest.approx(8**0.5)


def test_the_block_may_hold_a_closure_or_the_whole_loop():
    model = Model()
    optimizer = BGEAdam(model.parameters())
    with optimizer.step_in_backward():
        for seed in range(3):
            optimizer.step(lambda seed=seed: loss_of(model, seed).backward())
    ordinary = BGEAdam((twin := Model()).parameters())
    for seed in range(3):
        take_step(twin, ordinary, seed, False)
    assert_same_run(optimizer, ordinary)


@pytest.mark.parametrize("is_monitored", [False, True])
def test_at_most_one_gradient_is_alive_at_a_time(backend, is_monitored):
    model, gradients, alive = Model(), [], []
    optimizer = BGEAdam(model.parameters(), backend=backend)

    def count(param):
        gradients.append(weakref.ref(param.grad))
        alive.append(sum(gradient() is not None for gradient in gradients))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(count)
    with GradientMonitor(model, optimizer) if is_monitored else contextlib.nullcontext():
        for seed in range(2):
            take_step(model, optimizer, seed, True)
    assert alive == [1] * 22
    assert all(param.grad is None for param in model.parameters())


def test_hooks_run_once_and_none_is_left_behind():
    model, optimizer, x = small()
    calls, scale = [], torch.amp.GradScaler.scale
    optimizer.register_step_post_hook(lambda *_: calls.append(optimizer.grad_norm))
    with optimizer.step_in_backward():
        model(x).sum().backward()
    assert (calls, has_hooks(model), torch.amp.GradScaler.scale) == ([], False, scale)
    optimizer.step()
    assert calls == [optimizer.grad_norm]


def test_nans_in_many_tensors_are_one_skip_and_reach_no_weight(backend):
    model, _, x = small()
    optimizer = BGEAdam(model.named_parameters(), max_consecutive_skips=2, backend=backend)
    before = copy.deepcopy(model.state_dict())

    def run_backward():
        with optimizer.step_in_backward():
            model[2]((model[0](x) * 0).sqrt()).sum().backward()

    run_backward()
    with pytest.warns(
        GradkeelWarning, match=r"'0\.(weight|bias)', parameter '0\.(weight|bias)' and"
    ):
        optimizer.step()
    assert optimizer.performance_stats().skips == 1
    unchanged = {key for key, value in model.state_dict().items() if value.equal(before[key])}
    assert unchanged == {"0.weight", "0.bias", "2.weight"}  # The last has a gradient of zeros.
    run_backward()
    with pytest.raises(NonFiniteGradientError, match="2 skips in a row"):
        optimizer.step()


@pytest.mark.parametrize("frequency", [1, 2])
@pytest.mark.parametrize("calls_update", [False, True])
def test_the_monitors_log_is_that_of_an_ordinary_step(tmp_path, frequency, calls_update):
    logs = []
    for in_backward in True, False:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1))
        model.register_parameter("unused", nn.Parameter(torch.ones(1)))
        model[0].bias.data[:6] = -100
        optimizer = BGEAdam([*model[0].parameters(), model[2].weight], spike_clip=1.5)
        folder = tmp_path / str(in_backward)
        with GradientMonitor(model, optimizer, log_dir=folder, update_frequency=frequency) as seen:
            for x in torch.randn(80, 5, 3):
                model.zero_grad()
                with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
                    model(x).square().sum().backward()
                if in_backward and calls_update:
                    seen.update()
                optimizer.step()
        logs.append(RunLog(folder))
    ours, ordinary = logs
    assert ours.steps.tolist() == list(range(0, 80, frequency))
    for field in ordinary.fields:
        np.testing.assert_array_equal(ours[field], ordinary[field], field)
    assert list(map(str, ours.alerts)) == list(map(str, ordinary.alerts))
    assert {"dead_units", "no_flow", "not_optimized"} <= {alert.kind for alert in ours.alerts}


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"max_grad_norm": 1.0}, "max_grad_norm .* spike_clip"),
        ({"nonfinite": "skip_step"}, "'skip_step' .*='skip_tensor'"),
        ({"nonfinite": "raise"}, "'raise' .* max_consecutive_skips=1"),
    ],
)
def test_settings_that_need_all_gradients_are_refused(settings, remedy):
    model, _, _ = small()
    with pytest.raises(RuntimeError, match=remedy):
        BGEAdam(model.parameters(), **settings).step_in_backward().__enter__()
    assert not has_hooks(model)


def test_a_bad_setting_or_parameter_is_refused_before_any_write():
    model, optimizer, _ = small()
    optimizer.param_groups[0]["lr"] = -1
    with pytest.raises(ValueError, match="lr"):
        optimizer.step_in_backward().__enter__()
    model[0].bias = nn.Parameter(torch.zeros(4, dtype=torch.complex64))
    with pytest.raises(RuntimeError, match=r"'0\.bias': it or its gradient is complex"):
        BGEAdam(model.named_parameters()).step_in_backward().__enter__()


@pytest.mark.parametrize("scales_first", [False, True])
def test_an_enabled_scaler_is_refused_before_any_write(scales_first):
    model, optimizer, x = small()
    scaler, before = torch.amp.GradScaler("cpu"), snapshot(optimizer)
    scaled = scaler.scale(model(x).sum()) if scales_first else None
    with pytest.raises(RuntimeError, match=r"GradScaler .* bfloat16"), optimizer.step_in_backward():
        (scaled or scaler.scale(model(x).sum())).backward()
    assert_identical(snapshot(optimizer), before)
    assert not has_hooks(model)


def test_a_scaler_that_is_made_later_is_refused_and_the_search_is_not_repeated_before(monkeypatch):
    model, optimizer, x = small()
    searches, search = [], gc.get_referrers
    monkeypatch.setattr(gc, "get_referrers", lambda *x: searches.append(1) or search(*x))
    gc.collect()
    for _ in range(3):
        with optimizer.step_in_backward():
            model(x).sum().backward()
        optimizer.step()
    assert len(searches) == 1
    scaler = torch.amp.GradScaler("cpu")
    scaled = scaler.scale(model(x).sum())
    with pytest.raises(RuntimeError, match="GradScaler"), optimizer.step_in_backward():
        scaled.backward()


def test_a_disabled_scaler_and_one_that_is_no_longer_used_do_not_matter():
    model, optimizer, x = small()
    earlier, disabled = torch.amp.GradScaler("cpu"), torch.amp.GradScaler("cpu", enabled=False)
    earlier.scale(model(x).sum()).backward()
    earlier.step(optimizer)
    earlier.update()
    optimizer.zero_grad()
    with optimizer.step_in_backward():
        disabled.scale(model(x).sum() * 0.5).backward()
    disabled.step(optimizer)
    assert optimizer.performance_stats().steps == 2


@pytest.mark.filterwarnings("ignore:step_in_backward.. was left:gradkeel.GradkeelWarning")
def test_a_parameter_shared_by_reentrant_blocks_is_not_stepped_twice():
    model = Model(reentrant=True)
    model.blocks[0] = model.blocks[1]
    optimizer = BGEAdam(model.named_parameters())
    with pytest.raises(RuntimeError, match=r"blocks\.0.* accumulated twice.*use_reentrant=False"):
        take_step(model, optimizer, 0, True)
    assert {state["step"].item() for state in optimizer.state.values()} == {1}
    assert not has_hooks(model)


def test_wrapping_an_earlier_micro_batch_is_refused_before_a_second_write():
    model, optimizer, x = small()
    with optimizer.step_in_backward():
        model(x).sum().backward()
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"not followed by optimizer.step.*only the last"):
        optimizer.step_in_backward().__enter__()
    model(x).sum().backward()
    with pytest.raises(RuntimeError, match=r"accumulated twice.*only the last"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@needs_notes
def test_a_second_backward_through_one_graph_gets_the_remedy():
    model, optimizer, x = small()
    loss = model(x).sum()
    with pytest.raises(RuntimeError, match="Add up the losses"), optimizer.step_in_backward():  # noqa: PT012
        loss.backward(retain_graph=True)
        loss.backward()


@needs_notes
@pytest.mark.parametrize("goes_on_with", ["step", "another block"])
def test_an_exception_midway_says_what_was_stepped_and_training_can_go_on(goes_on_with):
    def fail(_):
        raise torch.OutOfMemoryError("no room")

    model, optimizer, x = small()
    (hidden := model[:2](x)).register_hook(fail)
    told = r"updated 2 of 4 parameters.*: parameter '2\.bias', parameter '2\.weight'\.$"
    with pytest.raises(torch.OutOfMemoryError, match=told), optimizer.step_in_backward():
        model[2](hidden).sum().backward()
    assert not has_hooks(model)
    with pytest.warns(GradkeelWarning, match=told):  # noqa: PT031
        if goes_on_with == "another block":
            with optimizer.step_in_backward():
                model(x).sum().backward()
        optimizer.step()
    steps = [int(optimizer.state[x].get("step", 0)) for x in (model[0].bias, model[2].bias)]
    assert steps == ([0, 1] if goes_on_with == "step" else [1, 2])
    assert optimizer.performance_stats().steps == steps[1]


@needs_notes
def test_ctrl_c_leaves_no_parameter_stepped_but_untold():
    class Interrupter:
        def wants_step(self):
            os.kill(os.getpid(), signal.SIGINT)
            return False

    model, optimizer, x = small()
    gradkeel.optim.add_observer(optimizer, Interrupter())
    with pytest.raises(KeyboardInterrupt, match="1 of 4"), optimizer.step_in_backward():
        model(x).sum().backward()
    assert len(optimizer.state) == 1


def test_loading_a_checkpoint_forgets_an_open_step():
    model, optimizer, x = small()
    saved = optimizer.state_dict()
    for _ in range(2):
        optimizer.load_state_dict(saved)
        with optimizer.step_in_backward():
            model(x).sum().backward()
    optimizer.step()
    assert optimizer.performance_stats().steps == 1


def test_a_dry_run_is_undone_and_not_counted():
    model, optimizer, x = small()

    def train_step(x):
        with optimizer.step_in_backward():
            model(x).sum().backward()
        optimizer.step()

    train_step(x)
    before = snapshot(optimizer)
    gradkeel.capture_graph(train_step, x)
    with optimizer.step_in_backward():
        assert gradkeel.audit_model(model, lambda: model(x).sum(), optimizer).ok
    assert_identical(snapshot(optimizer), before)
    assert optimizer.performance_stats().steps == 1


class TestLossDebugger:
    def test_a_healthy_pass_frees_the_gradients_and_logs_them(self):
        entries = []
        for in_backward in True, False:
            model, optimizer, x = small()
            debugger = gradkeel.LossDebugger(model, keep_grads=True)
            with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
                debugger.backward(lambda model=model, x=x: {"fit": model(x).square().mean()})
            assert (model[0].weight.grad is None) == in_backward
            entries += debugger.logs
        assert entries[0].grad_norm == pytest.approx(entries[1].grad_norm, rel=1e-14)
        assert_identical(entries[0].grads, entries[1].grads)

    @needs_notes
    @pytest.mark.parametrize("single_pass", [False, True])
    def test_it_names_the_term_and_the_line(self, single_pass):
        model, _, x = small()
        optimizer = BGEAdam(model.named_parameters(), lr=0.1, single_pass=single_pass)
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        anchor = model[0](x)[0].detach()  # Any change in the first layer would hide the fault.

        def terms():
            hidden = model[0](x)
            distance = (hidden[0, 0] - anchor[0]).square().sqrt()
            return {"fit": model[1:](hidden).sum(), "distance": distance}

        debugger = gradkeel.LossDebugger(model, verbose=False)
        with pytest.raises(NonFiniteGradientError, match="2 of 4"), optimizer.step_in_backward():
            debugger.backward(terms)
        (fault,) = debugger.last_report.faults
        line = terms.__code__.co_firstlineno + 2
        assert (fault.term, fault.op, fault.line) == ("distance", "sqrt", line)
        assert "already stepped 2" in debugger.last_report.notes[-1]

    def test_without_stopping_the_step_is_the_ordinary_one(self):
        optimizers = []
        for in_backward in True, False:
            model, optimizer, x = small()
            debugger = gradkeel.LossDebugger(model, stop_on_nonfinite=False, verbose=False)

            def terms(model=model, x=x):
                return {"fit": model(x).sum(), "bad": (model[2].bias * 0).sqrt().sum()}

            with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
                debugger.backward(terms)
            with pytest.warns(GradkeelWarning, match=r"2\.bias"):
                optimizer.step()
            assert debugger.last_report.faults[0].term == "bad"
            optimizers.append(optimizer)
        assert_same_run(*optimizers)
