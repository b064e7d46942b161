"""The optimizer's public face."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradkeel._arguments import check_flag
from gradkeel._backends import (
    HISTORY_START,
    MOMENTS,
    SCALE_KEYS,
    State,
    check_gpus_of,
    check_isa,
    instruction_set,
    is_capturing,
    thread_count,
    why_no_kernel,
)
from gradkeel._compat.optimizers import run_eagerly, wrap_step
from gradkeel._compat.tensors import has_values
from gradkeel._compat.wrappers import (
    Peers,
    calling_zero_redundancy_optimizer,
    is_flattened_by_fsdp1,
)
from gradkeel._distributed import local
from gradkeel._dry_run import is_dry_run
from gradkeel._interrupts import STOP_SIGNALS, deferring_interrupts
from gradkeel._tensors import is_on_gpu
from gradkeel.optim import _checkpoint, _fsdp1
from gradkeel.optim._capture import check_capturable
from gradkeel.optim._driver import run_step
from gradkeel.optim._observers import Observer, observed_batches
from gradkeel.optim._reports import EntropyStats, MemoryUsage, PerformanceStats
from gradkeel.optim._router import route
from gradkeel.optim._settings import SETTINGS, Policy, read_policy, read_rule
from gradkeel.optim._skips import SkipLog
from gradkeel.optim._step_log import StepLog

if TYPE_CHECKING:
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

    ``max_grad_norm``, ``nonfinite``, ``backend``, ``max_consecutive_skips`` and ``capturable`` hold
    for the whole optimizer. All other options may differ between groups.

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
    _has_fsdp1_hooks = False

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
    ) -> None:
        given = {name: value for name, value in locals().items() if name in SETTINGS}
        defaults = _checkpoint.without_new_defaults(given)
        if check_flag("capturable", capturable):  # Like a new setting, it adds a key only if on.
            defaults["capturable"] = True
        check_isa()
        read_rule(defaults)
        read_policy([defaults])
        super().__init__(params, defaults)
        self._log = StepLog()
        if caller := calling_zero_redundancy_optimizer():
            wrapper, self._partition_peers = caller
            wrapper.register_load_state_dict_pre_hook(_checkpoint.keep_own_width)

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
        else:
            self._step_and_record(policy)
        return loss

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
            try:
                for observer in observers:
                    observer.see_step(observed_batches(result))
            finally:
                log.record(result, groups, policy)

    @property
    def grad_norm(self) -> float | None:
        """The norm of all gradients at the last step, before any clipping. None before a step.

        Reading it waits for a GPU to finish that step.
        """
        return self._current_log().grad_norm

    def _current_log(self) -> StepLog:
        self._log.catch_up(self.param_groups)
        return self._log

    def _local_params(self) -> list[Tensor]:
        return [local(param) for group in self.param_groups for param in group["params"]]

    def entropy_stats(self) -> EntropyStats:
        """Return min, max and mean entropy in each tensor's last ``max_entropy_history`` steps."""
        scalars = [state.get("entropy_state") for state in self.state.values()]
        rings = [s[HISTORY_START:].cpu() for s in scalars if s is not None and has_values(s)]
        entropies = [value for ring in rings for value in ring.tolist() if value >= 0]
        if not entropies:
            return EntropyStats(None, None, None)
        return EntropyStats(min(entropies), max(entropies), sum(entropies) / len(entropies))

    def memory_usage(self) -> MemoryUsage:
        """Return the size of this rank's state, which the first step allocates."""
        states = {param: state for param, state in self.state.items() if state}
        entries = [item for state in states.values() for item in state.items()]
        moment_keys = {*MOMENTS, *SCALE_KEYS.values()}
        return MemoryUsage(
            tensors=len(states),
            parameters=sum(local(param).numel() for param in states),
            moment_bytes=sum(local(value).nbytes for key, value in entries if key in moment_keys),
            total_bytes=sum(
                local(value).nbytes for _, value in entries if isinstance(value, Tensor)
            ),
        )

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
            read_rule(group, len(self.param_groups))
            read_policy([*self.param_groups, group])
        super().add_param_group(param_group)
        self.param_groups[-1][_checkpoint.VERSION_KEY] = _checkpoint.FORMAT_VERSION
        if param_group["backend"] != "torch":
            check_gpus_of(param_group["params"])
        if not self._has_fsdp1_hooks and any(map(is_flattened_by_fsdp1, param_group["params"])):
            self._has_fsdp1_hooks = True
            _fsdp1.attach(self)

    def state_dict(self) -> dict[str, Any]:
        """Return the state in a form that ``torch.load(weights_only=True)`` accepts.

        8-bit moments are given as bfloat16 copies, which hold the same values.
        """
        # As the first hook, it keeps the codes from all others.
        with self.register_state_dict_post_hook(_checkpoint.decode_moments, prepend=True):
            return _checkpoint.make_portable(super().state_dict(), self.defaults)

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
            groups, fitted = _checkpoint.convert(saved, self.param_groups)
            state.update(fitted)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(set_state_aside),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(state), True),
        ):
            super().load_state_dict(state_dict)
        self._log.leave_state_behind(self.param_groups)

    def __getstate__(self) -> dict[str, Any]:
        log = self._log
        log.catch_up(self.param_groups, may_raise=False)
        counters = (log.steps, log.grad_norm, log.skips.total, log.skips.consecutive)
        return super().__getstate__() | {"counters": counters}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "counters"})
        if "counters" not in state:  # A loader has called this, and not a copy or a pickle.
            for group in self.param_groups:
                _checkpoint.adopt(group, self.defaults, self.state)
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


def remove_observer(optimizer: BGEAdam, observer: Observer) -> None:
    optimizer._observers = tuple(x for x in optimizer._observers if x is not observer)
