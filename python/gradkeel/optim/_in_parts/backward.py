"""The hooks that update each parameter as soon as the backward pass has computed its gradient."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gradkeel._compat.optimizers import run_eagerly
from gradkeel._compat.patches import before_loss_scaling
from gradkeel._compat.tensors import is_plain
from gradkeel._dry_run import is_dry_run
from gradkeel._errors import UnusableError, warn
from gradkeel._interrupts import STOP_SIGNALS, deferring_interrupts
from gradkeel.optim._driver import run_step
from gradkeel.optim._in_parts.open_step import OpenStep
from gradkeel.optim._in_parts.refusals import (
    ONE_PASS_ONLY,
    accumulated_twice,
    checked_policy,
    refuse_scaler,
)
from gradkeel.optim._parameters import names_of
from gradkeel.optim._router import route
from gradkeel.optim._settings import Group

Screen = Callable[[Tensor], bool]

_MAX_NAMES_SHOWN = 20
_screens: list[Screen] = []


@contextlib.contextmanager
def screening_steps_in_backward(screen: Screen) -> Iterator[None]:
    """Call ``screen`` with each parameter that a backward pass is about to update.

    If it returns False, the parameter keeps its gradient, and is left for ``step()``.
    """
    _screens.append(screen)
    try:
        yield
    finally:
        _screens.remove(screen)


class BackwardHooks:
    """The context manager behind ``BGEAdam.step_in_backward``.

    Args:
        optimizer: The BGEAdam.
        begin: Raises if the optimizer cannot start such a step now.
        open_step: Returns the step in progress, and opens a new step if there is none.
    """

    def __init__(
        self, optimizer: Optimizer, begin: Callable[[], None], open_step: Callable[[], OpenStep]
    ) -> None:
        self._optimizer, self._begin, self._open_step = optimizer, begin, open_step
        self._step: OpenStep | None = None
        self._lock = threading.Lock()  # Autograd has a thread for each GPU.

    @run_eagerly
    def __enter__(self) -> None:
        self._policy = checked_policy(self._optimizer.param_groups)
        self._is_dry_run = is_dry_run()  # The flag is thread-local, and autograd has threads.
        with contextlib.ExitStack() as undo:
            undo.enter_context(before_loss_scaling(refuse_scaler))
            if not self._is_dry_run:
                self._begin()
            self._subsets = _subsets_by_parameter(self._optimizer.param_groups)
            for subset in self._subsets.values():
                param = next(iter(subset.values()))[0]
                undo.callback(param.register_post_accumulate_grad_hook(self._on_gradient).remove)
            self._undo = undo.pop_all()

    @run_eagerly
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._undo.close()
        step, self._step = self._step, None
        if error is None or step is None or step.is_closed or not step.stepped:
            return
        step.failure = note = _describe_half_step(self._optimizer.param_groups, step)
        if "modified by an inplace operation" in str(error):
            note += (
                "Autograd may have needed the old value of an updated parameter, as it does for a "
                "second backward() or when the model also uses a parameter detached. "
                f"{ONE_PASS_ONLY}"
            )
        if sys.version_info >= (3, 11):
            error.add_note(note)
        else:
            warn(note)

    @run_eagerly
    def _on_gradient(self, param: Tensor) -> None:
        if param.grad is None or (is_dry_run() and not self._is_dry_run):
            return
        groups, state = self._optimizer.param_groups, self._optimizer.state
        subset = self._subsets[id(param)]
        if self._is_dry_run:  # As in step(): a tool can undo only torch's operations.
            run_step(route(groups, state, "torch", subset), self._policy, None)
            param.grad = None
            return
        with self._lock, deferring_interrupts(STOP_SIGNALS):
            if self._step is None or self._step.is_closed:
                self._begin()  # replicate() makes its DDP in the forward pass.
                self._policy, self._step = checked_policy(groups), self._open_step()
            step = self._step
            if id(param) in step.stepped:
                raise UnusableError(accumulated_twice(groups, param))
            if _screens and not all(screen(param) for screen in _screens.copy()):
                return
            step.take(route(groups, state, self._policy.backend, subset), self._policy)
            step.stepped[id(param)] = param
            for observer in step.observers:
                observer.see_gradient(param)
            param.grad = None


def _subsets_by_parameter(groups: Sequence[Group]) -> dict[int, dict[int, list[Tensor]]]:
    """Return what ``route`` needs to step each parameter alone, by the parameter's id."""
    subsets: dict[int, dict[int, list[Tensor]]] = {}
    extents = set()
    for index, group in enumerate(groups):
        for param in group["params"]:
            if is_lazy(param):
                continue
            if param.requires_grad and param.is_leaf:
                subsets.setdefault(id(param), {}).setdefault(index, []).append(param)
            if is_plain(param) and not (param.is_sparse or param.is_nested):
                start = param.data_ptr()
                extents.add((start, start + param.nbytes, id(param)))
    # Weights that are tied through .data are left for step(). Autograd would not notice that
    # updating one weight changes the other, whose old value it may still need.
    farthest = 0, 0
    for start, end, key in sorted(extents):
        if 0 < start < farthest[0]:
            subsets.pop(farthest[1], None)
            subsets.pop(key, None)
        farthest = max(farthest, (end, key))
    return subsets


def _describe_half_step(groups: Sequence[Group], step: OpenStep) -> str:
    trainable = (param for group in groups for param in group["params"] if param.requires_grad)
    others = [param for param in trainable if id(param) not in step.stepped]
    stepped = list(step.stepped.values())
    return (
        "step_in_backward() was left early because of an exception, after it had updated "
        f"{len(stepped)} of {len(stepped) + len(others)} parameters. These updates cannot be "
        f"undone. Updated, in this order: {names_of(groups, stepped, _MAX_NAMES_SHOWN)}."
    )
