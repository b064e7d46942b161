"""The BGEAdam class."""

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

    The entropy ``H`` of a gradient is high when its elements have similar magnitudes, and low when
    a few elements dominate. For each parameter ``p`` with ``n`` elements, gradient ``g`` and step
    count ``t``, a step computes::

        S = sum|g|                  if S < eps, p is not updated and t does not advance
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
        params: An iterable of parameters, of ``(name, parameter)`` pairs, or of dicts that define
            parameter groups. With names, warnings and errors name the parameter, and checkpoints
            are matched by name.
        lr: The learning rate.
        betas: The decay rates of the first and second moments, before entropy adjusts them.
        eps: Added to the denominator. A parameter whose ``sum|g|`` is below ``eps`` is not updated,
            unless ``entropy_weighting`` and ``adaptive_parameters`` are both False.
        weight_decay: The coefficient of decoupled weight decay, as in AdamW.
        entropy_mode: ``"centered"`` adjusts the betas only when the entropy departs from its
            running mean, and widens the clamp ranges above to include ``betas``. ``"absolute"``
            uses the entropy itself, which pins the betas at (0.99, 0.9) for all but tiny parameters
            and can make training diverge.
        entropy_scaling: How strongly an element that dominates its gradient is damped.
        beta1_adaptation: How much a higher entropy increases the first beta.
        beta2_adaptation: How much a higher entropy decreases the second beta.
        min_entropy: The lower bound of the entropy ``H``.
        bias_correction: Whether to apply Adam's bias correction. If False, ``c1 = c2 = 1``.
        entropy_weighting: Whether to damp dominant gradient elements. If False, ``w = g``.
        adaptive_parameters: Whether entropy adjusts the betas. If False, they are used as given.
        max_entropy_history: The number of recent steps that :meth:`entropy_stats` covers.
        max_grad_norm: Clip the total gradient norm of all parameter groups to this value, as
            ``clip_grad_norm_`` does, but without modifying ``.grad``. :attr:`grad_norm` gives the
            norm before clipping. None turns this clipping off.
        nonfinite: What to do when a gradient contains NaN or inf. ``"skip_tensor"`` skips that
            parameter and updates the others; with ``max_grad_norm``, it skips the whole step,
            because the total norm is not finite. ``"skip_step"`` skips the whole step. ``"raise"``
            raises :class:`NonFiniteGradientError` before anything is updated.
        maximize: Maximize the objective instead of minimizing it.
        backend: ``"auto"`` uses gradkeel's native CPU and CUDA kernels where it can, and torch
            operations elsewhere. ``"native"`` raises instead of falling back to torch operations.
            ``"torch"`` always uses torch operations.
        max_consecutive_skips: Raise :class:`NonFiniteGradientError` when this many steps in a row
            have found NaN or inf in a gradient. None means no limit.
        capturable: Allow ``step()`` to be captured in a CUDA graph, after a warm-up step.
        single_pass: Read each gradient once instead of twice, by taking ``S`` and ``H`` from the
            previous step and capping ``q`` at 1. A NaN or inf then skips only its own element. It
            has no effect with ``max_grad_norm``, ``spike_clip``, ``nonfinite="skip_step"`` or
            ``nonfinite="raise"``, which need the gradient's norm before the update.
        state_bits: The number of bits for each element of each moment: 32, 16 or 8. With 16 or 8,
            the moments and any 16-bit weights are rounded stochastically, in a reproducible way.
        spike_clip: Limit the norm of each parameter's gradient to this multiple of its usual norm,
            which is a running mean of that parameter's clipped norms. It must be above 1, such as
            2.0. The first 10 steps are not clipped. Unlike ``max_grad_norm``, it works with
            :meth:`step_in_backward`. None turns it off.
        update: ``"adam"`` for the rule above, or ``"muon"`` to update matrices along their
            orthogonalized momentum. It is usually set for one parameter group: see
            :meth:`with_muon`.
        momentum: The decay rate of Muon's momentum. Muon uses neither ``betas`` nor entropy.
        stacked: How Muon treats a parameter with more than two dimensions. True treats it as a
            stack of matrices, such as the experts of a mixture of experts. False treats it as
            convolution filters, and flattens each filter into a row. None decides from the shape.
        process_group: A process group whose ranks each optimize different parameters of the model,
            such as pipeline stages. The gradient norm and the decision to skip a step then cover
            all those ranks. Every rank in the group must call ``step()``.

    ``max_grad_norm``, ``nonfinite``, ``backend``, ``max_consecutive_skips``, ``capturable`` and
    ``process_group`` apply to the whole optimizer. All other options may differ between parameter
    groups.

    On CUDA, ``step()`` does not synchronize unless ``nonfinite="raise"``. A warning or an error may
    therefore refer to an earlier step.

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
                raise ValueError(
                    "BGEAdam cannot take a process_group inside ZeroRedundancyOptimizer: pass the "
                    "process group to ZeroRedundancyOptimizer instead"
                )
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
        """Create an optimizer that updates the weight matrices of hidden layers with Muon.

        Embeddings, the output head, normalization weights and biases are updated with BGE-Adam.
        Muon's update is the same as in ``torch.optim.Muon(adjust_lr_fn="match_rms_adamw")``, so
        both updates can share one learning rate and one weight decay. Print the optimizer to see
        which update each parameter gets.

        Args:
            model: The model. Apply ``fully_shard`` or tensor parallelism to it first.
            lr: The learning rate. The best value is often higher than for AdamW.
            override: Corrections to the automatic choice, as a dict from the name of a parameter or
                module to ``"muon"`` or ``"adam"``. In a name, ``*`` is a wildcard. If several
                entries match a parameter, the last entry wins.
            **settings: Other arguments of :class:`BGEAdam`.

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
        """Create an optimizer with a low learning rate, strong weight decay and gentle adaptation.

        The preset is ``lr=1e-4``, ``weight_decay=0.1``, ``entropy_scaling=0.05``,
        ``beta1_adaptation=0.02``, ``beta2_adaptation=0.02`` and ``max_entropy_history=50``. It does
        not turn on ``single_pass`` or change ``state_bits``.

        Args:
            params: The parameters or parameter groups, as for :class:`BGEAdam`.
            **overrides: Arguments of :class:`BGEAdam`, which take precedence over the preset.
        """
        return cls(params, **_preset(0.05, 0.02, 50, lr=1e-4, weight_decay=0.1) | overrides)

    @classmethod
    def for_vision(cls, params: ParamsT, **overrides: Any) -> Self:
        """Create an optimizer with moderate weight decay and stronger entropy adaptation.

        The preset is ``lr=2e-4``, ``weight_decay=0.05``, ``entropy_scaling=0.15``,
        ``beta1_adaptation=0.08``, ``beta2_adaptation=0.08`` and ``max_entropy_history=75``.

        Args:
            params: The parameters or parameter groups, as for :class:`BGEAdam`.
            **overrides: Arguments of :class:`BGEAdam`, which take precedence over the preset.
        """
        return cls(params, **_preset(0.15, 0.08, 75, lr=2e-4, weight_decay=0.05) | overrides)

    @classmethod
    def for_high_performance(cls, params: ParamsT, **overrides: Any) -> Self:
        """Create an optimizer with gentle entropy adaptation and a short entropy history.

        The preset is ``entropy_scaling=0.08``, ``beta1_adaptation=0.03``, ``beta2_adaptation=0.03``
        and ``max_entropy_history=32``. Despite the name, a step is no faster than with the
        defaults. For speed, see ``single_pass`` and ``state_bits``.

        Args:
            params: The parameters or parameter groups, as for :class:`BGEAdam`.
            **overrides: Arguments of :class:`BGEAdam`, which take precedence over the preset.
        """
        return cls(params, **_preset(0.08, 0.03, 32) | overrides)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...

    @run_eagerly
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Update every parameter that has a gradient.

        After a :meth:`step_in_backward` block, this method updates any parameters that still have a
        gradient, frees those gradients, and finishes the step.

        Args:
            closure: A function that evaluates the model again and returns the loss.

        Returns:
            The closure's result, or None without a closure.

        Raises:
            NonFiniteGradientError: A gradient contains NaN or inf, and either ``nonfinite="raise"``
                is set or ``max_consecutive_skips`` has been reached.
            RuntimeError: A parameter, its gradient or its optimizer state is unsupported or
                damaged. Nothing was updated. On CUDA, this error may refer to an earlier step,
                because ``step()`` does not synchronize.
            ValueError: A parameter group has an invalid hyperparameter. Nothing was updated.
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
        """Return a context manager in which ``backward()`` also updates the parameters.

        Each parameter is updated as soon as its gradient is ready, and the gradient is then freed,
        so the gradients never all exist at once. The weights are bit-identical to those of an
        ordinary step, except for rounding with Muon on a GPU or with ``backend="torch"``.

        Call :meth:`step` after the block. That call counts the step, gives any warnings, and runs
        step hooks and monitors. To accumulate gradients, wrap only the last micro-batch.

        If an exception leaves the block, it gets a note that lists the parameters already updated.

        Raises:
            RuntimeError: The optimizer is used with ``max_grad_norm``, ``nonfinite="skip_step"``,
                ``nonfinite="raise"``, an enabled GradScaler, DDP, FSDP1 or DeepSpeed. Nothing was
                updated. It is also raised during the backward pass if a parameter's gradient is
                accumulated twice.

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
            # The user abandoned that step, so the parameters that it did not reach skip it.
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
            warn(f"the optimizer step that just ended was incomplete: {step.failure}")

    def _drop_open_step(self) -> None:
        if self._open_step:
            self._open_step.is_closed = True
        self._open_step, self._has_begun_in_backward = None, False

    def _step_and_record(self, policy: Policy) -> None:
        """Take a step. After Ctrl-C, it has either changed nothing, or is complete and counted."""
        groups, peers, log = self.param_groups, self._partition_peers, self._log
        observers = self._observers and [x for x in self._observers if x.wants_step()]
        batches = route(groups, self.state, policy.backend)
        if batches.only_kernels is not None and not (observers or peers):
            # Deferring signals costs as much as a small step. Instead, a step that is interrupted
            # after the kernels have run is finished in the except clause.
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
        """The total L2 norm of all gradients at the last step, before any clipping.

        It is None before the first step. On CUDA, reading it synchronizes with the GPU.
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
        """Return the minimum, maximum and mean entropy of recent gradients.

        The statistics cover the last ``max_entropy_history`` steps of every parameter.
        """
        return entropy_in(self.state)

    def memory_usage(self) -> MemoryUsage:
        """Return the size of the optimizer state on this rank. It is 0 before the first step."""
        return memory_of(self.state)

    def performance_stats(self) -> PerformanceStats:
        """Return the numbers of steps and of skipped steps, and the back end in use.

        On CUDA, this method synchronizes with the GPU.
        """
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
        """Discard the moments, step counts, entropy history and counters, but keep the settings."""
        self._log.leave_state_behind(self.param_groups)
        self._drop_open_step()
        self.state.clear()
        self._log = StepLog()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group, after checking its settings.

        Args:
            param_group: A dict with the parameters under ``"params"``, and any settings that differ
                from the optimizer's defaults.

        Raises:
            ValueError: A setting is invalid, a setting that applies to the whole optimizer differs
                from the other groups, or a Muon group has a parameter that is not a matrix.
        """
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
        """Return the optimizer's state dict, which ``torch.load(weights_only=True)`` can load.

        8-bit moments are returned as bfloat16 copies that hold exactly the same values.
        """
        # This hook runs first, so that no other hook sees the 8-bit codes.
        with self.register_state_dict_post_hook(checkpoints.decode_moments, prepend=True):
            return checkpoints.make_portable(super().state_dict(), self.defaults)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict that BGEAdam or AdamW saved. Its tensors are copied.

        The settings come from the state dict, except for ``backend``, ``capturable``,
        ``state_bits`` and any setting that the state dict lacks. A parameter group that was given
        an ``update`` also keeps it. Parameters are matched by name if the state dict and this
        optimizer have the same parameter names, and otherwise by position.

        Args:
            state_dict: The result of ``state_dict()`` on a BGEAdam or an AdamW.

        Raises:
            FormatError: The state dict is damaged, or does not match this optimizer's parameters.
                Nothing was changed.
        """
        # Torch's loader would cast and alias the state, so it is given only the groups. These two
        # hooks are innermost: they run after the user's pre-hooks and before the user's post-hooks.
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
            warn(
                "a pickled or copied BGEAdam has no process_group, because a process group cannot "
                "be pickled. Save optimizer.state_dict() instead"
            )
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
    """Whether ``step_in_backward()`` has begun a step that ``step()`` has not yet finished."""
    return isinstance(optimizer, BGEAdam) and optimizer._has_begun_in_backward


def stages_of(optimizer: Optimizer | None) -> ProcessGroup | None:
    """Return the ``process_group`` that a BGEAdam was given."""
    if isinstance(optimizer, BGEAdam) and optimizer._has_process_group:
        return optimizer._partition_peers.group if optimizer._partition_peers else None
    return None


def remove_observer(optimizer: BGEAdam, observer: Observer) -> None:
    optimizer._observers = tuple(x for x in optimizer._observers if x is not observer)
