"""Long runs, threads, forks and interrupts."""

import contextlib
import copy
import itertools
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from bench.soak import SETUPS, soak
from gradkeel import BGEAdam, GradientMonitor, RunLog, capture_graph, tensor_stats
from gradkeel._backends.torch_ops import batch as torch_batch
from tests.helpers import (
    LAYOUTS,
    assert_identical,
    make_params,
    params_of,
    set_grads,
    snapshot,
    train,
)

# Large enough for torch's pool, and of both kinds: shared between threads, and whole.
SHAPES = (300, 300), *[(40, 50)] * 8

pytestmark = pytest.mark.filterwarnings("ignore::gradkeel.GradkeelWarning")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("setup", SETUPS)
def test_resumes_and_faults_leave_the_same_weights_and_a_whole_log(tmp_path, setup):
    broken, unbroken = (
        soak(tmp_path / str(every), setup, 600, fault_every=420, save_every=200, resume_every=every)
        for every in (200, 600)
    )
    assert (broken.resumes, unbroken.resumes) == (2, 0)
    assert_identical(broken.model.state_dict(), unbroken.model.state_dict())
    assert (broken.log.steps.tolist(), broken.log.notes) == (list(range(600)), [])
    assert broken.faults.named_in(broken.log) == (1, 1, 1)
    alerts = [[(x.step, x.kind) for x in run.log.alerts] for run in (broken, unbroken)]
    assert alerts[0] == alerts[1]
    np.testing.assert_array_equal(
        broken.log["exploding_threshold"], unbroken.log["exploding_threshold"]
    )


def monitored_run(folder, seed):
    optimizer = BGEAdam(params := make_params(*SHAPES, seed=seed), max_grad_norm=seed or None)
    with GradientMonitor(nn.ParameterList(params), optimizer, log_dir=folder):
        train(optimizer, range(seed, seed + 30))
    return snapshot(optimizer), torch.from_numpy(RunLog(folder)["norm"])


def test_two_optimizers_in_two_threads_give_what_each_gives_alone(tmp_path):
    alone = [monitored_run(tmp_path / f"alone{seed}", seed) for seed in range(2)]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda seed: monitored_run(tmp_path / str(seed), seed), range(2)))
    assert_identical(together, alone)


def norm_in_a_worker(rows):
    return tensor_stats([torch.ones(300, 300) * rows[0]]).norm[0]


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_workers_that_fork_after_a_step_neither_hang_nor_touch_the_log(tmp_path):
    torch.set_num_threads(2)
    optimizer = BGEAdam(params := make_params(*SHAPES))
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    with GradientMonitor(nn.ParameterList(params), optimizer, log_dir=tmp_path):
        train(optimizer, [0])
        for row, norm in enumerate(DataLoader(range(4), collate_fn=norm_in_a_worker, **options)):
            assert norm == pytest.approx(300 * row)
            train(optimizer, [row])
        train(optimizer, [9])
    log = RunLog(tmp_path)
    assert (log.steps.tolist(), log.notes) == (list(range(6)), [])


