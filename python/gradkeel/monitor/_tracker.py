"""NormTracker: from rows of norms to alerts and health."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike

from gradkeel._errors import FormatError
from gradkeel.monitor._arrays import Columns, Floats
from gradkeel.monitor._names import describe_misfit, match_names
from gradkeel.monitor._results import Alert, MonitorResults
from gradkeel.monitor._state import load_engine, save_engine, upgraded
from gradkeel.monitor.rules.base import Settings
from gradkeel.monitor.rules.engine import RuleEngine


class NormTracker:
    """Applies the monitor's alert rules to gradient norms that you supply. It needs no model.

    Args:
        names: A unique name for each parameter, or for anything else whose norm you track.
        rules: The rules for gradient norms. ``"robust"`` uses medians of log norms, and does not
            depend on the gradients' scale. ``"classic"`` uses the mean and standard deviation of
            the raw norms.
        history: Gradient norms of an earlier run to initialize the thresholds from, with shape
            ``(steps, len(names))``.
        enable_adaptive_thresholds: If True, each parameter's thresholds follow its recent gradient
            norms. If False, ``vanishing_threshold`` and ``exploding_threshold`` apply to all
            parameters at all steps.
        vanishing_threshold: The fixed lower limit of a gradient norm. With adaptive thresholds,
            only the classic rules use it, as their starting value.
        exploding_threshold: The fixed upper limit of a gradient norm, used in the same way.
        stability_threshold: A parameter's ``is_stable`` is True when its ``stability_score`` is
            above this value.
        anomaly_threshold: A parameter's health is at least ``"warning"`` when its ``anomaly_score``
            is above this value.
        history_window_size: The number of recent steps that the thresholds are computed from,
            between 10 and 10,000.

    Example:
        >>> tracker = NormTracker(["a", "b"])
        >>> [alert for _ in range(50) for alert in tracker.update([1.0, 0.01])]
        []
        >>> (alert,) = tracker.update([1.0, 0.2])
        >>> alert.step, alert.kind, alert.layer
        (50, 'exploding', 'b')
        >>> print(alert.message)
        the gradient norm jumped to 0.2, 20 times its usual value (threshold: 0.05)
    """

    __module__ = "gradkeel"

    def __init__(
        self,
        names: Sequence[str],
        *,
        rules: Literal["robust", "classic"] = "robust",
        history: ArrayLike | None = None,
        enable_adaptive_thresholds: bool = True,
        vanishing_threshold: float = 1e-6,
        exploding_threshold: float = 10.0,
        stability_threshold: float = 0.8,
        anomaly_threshold: float = 0.7,
        history_window_size: int = 100,
    ) -> None:
        self.names = check_names(names)
        settings = Settings(
            rules,
            enable_adaptive_thresholds,
            vanishing_threshold,
            exploding_threshold,
            stability_threshold,
            anomaly_threshold,
            history_window_size,
        )
        self._engine = RuleEngine(self.names, settings)
        if history is not None:
            self._engine.start_from(to_norms(history, "history", 2, len(self.names)))

    def update(self, norms: ArrayLike) -> list[Alert]:
        """Add one step's gradient norms.

        Args:
            norms: One norm for each name, in the order of ``names``. Use None for a parameter that
                has no gradient.

        Returns:
            The alerts that start at this step.
        """
        row = to_norms(norms, "norms", 1, len(self.names))
        has_gradient, is_watched = np.ones((2, len(row)), dtype=bool)
        if np.isnan(row).any() and isinstance(norms, Sequence | np.ndarray):
            has_gradient[:] = [norm is not None for norm in norms]
        columns: Columns = {"norm": row, "has_gradient": has_gradient, "is_watched": is_watched}
        return self._engine.advance(self._engine.step + 1, time.time(), columns)

    def results(self) -> MonitorResults:
        """Return every parameter's statistics and health at the last step."""
        return self._engine.results()

    def state_dict(self) -> dict[str, Any]:
        """Return the tracker's state dict, which ``torch.load(weights_only=True)`` can load."""
        return save_engine(self._engine)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a state dict.

        Args:
            state: What :meth:`state_dict` returned.

        Raises:
            FormatError: The state dict is damaged, or was saved with other ``names``, ``rules`` or
                ``history_window_size``. The tracker is left unchanged.
        """
        state = upgraded(state)
        if (saved := match_names(state["names"], self.names)) != list(self.names):
            difference = describe_misfit(saved, self.names, ()) or "they are in another order"
            raise FormatError(f"the state dict is for other parameters: {difference}")
        self._engine = load_engine(state, self.names, self._engine.settings)


def to_norms(given: Any, name: str, dimensions: int, layers: int) -> Floats:
    """Return an argument as one step's norms, or with two dimensions as a row for each step."""
    if isinstance(given, torch.Tensor):
        given = given.detach().to("cpu", torch.float64).numpy()
    elif dimensions == 1 and isinstance(given, Sequence) and any(map(torch.is_tensor, given)):
        given = [norm.item() if torch.is_tensor(norm) else norm for norm in given]
    try:
        norms = np.array(given, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from None
    if norms.ndim != dimensions or norms.shape[-1] != layers:
        wanted = f"({layers},)" if dimensions == 1 else f"(steps, {layers})"
        raise ValueError(
            f"{name} must have shape {wanted}, a norm for each name; got {norms.shape}"
        )
    if ((norms < 0) & np.isfinite(norms)).any():
        raise ValueError(f"{name} cannot be negative; got {np.nanmin(norms)}")
    return norms


def check_names(names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(names, str):
        raise TypeError(f"names must be a list of names, not a string: pass [{names!r}]")
    checked = tuple(map(str, names))
    if not checked:
        raise ValueError("there are no parameters to track: pass at least one name")
    if len(set(checked)) < len(checked):
        repeated = next(name for index, name in enumerate(checked) if name in checked[:index])
        raise ValueError(f"names must be unique, but {repeated!r} is there twice")
    return checked
