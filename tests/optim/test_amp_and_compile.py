"""Mixed precision, gradient accumulation and torch.compile."""

import math
import shutil
import warnings

import pytest
import torch
import torch._inductor.config
from torch._dynamo.testing import CompileCounterWithBackend

from gradkeel import BGEAdam
from tests.helpers import assert_identical, snapshot


def make_run(**settings):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    return model, BGEAdam(model.parameters(), lr=0.01, **settings)


def batches(count):
    return torch.randn(count, 16, 8, generator=torch.Generator().manual_seed(1))


def loss_of(model, x):
    return (model(x).float() - x.sum(1, keepdim=True)).square().mean()


def train_step(model, optimizer, x):
    optimizer.zero_grad()
    loss_of(model, x).backward()
    optimizer.step()


def plain_run(steps, **settings):
    model, optimizer = make_run(**settings)
    for x in batches(steps):
        train_step(model, optimizer, x)
    return optimizer


@pytest.mark.parametrize("unscale", [False, True])
def test_grad_scaler_changes_nothing_and_keeps_overflows_to_itself(unscale):
    model, optimizer = make_run(max_grad_norm=0.5)
    scaler = torch.amp.GradScaler("cpu")
    for x in batches(4):
        for factor in (math.inf, 1.0):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, x) * factor).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    expected = plain_run(4, max_grad_norm=0.5)
    assert_identical(snapshot(optimizer), snapshot(expected))
    assert optimizer.grad_norm == expected.grad_norm
    assert optimizer.performance_stats().skips == 0
    assert scaler.get_scale() == 2.0**12


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_autocast_trains_like_float32(narrow):
    model, optimizer = make_run()
    scaler = torch.amp.GradScaler("cpu", init_scale=256, enabled=narrow == torch.float16)
    for x in batches(40):
        optimizer.zero_grad()
        with torch.autocast("cpu", narrow):
            scaler.scale(loss_of(model, x)).backward()
            scaler.step(optimizer)
        scaler.update()
    wide, wide_optimizer = make_run()
    for x in batches(40):
        train_step(wide, wide_optimizer, x)
    assert loss_of(model, x).item() == pytest.approx(loss_of(wide, x).item(), rel=0.05)


def test_accumulated_gradients_step_like_one_batch():
    model, optimizer = make_run()
    for x in batches(4):
        optimizer.zero_grad(set_to_none=False)
        for part in x.chunk(4):
            (loss_of(model, part) / 4).backward()
        optimizer.step()
    torch.testing.assert_close(snapshot(optimizer), snapshot(plain_run(4)))


@pytest.fixture
def compiler():
    torch.compiler.reset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield CompileCounterWithBackend("aot_eager")
    assert [str(w.message) for w in caught if w.category is UserWarning] == []


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor compiles with g++")
@torch._inductor.config.patch({"cpp.vec_isa_ok": False})  # Vector code is slow to compile.
def test_a_model_compiled_by_inductor():
    model, optimizer = make_run()
    compiled = torch.compile(model)
    for x in batches(4):
        train_step(compiled, optimizer, x)
    torch.testing.assert_close(snapshot(optimizer), snapshot(plain_run(4)))


@pytest.mark.parametrize("backend_name", ["native", "torch"])
@pytest.mark.parametrize("extra", ["nothing", "scheduler", "hook"])
def test_a_compiled_training_step_neither_warns_nor_recompiles(compiler, backend_name, extra):
    results = []
    for step in (train_step, torch.compile(train_step, backend=compiler)):
        model, optimizer = make_run(max_grad_norm=1.0, backend=backend_name)
        gamma = 0.9 if extra == "scheduler" else 1.0
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma) if gamma < 1 else None
        if extra == "hook":
            optimizer.register_step_post_hook(lambda *_: None)
        for index, x in enumerate(batches(8)):
            with torch.compiler.set_stance("fail_on_recompile" if index >= 2 else "default"):
                step(model, optimizer, x)
            if scheduler:
                scheduler.step()
        results.append(snapshot(optimizer))
    assert compiler.frame_count > 0
    torch.testing.assert_close(*results)


def test_the_step_alone_can_be_compiled(compiler):
    model, optimizer = make_run()
    step = torch.compile(optimizer.step, backend=compiler)
    for index, x in enumerate(batches(4)):
        optimizer.zero_grad()
        loss_of(model, x).backward()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            step()
    assert_identical(snapshot(optimizer), snapshot(plain_run(4)))