def interrupted(function, after):
    """Call it, with Ctrl-C at the start of one of gradkeel's lines. Return whether that came."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == after:
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
        return trace if frame.f_globals["__name__"].startswith("gradkeel") else None

    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_ctrl_c_at_any_line_leaves_a_step_done_or_undone(tmp_path, earlier_steps):
    def after(seeds):
        optimizer = BGEAdam(make_params(3, 4), max_grad_norm=1.0)
        train(optimizer, [*range(earlier_steps), *seeds])
        return [state["param"].tolist() for state in snapshot(optimizer)]

    done, undone = after([7, 8]), after([8])
    for line in itertools.count(0, 2):
        optimizer = BGEAdam(params := make_params(3, 4), max_grad_norm=1.0)
        model, folder = nn.ParameterList(params), tmp_path / str(line)
        with GradientMonitor(model, optimizer, log_dir=folder) as monitor:
            train(optimizer, range(earlier_steps))
            set_grads(params, 7)
            if not interrupted(optimizer.step, line):
                break
            optimizer.load_state_dict(optimizer.state_dict())
            monitor.load_state_dict(monitor.state_dict())
            train(optimizer, [8])
        assert [param.tolist() for param in params] in (done, undone)
        log = RunLog(folder)
        assert (log.notes, log.steps[-1]) == ([], monitor.results().step)
        assert torch.is_grad_enabled()
    assert line > 200


def with_gaps(param):
    return nn.Parameter(LAYOUTS["gaps"](param.detach()))


INTERRUPTED = {
    "plain": lambda: BGEAdam(make_params((3, 2), (4, 2))),
    "clipped": lambda: BGEAdam(make_params((3, 2), (4, 2)), max_grad_norm=1.0),
    "gaps": lambda: BGEAdam(map(with_gaps, make_params((3, 2), (4, 2)))),
    "torch": lambda: BGEAdam(make_params((3, 2), (4, 2)), backend="torch"),
}


@pytest.mark.parametrize("is_poisoned", [False, True])
@pytest.mark.parametrize("kind", INTERRUPTED)
def test_an_interrupted_step_is_undone_or_else_done_and_counted(kind, is_poisoned):
    def prepared():
        train(optimizer := INTERRUPTED[kind](), [0])
        set_grads(params := params_of(optimizer), 1)
        params[0].grad[0, 0] *= torch.nan if is_poisoned else 1
        return optimizer

    def outcome(optimizer):
        state = [{key: x.tolist() for key, x in each.items()} for each in snapshot(optimizer)]
        stats = optimizer.performance_stats()
        return state, stats.steps, stats.skips, str(optimizer.grad_norm)

    undone = outcome(finished := prepared())
    finished.step()
    seen = set()
    for line in itertools.count(0, 1 if kind in ("plain", "clipped") else 5):
        if not interrupted((optimizer := prepared()).step, line):
            break
        seen.add([undone, outcome(finished)].index(outcome(optimizer)))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert seen == {0, 1}


def test_a_handler_that_saves_a_checkpoint_sees_no_half_step(monkeypatch):
    optimizer, counts = BGEAdam(params := make_params(3, 4), backend="torch"), []
    set_grads(params, 0)
    update = torch_batch.update_block

    def signal_and_update(*arguments):
        if len(arguments[0][0].values) == 4:
            signal.raise_signal(signal.SIGTERM)
        update(*arguments)

    def save(*_):
        counts.append([bool(optimizer.state[param]["exp_avg"].any()) for param in params])

    monkeypatch.setattr(torch_batch, "update_block", signal_and_update)
    previous = signal.signal(signal.SIGTERM, save)
    try:
        optimizer.step()
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert counts == [[True, True]]


@pytest.mark.parametrize("layout", [lambda param: param, with_gaps], ids=["dense", "gaps"])
def test_a_real_signal_waits_for_the_kernels(layout):
    optimizer = BGEAdam(params := list(map(layout, make_params(*[(500, 500)] * 8))))
    train(optimizer, [0])
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            while True:
                optimizer.step()
    finally:
        signal.signal(signal.SIGALRM, previous)
    (steps,) = {int(optimizer.state[param]["step"]) for param in params}
    assert optimizer.performance_stats().steps == steps
    twin = BGEAdam(make_params(*[(500, 500)] * 8))
    train(twin, [0])
    for _ in range(steps - 1):
        twin.step()
    assert_identical(snapshot(optimizer), snapshot(twin))


@pytest.mark.parametrize("line", range(1, 3000, 97))
def test_ctrl_c_in_a_capture_leaves_no_mode_and_no_change(line):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.randn(3, 2)
    before = copy.deepcopy(model.state_dict())
    assert interrupted(lambda: capture_graph(model, x, backward=True), line)
    assert_identical(model.state_dict(), before)
    assert not torch._C._len_torch_dispatch_stack()
    assert model[0].weight.grad is None
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
