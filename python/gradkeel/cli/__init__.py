"""The ``gradkeel`` command."""

from gradkeel.cli._main import main

__all__ = ["main"]
