"""Attaching a monitor to each optimizer in the process, and passing it the loop's events."""

import atexit
import contextlib
import functools
import itertools
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradkeel._backends import is_capturing
from gradkeel._compat.optimizers import run_eagerly
from gradkeel._compat.patches import leave_uncompiled
from gradkeel._compat.trainers import unwrap_optimizer
from gradkeel._dry_run import is_dry_run
from gradkeel._unedited.attaching import attach
from gradkeel._unedited.loops import observe_loops
from gradkeel._unedited.models import optimizers_of, params_of
from gradkeel._unedited.pending import Pending
from gradkeel._unedited.settings import Settings
from gradkeel._unedited.telling import describe_error, own_rank, say, tell_of_nothing, tell_verdict
from gradkeel.monitor import (
    Alert,
    Watcher,
    written_since,
)

_Method = TypeVar("_Method", bound=Callable[..., Any])

# A script may make an optimizer for each tensor, or for each of a thousand trials.
_MAX_MONITORS = 16
_MAX_EARLY_SEARCHES = 64


def _harmless(method: _Method) -> _Method:
    """Decorate a method so that an exception in it stops the monitoring but not the training."""

    def guarded(session: "_Session", *args: Any) -> Any:
        if session.has_ended or is_dry_run():
            return None
        try:
            return method(session, *args)
        except Exception as error:
            session.give_up(error)
            return None

    eager = run_eagerly(guarded)

    # run_eagerly imports torch._dynamo, which is slow, so use it only if that is already loaded.
    @functools.wraps(method)
    def choose(*args: Any) -> Any:
        return (eager if "torch._dynamo" in sys.modules else guarded)(*args)

    leave_uncompiled(choose)
    return cast(_Method, choose)


