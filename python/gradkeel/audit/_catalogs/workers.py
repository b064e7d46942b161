"""Audits a catalog in worker processes, so that a crash or a hang affects only one operation.

The pool is our own. ``concurrent.futures`` and loky cannot end a task that hangs, and fail every
pending task after a crash. pebble can, but is under the LGPL.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

import torch

from gradkeel._errors import explained
from gradkeel.audit._catalogs.auditor import audit_or_error
from gradkeel.audit._catalogs.catalogs import TORCH, catalog_of
from gradkeel.audit._function.audit import audit_function
from gradkeel.audit._results import AuditReport, Failure, FunctionAudit

_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from gradkeel.audit._catalogs.workers import serve; serve(int(sys.argv[1]))"
)
_LEAST_SECONDS_TO_IMPORT = 300
_RERUN = """\
from gradkeel.audit._catalogs import catalog_of

catalog_of({origin!r}, {seed}).audit({name!r})
"""


class Job(NamedTuple):
    origin: str
    seed: int | None
    timeout: float


class LoadingError(Exception):
    """The catalog could not be loaded."""


def audit_in_workers(
    job: Job,
    count: int,
    choose: Callable[[Sequence[str]], Sequence[str]],
    on_result: Callable[[FunctionAudit], None],
) -> AuditReport:
    """Audit the operations that ``choose`` picks from the catalog's, in ``count`` processes."""
    workers = [_Worker(job) for _ in range(count)]
    try:
        categories = workers[0].load()
        names = choose(list(categories))
        waiting = deque(names)
        audits: dict[str, FunctionAudit] = {}
        while len(audits) < len(names):
            for index, worker in enumerate(workers):
                if waiting and worker.name is None:
                    if worker.has_ended:
                        worker = workers[index] = _Worker(job)
                    worker.begin(waiting.popleft())
            busy = [worker for worker in workers if worker.name is not None]
            soonest = min(worker.deadline for worker in busy)
            wait([worker.connection for worker in busy], max(soonest - time.monotonic(), 0))
            for worker in busy:
                if audit := worker.result(categories):
                    audits[audit.name] = audit
                    on_result(audit)
        return AuditReport({name: audits[name] for name in names})
    finally:
        for worker in workers:
            worker.end()


class _Worker:
    """A process that sends its catalog's categories, and then an audit for each name it gets."""

    def __init__(self, job: Job) -> None:
        self._job = job
        parent_end, child_end = socket.socketpair()
        with child_end:
            # What an operation prints must not mix with the report.
            output = subprocess.DEVNULL if job.origin == TORCH else 2
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(child_end.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[child_end.fileno()],
            )
        self.connection = Connection(parent_end.detach())
        self.connection.send(job)
        self.name: str | None = None
        self.deadline = time.monotonic() + max(job.timeout, _LEAST_SECONDS_TO_IMPORT)
        self._is_loaded = False

    @property
    def has_ended(self) -> bool:
        return self.connection.closed

    def load(self) -> dict[str, str]:
        try:
            if not self.connection.poll(max(self.deadline - time.monotonic(), 0)):
                raise LoadingError("timed out")
            loaded: dict[str, str] | str = self.connection.recv()
        except (EOFError, OSError):
            raise LoadingError(f"failed: its process {self._exit_reason()}") from None
        if isinstance(loaded, str):
            raise LoadingError(loaded)
        self._is_loaded = True
        self.deadline = time.monotonic() + self._job.timeout
        return loaded

    def begin(self, name: str) -> None:
        self.name = name
        if self._is_loaded:
            self.deadline = time.monotonic() + self._job.timeout
        with contextlib.suppress(OSError):  # It has died, which result() will tell.
            self.connection.send(name)

    def result(self, categories: dict[str, str]) -> FunctionAudit | None:
        if not (has_answer := self.connection.poll()) and time.monotonic() < self.deadline:
            return None
        if not self._is_loaded:
            self.load()
            return None
        name, self.name = str(self.name), None
        check, message = "timeout", f"The audit did not finish within {self._job.timeout:g} s"
        if has_answer:
            try:
                audit: FunctionAudit = self.connection.recv()
                return audit
            except (EOFError, OSError):
                check, message = "crash", f"The process that ran the audit {self._exit_reason()}"
        self.end()
        script = _RERUN.format(origin=self._job.origin, seed=self._job.seed, name=name)
        failure = Failure(check, "", message, script)
        return FunctionAudit(name, "inconclusive", categories[name], failures=(failure,))

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self.connection.close()

    def _exit_reason(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        if (code := self._process.returncode or 0) < 0:
            return f"was ended by a signal: {signal.strsignal(-code)}"
        return f"exited with code {code}"


def serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    _end_with_parent()
    torch.set_num_threads(1)
    connection = Connection(descriptor)
    job: Job = connection.recv()
    # The first failing audit triggers slow imports in torch. Do them before any timeout starts.
    audit_function(lambda x: x * x.detach(), torch.ones(1), config={"shapes": []})
    try:
        catalog = catalog_of(job.origin, job.seed)
    except Exception as error:
        connection.send(explained(error))
        return
    connection.send(catalog.categories)
    with contextlib.suppress(EOFError):
        while name := connection.recv():
            connection.send(
                audit_or_error(name, catalog.categories[name], partial(catalog.audit, name))
            )


def _end_with_parent() -> None:
    """An operation that hangs would outlive a parent that is killed."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()
