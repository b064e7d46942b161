"""The optimizer's public face."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradkeel._arguments import check_flag
from gradkeel._backends import (
    State,
    check_gpus_of,
    check_isa,
    instruction_set,
    is_capturing,
    thread_count,
    why_no_kernel,
)
from gradkeel._compat.deepspeed import Partitioning, partitioning_of
from gradkeel._compat.optimizers import run_eagerly, wrap_step
from gradkeel._compat.wrappers import (
    Peers,
    calling_zero_redundancy_optimizer,
    is_flattened_by_fsdp1,
)
from gradkeel._distributed import local, partition_peers
from gradkeel._dry_run import is_dry_run
from gradkeel._errors import UnusableError, warn
from gradkeel._interrupts import STOP_SIGNALS, deferring_interrupts
from gradkeel._tensors import is_on_gpu
from gradkeel.optim._capture import check_capturable
from gradkeel.optim._checkpoints import fsdp1
from gradkeel.optim._checkpoints import saved as checkpoints
from gradkeel.optim._driver import StepResult, run_step
from gradkeel.optim._in_parts.backward import BackwardHooks
from gradkeel.optim._in_parts.open_step import OpenStep
from gradkeel.optim._in_parts.partitions import step_partitions
from gradkeel.optim._in_parts.refusals import Surroundings, accumulated_twice, refuse_unclosed
from gradkeel.optim._muon.groups import check_muon_group, describe_split, divide_groups
from gradkeel.optim._observers import Observer, observed
from gradkeel.optim._reports import (
    EntropyStats,
    MemoryUsage,
    PerformanceStats,
    entropy_in,
    memory_of,
)
from gradkeel.optim._router import route
from gradkeel.optim._settings import SETTINGS, Group, Policy, read_policy, read_rule
from gradkeel.optim._skips import SkipLog
from gradkeel.optim._step_log import StepLog

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.optim.optimizer import ParamsT
    from typing_extensions import Self

_Loss = TypeVar("_Loss")


class BGEAdam(Optimizer):
    """AdamW whose betas follow the entropy of each gradient, with clipping and NaN protection.

    For each tensor of ``n`` elements, with its own step count ``t``::

        S = sum|g|                  if S < eps, the tensor and t are left alone
        q = |g| / S                 H = max(-sum(q ln q), min_entropy)
        h = H / ln(max(n, 2)) minus its running mean ("centered"), or H ("absolute")
        b1 = clamp(beta1 * (1 + beta1_adaptation * h), 0.1, 0.99)
        b2 = clamp(beta2 * (1 - beta2_adaptation * h), 0.9, 0.9999)
        w = g * exp(-entropy_scaling * q)
        m = b1*m + (1-b1)*w         v = b2*v + (1-b2)*w*w
        p -= lr * (m/c1 / (sqrt(v/c2) + eps) + weight_decay * p)

    The bias corrections ``c1`` and ``c2`` are one minus the running product of ``b1`` and of
    ``b2`` ("centered"), or one minus their ``t``-th powers ("absolute"). With
    ``entropy_weighting`` and ``adaptive_parameters`` both off, this is ``torch.optim.AdamW``.

    Args:
        params: Parameters, named parameters, or groups of them. Names appear in messages.
        lr: The learning rate.
        betas: The decay rates of both moments, before entropy moves them.
        eps: Added to the denominator; also the smallest ``sum|g|`` that makes a step.
        weight_decay: Decoupled, as in AdamW.
        entropy_mode: ``"centered"`` widens the clamps to hold ``betas``. ``"absolute"`` pins
            the betas at (0.99, 0.9) in all but tiny tensors, where training can diverge.
        entropy_scaling: How much an element that dominates its gradient is damped.
        beta1_adaptation: How far entropy raises the first beta.
        beta2_adaptation: How far entropy lowers the second beta.
        min_entropy: The floor of ``H``.
        bias_correction: Off, ``c1 = c2 = 1``.
        entropy_weighting: Off, ``w = g``.
        adaptive_parameters: Off, the betas are used as given.
        max_entropy_history: How many steps :meth:`entropy_stats` covers.
        max_grad_norm: Step as if ``clip_grad_norm_`` had run over all groups. ``.grad`` is not
            written, and :attr:`grad_norm` gives the norm.
        nonfinite: What a NaN or inf gradient does: ``"skip_tensor"`` leaves its tensor alone,
            ``"skip_step"`` leaves all (as does clipping), ``"raise"`` raises before any write.
        maximize: Ascend instead of descending.
        backend: ``"auto"`` uses native kernels where they apply and torch operations elsewhere;
            ``"native"`` refuses to fall back; ``"torch"`` uses no kernel.
        max_consecutive_skips: This many skipping steps in a row raise. None for no limit.
        capturable: Allow ``step()`` to be captured in a CUDA graph, after a warm-up step.
        single_pass: Read each gradient once, by taking ``S`` and ``H`` from the previous step and
            capping ``q`` at 1. A NaN or inf then leaves only its own element alone. Clipping,
            ``"skip_step"`` and ``"raise"`` still measure all gradients first.
        state_bits: The size of each moment: 32, 16 or 8. Narrow moments, and 16-bit weights beside
            them, are rounded stochastically and reproducibly.
        spike_clip: Scale a gradient down to this many times the running mean of its tensor's own
            clipped norms, after 10 steps of warm-up. It needs no other tensor's gradient, so it
            works with :meth:`step_in_backward`.
        update: ``"muon"`` steps matrices along their orthogonalized momentum instead. It is
            usually set for one group: see :meth:`with_muon`.
        momentum: The decay rate of Muon's momentum. Muon uses neither ``betas`` nor entropy.
        stacked: Whether Muon takes a tensor for a stack of matrices, such as experts, rather than
            for convolution filters. By default, it goes by the shape.
        process_group: The ranks that each optimize other parameters of the model, such as pipeline
            stages. The norm and the decision to skip then cover them all. All must call ``step()``.

    ``max_grad_norm``, ``nonfinite``, ``backend``, ``max_consecutive_skips``, ``capturable`` and
    ``process_group`` hold for the whole optimizer. All other options may differ between groups.

    On a GPU, ``step()`` does not wait for the device unless ``nonfinite="raise"``. A warning or
    an error about a step then comes from a later one.

    Example:
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = BGEAdam(model.named_parameters(), lr=1e-2, max_grad_norm=1.0)
        >>> model(torch.ones(2, 4)).sum().backward()
        >>> optimizer.step()
        >>> round(optimizer.grad_norm, 3)
        4.472
    """

    __module__ = "gradkeel"  # Pickles name the public path, which will not move.

    profile_hook_step = staticmethod(wrap_step)

    _log: StepLog
    _observers: tuple[Observer, ...] = ()
    _partition_peers: Peers | None = None
    _has_fsdp1_hooks = _has_process_group = _has_begun_in_backward = False
    _open_step: OpenStep | None = None
    _surroundings: Surroundings | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        entropy_mode: Literal["centered", "absolute"] = "centered",
        entropy_scaling: float = 0.1,
        beta1_adaptation: float = 0.05,
        beta2_adaptation: float = 0.05,
        min_entropy: float = 1e-6,
        bias_correction: bool = True,
        entropy_weighting: bool = True,
        adaptive_parameters: bool = True,
        max_entropy_history: int = 100,
        max_grad_norm: float | None = None,
        nonfinite: Literal["skip_tensor", "skip_step", "raise"] = "skip_tensor",
        maximize: bool = False,
        backend: Literal["auto", "native", "torch"] = "auto",
        max_consecutive_skips: int | None = 100,
        capturable: bool = False,
        single_pass: bool = False,
        state_bits: Literal[32, 16, 8] = 32,
        spike_clip: float | None = None,
        update: Literal["adam", "muon"] = "adam",
        momentum: float = 0.95,
        stacked: bool | None = None,
        process_group: ProcessGroup | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in SETTINGS}
        defaults = checkpoints.without_new_defaults(given)
        if check_flag("capturable", capturable):  # Like a new setting, it adds a key only if on.
            defaults["capturable"] = True
        check_isa()
        read_rule(defaults)
        read_policy([defaults])
        super().__init__(params, defaults)
        self._log = StepLog()
        if caller := calling_zero_redundancy_optimizer():
            wrapper, self._partition_peers = caller
            wrapper.register_load_state_dict_pre_hook(checkpoints.keep_own_width)
        if process_group is not None:
            if caller:
                raise ValueError("give process_group to ZeroRedundancyOptimizer, not to BGEAdam")
            self._partition_peers = partition_peers(process_group, self._params())
            self._has_process_group = True

    @classmethod
    def with_muon(
        cls,
        model: torch.nn.Module,
        lr: float | Tensor = 1e-3,
        *,
        override: Mapping[str, Literal["muon", "adam"]] | None = None,
        **settings: Any,
    ) -> Self:
        """Return an optimizer that steps the model's hidden matrices with Muon.

        Embeddings, the output head, norms and biases get BGE-Adam. Muon's update is that of
        ``torch.optim.Muon(adjust_lr_fn="match_rms_adamw")``, so one learning rate and one weight
        decay serve both. Print the optimizer to see which parameter has which.

        Args:
            model: The model. Apply ``fully_shard`` or tensor parallelism to it first.
            lr: The learning rate. The best one is often higher than AdamW's.
            override: The update for parameters or modules, by name. ``*`` stands for any text,
                and later entries win.
            **settings: Further arguments of :class:`BGEAdam`.

        Example:
            >>> from torch import nn
            >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
            >>> optimizer = BGEAdam.with_muon(model, lr=1e-2, max_grad_norm=1.0)
            >>> [(group["update"], group["param_names"]) for group in optimizer.param_groups]
            [('muon', ['0.weight']), ('adam', ['0.bias', '2.weight', '2.bias'])]
        """
        return cls(divide_groups(model, None, override), lr=lr, **settings)

    @classmethod
    def for_large_models(cls, params: ParamsT, **overrides: Any) -> Self:
        """Return an optimizer with a low rate, strong decay and gentle adaptation."""
        return cls(params, **_preset(0.05, 0.02, 50, lr=1e-4, weight_decay=0.1) | overrides)

    @classmethod
    def for_vision(cls, params: ParamsT, **overrides: Any) -> Self:
        """Return an optimizer with moderate decay and stronger adaptation."""
        return cls(params, **_preset(0.15, 0.08, 75, lr=2e-4, weight_decay=0.05) | overrides)

    @classmethod
    def for_high_performance(cls, params: ParamsT, **overrides: Any) -> Self:
        """Return an optimizer with gentle adaptation and a short history. It steps no faster."""
        return cls(params, **_preset(0.08, 0.03, 32) | overrides)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...

    @run_eagerly
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Update every parameter that has a gradient, and return the closure's result.

        After :meth:`step_in_backward`, it uses and frees any gradients left, and closes the step.

        Raises:
            NonFiniteGradientError: Under ``nonfinite="raise"``, or after too many skips in a row.
            RuntimeError: A parameter, gradient or state cannot be stepped. Nothing was written.
                On CUDA, this error may refer to an earlier step, because step() does not
                synchronize.
            ValueError: A hyperparameter was set to a bad value. Nothing was written.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        groups, peers = self.param_groups, self._partition_peers
        policy = read_policy(groups)
        if is_dry_run():
            # The tool sees, and can undo, only torch's operations. The step is not counted.
            run_step(route(groups, self.state, "torch"), policy, peers)
        elif is_capturing() and any(map(is_on_gpu, self._local_params())):
            check_capturable(groups, self.state, policy, self._log.tallies)
            result = run_step(route(groups, self.state, policy.backend), policy, peers)
            if isinstance(result.norm, Tensor):
                self._log.tallies.capture(result, policy)
        elif partitioning := partitioning_of(self):
            self._step_partitions(partitioning, policy)
        elif self._has_begun_in_backward:
            self._finish_step_in_backward(self._opened_step(), policy)
        else:
            self._step_and_record(policy)
        return loss

    @run_eagerly
    def step_in_backward(self) -> AbstractContextManager[None]:
        """Within the block, update each parameter when its gradient is ready, and free that.

        So the gradients never all exist at once. The weights get the bits of an ordinary step.
        Call :meth:`step` after the block, which counts the step, warns, and runs hooks and
        monitors. To accumulate gradients, wrap only the last micro-batch.

        Raises:
            RuntimeError: Before any write, with ``max_grad_norm``, ``nonfinite="skip_step"`` or
                ``"raise"``, an enabled GradScaler, DDP, FSDP1 or DeepSpeed. During the backward
                pass, if a gradient is accumulated twice. Any exception that leaves the block gets
                a note on which parameters were stepped.

        Example:
            >>> model = torch.nn.Linear(4, 1)
            >>> optimizer = BGEAdam(model.named_parameters(), spike_clip=2.0)
            >>> with optimizer.step_in_backward():
            ...     model(torch.ones(2, 4)).sum().backward()
            >>> optimizer.step()
            >>> model.weight.grad is None, round(optimizer.grad_norm, 3)
            (True, 4.472)
        """
        return BackwardHooks(self, self._begin_step_in_backward, self._opened_step)

    def _begin_step_in_backward(self) -> None:
        self._surroundings = self._surroundings or Surroundings()
        self._surroundings.check(self)
        if (step := self._open_step) and step.failure:
            # The user has given that step up, so the parameters that it did not reach miss it.
            self._close_step(step, self.param_groups, read_policy(self.param_groups))
        elif step:
            refuse_unclosed(step)
        self._has_begun_in_backward = True

    def _opened_step(self) -> OpenStep:
        self._open_step = self._open_step or OpenStep(self._observers)
        return self._open_step

    def _finish_step_in_backward(self, step: OpenStep, policy: Policy) -> None:
        groups = self.param_groups
        if again := [param for param in step.stepped.values() if param.grad is not None]:
            if not step.failure:
                step.failure = accumulated_twice(groups, again[0])
            raise UnusableError(accumulated_twice(groups, again[0]))
        with deferring_interrupts(STOP_SIGNALS):
            step.take(route(groups, self.state, policy.backend), policy)
            try:
                self._close_step(step, groups, policy)
            finally:
                self.zero_grad()  # A loop that steps in the backward pass does not call it.

    def _step_partitions(self, partitioning: Partitioning, policy: Policy) -> None:
        """DeepSpeed may call step() for each of its partitions. Together they are one step."""
        if not (handed := partitioning.handed_to(self)):
            return
        is_first, is_last = partitioning.place_of(handed)
        if is_first:
            self._drop_open_step()
        norm = None if is_first and is_last else partitioning.whole_norm()
        with deferring_interrupts(STOP_SIGNALS):
            step_partitions(step := self._opened_step(), handed, self.state, policy, norm)
            if is_last:
                self._close_step(step, partitioning.param_groups, policy)

    def _close_step(self, step: OpenStep, groups: Sequence[Group], policy: Policy) -> None:
        self._open_step, self._has_begun_in_backward = None, False
        observers = [observer for observer in step.observers if observer in self._observers]
        self._record(step.close(self._partition_peers), observers, groups, policy)
        if step.failure:
            warn(f"the step that has just been closed was incomplete: {step.failure}")

    def _drop_open_step(self) -> None:
        if self._open_step:
            self._open_step.is_closed = True
        self._open_step, self._has_begun_in_backward = None, False

    def _step_and_record(self, policy: Policy) -> None:
        """Ctrl-C leaves the step either undone, or done and counted."""
        groups, peers, log = self.param_groups, self._partition_peers, self._log
        observers = self._observers and [x for x in self._observers if x.wants_step()]
        batches = route(groups, self.state, policy.backend)
        if batches.only_kernels is not None and not (observers or peers):
            # Deferring signals would take as long as a small step, and this one can be finished.
            calls = log.calls
            try:
                log.record(run_step(batches, policy, None), groups, policy)
            except BaseException:
                if log.calls == calls and batches.only_kernels.is_updated():
                    log.record(run_step(batches, policy, None), groups, policy)
                raise
            return
        with deferring_interrupts(STOP_SIGNALS):
            result = run_step(batches, policy, peers, with_stats=bool(observers))
            self._record(result, observers, groups, policy)

    def _record(
        self,
        result: StepResult,
        observers: Sequence[Observer],
        groups: Sequence[Group],
        policy: Policy,
    ) -> None:
        try:
            for observer in observers:
                observer.see_step(observed(result))
        finally:
            self._log.record(result, groups, policy)

    @property
    def grad_norm(self) -> float | None:
        """The norm of all gradients at the last step, before any clipping. None before a step.

        Reading it waits for a GPU to finish that step.
        """
        return self._current_log().grad_norm

    def _current_log(self) -> StepLog:
        self._log.catch_up(self.param_groups)
        return self._log

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _local_params(self) -> list[Tensor]:
        return list(map(local, self._params()))

    def entropy_stats(self) -> EntropyStats:
        """Return min, max and mean entropy in each tensor's last ``max_entropy_history`` steps."""
        return entropy_in(self.state)

    def memory_usage(self) -> MemoryUsage:
        """Return the size of this rank's state, which the first step allocates."""
        return memory_of(self.state)

    def performance_stats(self) -> PerformanceStats:
        """Return the counts of steps and skips, and what the steps run on."""
        log, params = self._current_log(), self._local_params()
        backend = log.backend or self._expected_backend(params)
        uses_kernels = backend != "torch"
        kernels = "cuda" if params and all(map(is_on_gpu, params)) else instruction_set()
        return PerformanceStats(
            steps=log.steps,
            skips=log.skips.total,
            backend=backend,
            instruction_set=kernels if uses_kernels else None,
            threads=thread_count() if uses_kernels else torch.get_num_threads(),
        )

    def _expected_backend(self, params: list[Tensor]) -> str:
        is_forced = self.param_groups[0]["backend"] == "torch"
        names = {"torch" if is_forced or why_no_kernel(param) else "native" for param in params}
        return "mixed" if len(names) > 1 else next(iter(names), "native")

    def reset_state(self) -> None:
        """Forget moments, step counts, entropy history and counters. Settings stay."""
        self._log.leave_state_behind(self.param_groups)
        self._drop_open_step()
        self.state.clear()
        self._log = StepLog()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters, after checking its settings."""
        if isinstance(param_group, dict):
            # The defaults may be out of date: a checkpoint can have changed these.
            shared = self.param_groups[0] if self.param_groups else self.defaults
            for name in shared.keys() & Policy._fields:
                param_group.setdefault(name, shared[name])
            group = self.defaults | param_group
            if (rule := read_rule(group, len(self.param_groups))).is_muon:
                # torch.distributed.checkpoint loads only the keys that a group has.
                param_group.setdefault("momentum", rule.momentum)
            read_policy([*self.param_groups, group])
        super().add_param_group(param_group)
        try:
            check_muon_group(self.param_groups)
        except ValueError:
            self.param_groups.pop()
            raise
        self.param_groups[-1][checkpoints.VERSION_KEY] = checkpoints.FORMAT_VERSION
        if param_group["backend"] != "torch":
            check_gpus_of(param_group["params"])
        if not self._has_fsdp1_hooks and any(map(is_flattened_by_fsdp1, param_group["params"])):
            self._has_fsdp1_hooks = True
            fsdp1.attach(self)

    def state_dict(self) -> dict[str, Any]:
        """Return the state in a form that ``torch.load(weights_only=True)`` accepts.

        8-bit moments are given as bfloat16 copies, which hold the same values.
        """
        # As the first hook, it keeps the codes from all others.
        with self.register_state_dict_post_hook(checkpoints.decode_moments, prepend=True):
            return checkpoints.make_portable(super().state_dict(), self.defaults)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of state that BGEAdam or AdamW saved.

        Settings come from the checkpoint, except ``backend``, ``capturable``, ``state_bits`` and
        those that it lacks. Parameters are matched by name if both sides have the same names, and
        otherwise by position.

        Raises:
            FormatError: The state does not fit these parameters. Nothing was changed.
        """
        # Torch's loader would round and alias the state, so it gets the groups alone. As the
        # innermost hooks, these two see what users' hooks made, and finish before users' look.
        state: dict[Tensor, State] = {}

        def set_state_aside(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            groups, fitted = checkpoints.convert(saved, self.param_groups)
            state.update(fitted)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(set_state_aside),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(state), True),
        ):
            super().load_state_dict(state_dict)
        self._drop_open_step()
        self._log.leave_state_behind(self.param_groups)

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *describe_split(self.param_groups)])

    def __getstate__(self) -> dict[str, Any]:
        if self._has_process_group:
            warn("a copy of BGEAdam has no process_group: save its state_dict() instead")
        log = self._log
        log.catch_up(self.param_groups, may_raise=False)
        counters = (log.steps, log.grad_norm, log.skips.total, log.skips.consecutive)
        return super().__getstate__() | {"counters": counters}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "counters"})
        if "counters" not in state:  # A loader has called this, and not a copy or a pickle.
            for group in self.param_groups:
                checkpoints.adopt(group, self.defaults, self.state)
        else:
            self._log = StepLog()
            self._log.steps, self._log.grad_norm, *skips = state["counters"]
            self._log.skips = SkipLog(*skips)


def _preset(scaling: float, adaptation: float, history: int, **others: float) -> dict[str, Any]:
    return {
        "entropy_scaling": scaling,
        "beta1_adaptation": adaptation,
        "beta2_adaptation": adaptation,
        "max_entropy_history": history,
        **others,
    }


def add_observer(optimizer: BGEAdam, observer: Observer) -> None:
    """Let an observer share the optimizer's read of the gradients."""
    optimizer._observers += (observer,)


def has_stepped_in_backward(optimizer: Optimizer) -> bool:
    """Whether a backward pass frees gradients that the next ``step()`` will tell about."""
    return isinstance(optimizer, BGEAdam) and optimizer._has_begun_in_backward


def stages_of(optimizer: Optimizer | None) -> ProcessGroup | None:
    """Return the ``process_group`` that a BGEAdam was given."""
    if isinstance(optimizer, BGEAdam) and optimizer._has_process_group:
        return optimizer._partition_peers.group if optimizer._partition_peers else None
    return None


def remove_observer(optimizer: BGEAdam, observer: Observer) -> None:
    optimizer._observers = tuple(x for x in optimizer._observers if x is not observer)
