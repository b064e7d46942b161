"""What the command tells the script's process, and any that this starts."""

import os
from pathlib import Path

import msgspec

# startup/sitecustomize.py has this name too.
_VARIABLE = "GRADKEEL_RUN"


class Settings(msgspec.Struct, frozen=True):
    """The command's options.

    Attributes:
        started: When the command did. A log that is older is from an earlier run.
    """

    log_dir: str
    stop_on: str | None
    keep_incidents: int
    activations: bool
    started: float

    def environment(self) -> dict[str, str]:
        """Return the variables under which any Python process that imports torch is watched."""
        paths = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
        own = msgspec.json.encode(self).decode()
        return {**os.environ, _VARIABLE: own, "PYTHONPATH": os.pathsep.join(filter(None, paths))}

    @staticmethod
    def of_this_process() -> "Settings":
        return msgspec.json.decode(os.environ[_VARIABLE], type=Settings)
