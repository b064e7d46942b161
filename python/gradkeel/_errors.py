"""The library's own exceptions and warnings, and how others' become them."""

import contextlib
import importlib
import inspect
import os
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch

SEE_LOSS_DEBUGGER = "gradkeel.LossDebugger names the loss term, the operation and the line"
_NOT_THE_USER = ("gradkeel", "torch", "contextlib")


class GradkeelWarning(UserWarning):
    """The category of every warning that gradkeel gives."""

    __module__ = "gradkeel"


class GradkeelError(Exception):
    """The base of gradkeel's own errors. A bad argument is a plain TypeError or ValueError."""

    __module__ = "gradkeel"


class FormatError(GradkeelError, ValueError):
    """Saved data is damaged, too new, too large, or was made for something else."""

    __module__ = "gradkeel"


class UnusableError(GradkeelError, RuntimeError):
    """An object is in no state to do what is asked of it."""


class NonFiniteGradientError(GradkeelError, RuntimeError):
    """A gradient holds NaN or inf, and skipping it is not, or no longer, allowed.

    Attributes:
        report: The diagnosis, if a :class:`~gradkeel.LossDebugger` raised the error.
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
    """Give the install command if an import in the block fails."""
    try:
        yield
    except ImportError as error:
        command = f'pip install "gradkeel[{extra}]"'
        raise ImportError(f"{error}. This part of gradkeel needs: {command}") from error


@contextlib.contextmanager
def reading_saved_data(*, is_unchecked: bool = False) -> Iterator[None]:
    """Whatever the block finds wrong with a value is wrong with the data.

    A state dict ``is_unchecked``: any part of it may be of any type.
    """
    try:
        yield
    except ValueError as error:
        raise FormatError(str(error)) from None
    except (TypeError, LookupError, OverflowError) as error:
        if not is_unchecked:
            raise
        raise FormatError(f"the state is damaged: {error}") from error


def explained(error: BaseException) -> str:
    """Describe an error in the user's code, with its innermost line."""
    ours = (*torch.__path__, os.path.dirname(__file__), "<", *importlib.__path__)
    frames = traceback.extract_tb(error.__traceback__)
    places = [f" at {x.filename}:{x.lineno}" for x in frames if not x.filename.startswith(ours)]
    return f"failed{''.join(places[-1:])} with {type(error).__name__}: {error}"
