"""The options that the command passes to the script's process and to its child processes."""

import os
from pathlib import Path

import msgspec

# startup/sitecustomize.py has this name too.
_VARIABLE = "GRADKEEL_RUN"


class Settings(msgspec.Struct, frozen=True):
    """The command's options.

    Attributes:
        started: The time at which the command started. An older log is from an earlier run.
    """

    log_dir: str
    stop_on: str | None
    keep_incidents: int
    activations: bool
    started: float

    def environment(self) -> dict[str, str]:
        """Return an environment in which any Python process that imports torch is monitored."""
        paths = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
        own = msgspec.json.encode(self).decode()
        return {**os.environ, _VARIABLE: own, "PYTHONPATH": os.pathsep.join(filter(None, paths))}

    @staticmethod
    def of_this_process() -> "Settings":
        return msgspec.json.decode(os.environ[_VARIABLE], type=Settings)
