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
    """The monitor's rules alone, for gradient norms from anywhere.

    Args:
        names: One for each layer.
        rules: ``"robust"``, which is free of scale, or ``"classic"``.
        history: Norms of an earlier run to start the thresholds from, with a row for each step.
        enable_adaptive_thresholds: Off, the next two hold for all layers and steps.
        vanishing_threshold: The fixed lower limit of a norm; the classic rules start from it.
        exploding_threshold: Likewise, the upper limit.
        stability_threshold: ``is_stable`` means a stability score above this.
        anomaly_threshold: An anomaly score above this makes a layer's health a warning.
        history_window_size: How many steps the thresholds go by.

    Example:
        >>> tracker = NormTracker(["a", "b"])
        >>> [alert for _ in range(50) for alert in tracker.update([1.0, 0.01])]
        []
        >>> print(*tracker.update([1.0, 0.2]))
        step 50: exploding in b: the norm jumped to 0.2, 20 times its usual value and past 0.05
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
        """Take one step's norms, in the order of ``names``. Return the alerts that start with it.

        None stands for a layer that has no gradient.
        """
        row = to_norms(norms, "norms", 1, len(self.names))
        has_gradient, is_watched = np.ones((2, len(row)), dtype=bool)
        if np.isnan(row).any() and isinstance(norms, Sequence | np.ndarray):
            has_gradient[:] = [norm is not None for norm in norms]
        columns: Columns = {"norm": row, "has_gradient": has_gradient, "is_watched": is_watched}
        return self._engine.advance(self._engine.step + 1, time.time(), columns)

    def results(self) -> MonitorResults:
        """Return every layer's statistics and health at the last step."""
        return self._engine.results()

    def state_dict(self) -> dict[str, Any]:
        """Return the state in a form that ``torch.load(weights_only=True)`` accepts."""
        return save_engine(self._engine)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on from ``state_dict()`` of the same layers, rules and window size.

        Raises:
            FormatError: The state does not fit. Nothing was changed.
        """
        state = upgraded(state)
        if (saved := match_names(state["names"], self.names)) != list(self.names):
            difference = describe_misfit(saved, self.names, ()) or "they are in another order"
            raise FormatError(f"the state is for other layers: {difference}")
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
        raise ValueError(f"{name} must have shape {wanted}, as names does; got {norms.shape}")
    if ((norms < 0) & np.isfinite(norms)).any():
        raise ValueError(f"{name} cannot be negative; got {np.nanmin(norms)}")
    return norms


def check_names(names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(names, str):
        raise TypeError(f"names must be a list of names, not one: pass [{names!r}]")
    checked = tuple(map(str, names))
    if not checked:
        raise ValueError("there are no layers to track")
    if len(set(checked)) < len(checked):
        repeated = next(name for index, name in enumerate(checked) if name in checked[:index])
        raise ValueError(f"names must differ, but {repeated!r} is there twice")
    return checked