class _Session:
    """The monitors of one process.

    A monitor lives only as long as its optimizer, so that the script can still free its models.
    """

    def __init__(self, settings: Settings, is_top_process: bool) -> None:
        self._settings, self.has_ended = settings, False
        self._top_process = os.getpid() if is_top_process else None
        self._pending = Pending(keeps_batches=settings.keep_incidents > 0)
        self._links: weakref.WeakKeyDictionary[Optimizer, weakref.ref[Watcher] | None]
        self._links = weakref.WeakKeyDictionary()
        self._folders: list[tuple[int, Path]] = []  # with the process that writes each
        self._count = 0
        self._has_searched = False
        self._exit_code: object = None
        self._may_stop = True
        self._clipped: set[int] = set()

    # What the loop does.

    @_harmless
    def see_batch(self, iterator: object, batch: Any) -> None:
        self._pending.see_batch(iterator, batch)

    @_harmless
    def see_scaling(self, scaler: GradScaler) -> None:
        self._pending.see_scaling(scaler)

    @_harmless
    def see_backward(self, loss: Any) -> None:
        is_scalar = isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()
        if is_capturing() or not is_scalar:
            return
        # A script may clip, see a NaN norm, and go on to its next batch.
        self._count_bad_step([x for x in self._watchers() if x.holds_bad_gradients()])
        for watcher in self._watchers():
            watcher.drop_held()
        self._clipped.clear()
        # Before the first step, it is not known how many optimizers there are.
        is_early = self._count == 0 and self._pending.count < _MAX_EARLY_SEARCHES
        self._pending.see_backward(loss, finds_parameters=is_early or len(self._links) > 1)

    @_harmless
    def see_clipping(self, params: list[Tensor], max_norm: float | None) -> None:
        """Measure the gradients before clipping hides a spike or spreads one NaN to them all."""
        if not (self._count or self._has_searched):
            self._has_searched = True
            if len(optimizers := optimizers_of(params)) == 1:
                self._watcher_of(optimizers[0])
        clipped = set(map(id, params))
        for watcher in self._watchers():
            assert watcher.optimizer
            own = params_of(watcher.optimizer)
            if id(watcher) not in self._clipped and not clipped.isdisjoint(own):
                self._clipped.add(id(watcher))
                watcher.max_norm = float(max_norm) if max_norm and clipped >= own.keys() else None
                watcher.hold()

    @_harmless
    def see_scaler_update(self) -> None:
        """Count a step that the GradScaler skipped only if the loss itself was NaN or inf."""
        if self._pending.has_bad_loss():
            self._count_bad_step(self._watchers())
        self._pending.is_used = True

    def see_exit(self, code: object) -> None:
        self._exit_code = code

    @_harmless
    def see_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The global step pre-hook. The monitor's own hooks run after it, even if just added."""
        if unwrap_optimizer(optimizer) is not optimizer or not self._watcher_of(optimizer):
            return None
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._telling_after(kwargs["closure"], optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._telling_after(args[1], optimizer), *args[2:]), kwargs
        return self._tell(optimizer)

    def _telling_after(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
        calls = itertools.count()

        def wrapper() -> Any:
            loss = closure()
            if next(calls) == 0:
                self._tell(optimizer)
            self._pending.is_used = True  # The later passes of L-BFGS are not the next step's.
            return loss

        return wrapper

    @_harmless
    def _tell(self, optimizer: Optimizer) -> None:
        if watcher := self._watcher_of(optimizer):
            passes, self._pending.is_used = self._pending.passes_of(params_of(optimizer)), True
            if passes:  # A loop that accumulates has divided each loss already.
                watcher.record(torch.stack([x.loss.to(passes[0].loss) for x in passes]).sum())
            # A batch without a random state was fetched together with another batch.
            is_own = all(each.start for each in passes)
            for each in passes:
                if each.batch is not None:
                    watcher.record(None, each.batch, each.start if is_own else None)

    def _count_bad_step(self, watchers: list[Watcher]) -> None:
        """Record a step that no optimizer took, before the weights can change."""
        for watcher in watchers:
            assert watcher.optimizer
            self._tell(watcher.optimizer)
            watcher.commit()
            watcher.end_step()

    # Monitors.

    def _watchers(self) -> list[Watcher]:
        return [watcher for link in self._links.values() if link and (watcher := link())]

    def _watcher_of(self, optimizer: Optimizer) -> Watcher | None:
        if optimizer not in self._links and not is_capturing():
            self._links[optimizer], self._count = None, self._count + 1
            if self._count <= _MAX_MONITORS:
                self._links[optimizer] = weakref.ref(self._attach(optimizer))
            elif self._count == _MAX_MONITORS + 1:
                say(f"only the first {_MAX_MONITORS} optimizers of the script are monitored.")
        link = self._links.get(optimizer)
        return link() if link else None

    def _attach(self, optimizer: Optimizer) -> Watcher:
        watcher = attach(
            optimizer, self._count, self._settings, self._pending.scaler, self._see_alert
        )
        watcher.on_error = self.give_up
        if incidents := watcher.incidents:
            incidents.inputs.on_evaluation = self._pending.see_evaluation
        if watcher.outputs.is_writer and (folder := watcher.outputs.log_dir):
            self._folders.append((os.getpid(), folder))
        # A process that multiprocessing has forked ends without atexit.
        multiprocessing.util.Finalize(None, self.finish, exitpriority=0)
        return watcher

    def _see_alert(self, is_writer: bool, alert: Alert) -> None:
        stop_on = self._settings.stop_on
        stops = self._may_stop and stop_on in ("warning", alert.severity)
        # Ranks have the same gradients, but each has a loss of its own.
        if stops or is_writer or alert.kind == "loss":
            rank = f" on rank {own_rank()}" if own_rank() else ""
            say(f"{alert.severity}{rank} at {alert}.", alert.severity)
        if stops:
            self._may_stop = False
            say(f"stopping the run, because of --stop-on {stop_on}.")
            raise SystemExit(1)

    # The end.

    def give_up(self, error: Exception) -> None:
        if not self.has_ended:
            say(
                f"training continues without the monitor, which failed with {describe_error(error)}"
            )
            self._close()

    def _close(self) -> None:
        self.has_ended, self._may_stop, self._pending.keeps_batches = True, False, False
        for watcher in self._watchers():
            with contextlib.suppress(Exception):  # What was logged can still be reported.
                watcher.close()

    @_harmless
    def _look_at_last_step(self) -> str | None:
        """Record the unfinished step of a script that failed, as when it stops itself at a NaN.

        Return a note for the report if the script failed in the middle of a step.
        """
        is_stopped, self._may_stop = not self._may_stop, False
        error = getattr(sys, "last_value", None)
        if is_stopped or isinstance(error, KeyboardInterrupt) or not (error or self._exit_code):
            return None
        is_bad, watchers = self._pending.has_bad_loss(), self._watchers()
        if bad := [x for x in watchers if is_bad or x.holds_bad_gradients()]:
            self._count_bad_step(bad)
            return None
        batch, start = self._pending.take_batch()
        cause = type(error).__name__ if error else f"sys.exit({self._exit_code!r})"
        return watchers[-1].abandon_step(cause, batch, start) if watchers else None

    def finish(self) -> None:
        note = self._look_at_last_step()
        has_failed, process = self.has_ended, os.getpid()
        if has_failed:
            note = "The monitor failed, so later steps were not recorded."
        self._close()
        folders = [folder for writer, folder in self._folders if writer == process]
        self._folders = []
        for folder in folders:
            tell_verdict(folder, note)
        has_log = written_since(Path(self._settings.log_dir), self._settings.started)
        if process == self._top_process and not (self._count or has_failed or has_log):
            tell_of_nothing(self._pending.count)
        _remember_ctrl_c()


def _remember_ctrl_c() -> None:
    """Keep the exit status of a script that was stopped with Ctrl-C.

    Python exits by SIGINT only if the last ``exec`` ended in KeyboardInterrupt. Any import while
    the report is written calls ``exec``, and so resets that.
    """
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def watch_this_process(is_top_process: bool) -> None:
    """Monitor all training from now on. Only the top process reports that there was none."""
    session = _Session(Settings.of_this_process(), is_top_process)
    observe_loops(session)
    register_optimizer_step_pre_hook(session.see_step)
    atexit.register(session.finish)
