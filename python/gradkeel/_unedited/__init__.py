"""Monitoring a script that knows nothing of gradkeel, for ``gradkeel run``."""

from gradkeel._unedited.session import watch_this_process as watch_this_process
from gradkeel._unedited.settings import Settings as Settings

__all__: list[str] = []
