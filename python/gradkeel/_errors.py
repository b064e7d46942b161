"""The library's own exceptions and warnings, and helpers that convert other exceptions."""

import contextlib
import importlib
import inspect
import os
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch

SEE_LOSS_DEBUGGER = (
    "To find the loss term, operation and source line that produced the NaN or inf, use "
    "gradkeel.LossDebugger"
)
_NOT_THE_USER = ("gradkeel", "torch", "contextlib")


class GradkeelWarning(UserWarning):
    """The category of every warning that gradkeel gives."""

    __module__ = "gradkeel"


class GradkeelError(Exception):
    """The base class of gradkeel's own exceptions.

    An invalid argument raises a plain ``TypeError`` or ``ValueError`` instead.
    """

    __module__ = "gradkeel"


class FormatError(GradkeelError, ValueError):
    """A saved file or state dict cannot be read or written.

    The data is damaged, is too large, was written by a newer gradkeel, or does not match the object
    that is loading it.
    """

    __module__ = "gradkeel"


class UnusableError(GradkeelError, RuntimeError):
    """An object cannot do what was asked in its current state or configuration."""


class NonFiniteGradientError(GradkeelError, RuntimeError):
    """A gradient contains NaN or inf, and the step may not be skipped.

    :class:`~gradkeel.BGEAdam` raises this error with ``nonfinite="raise"``, and after
    ``max_consecutive_skips`` steps in a row have met such a gradient.

    Attributes:
        report: The diagnosis, if a :class:`~gradkeel.LossDebugger` raised the error. Otherwise
            None.
    """

    __module__ = "gradkeel"

    report: Any = None


def warn(message: str) -> None:
    """Warn at the user's line, however many of torch's wrappers lie between."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in _NOT_THE_USER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, GradkeelWarning, stacklevel=level)


@contextlib.contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Add the ``pip install`` command to the message if an import in the block fails."""
    try:
        yield
    except ImportError as error:
        command = f'pip install "gradkeel[{extra}]"'
        raise ImportError(f"{error}. This part of gradkeel needs: {command}") from error


@contextlib.contextmanager
def reading_saved_data(*, is_unchecked: bool = False) -> Iterator[None]:
    """Turn a ValueError raised in the block into a FormatError.

    Args:
        is_unchecked: Whether any part of the data may have any type, as in a state dict. If so,
            TypeError, LookupError and OverflowError become a FormatError too.
    """
    try:
        yield
    except ValueError as error:
        raise FormatError(str(error)) from None
    except (TypeError, LookupError, OverflowError) as error:
        if not is_unchecked:
            raise
        raise FormatError(f"the state dict is damaged: {error}") from error


def explained(error: BaseException) -> str:
    """Describe an error in the user's code, with its innermost line."""
    ours = (*torch.__path__, os.path.dirname(__file__), "<", *importlib.__path__)
    frames = traceback.extract_tb(error.__traceback__)
    places = [f" at {x.filename}:{x.lineno}" for x in frames if not x.filename.startswith(ours)]
    return f"failed{''.join(places[-1:])} with {type(error).__name__}: {error}"
