"""The library's own exceptions and warnings."""

import inspect
import warnings


class GradkeelWarning(UserWarning):
    """The category of every warning that gradkeel gives."""

    __module__ = "gradkeel"


class NonFiniteGradientError(RuntimeError):
    """A gradient holds NaN or inf, and skipping it is not, or no longer, allowed."""

    __module__ = "gradkeel"


def warn(message: str) -> None:
    """Warn at the user's line, however many of torch's wrappers lie between."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("gradkeel", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, GradkeelWarning, stacklevel=level)
