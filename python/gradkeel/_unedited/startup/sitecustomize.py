"""Python runs this at its start under ``gradkeel run``, which puts this folder on PYTHONPATH.

It waits for the script's own import of torch, since a script may set OMP_NUM_THREADS or
CUDA_VISIBLE_DEVICES before that.
"""

import atexit
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_TOP_PROCESS = "GRADKEEL_RUN_PROCESS"


class _AfterImport:
    """An import finder that starts the monitoring as soon as torch has been imported."""

    is_started = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        # If gradkeel is what imports torch, wait until gradkeel's own import has finished.
        is_last = name == "gradkeel" or (name == "torch" and "gradkeel" not in sys.modules)
        if self.is_started or not is_last:
            return None
        others = (x for x in sys.meta_path if x is not self and hasattr(x, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if spec and (loader := spec.loader):
            execute = loader.exec_module

            def execute_and_start(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                self._start()

            loader.exec_module = execute_and_start  # type: ignore[method-assign]
        return spec

    def _start(self) -> None:
        if self.is_started:
            return
        self.is_started = True
        try:
            from gradkeel._unedited import watch_this_process

            watch_this_process(_is_top_process())
        except Exception as error:
            _say(f"this process is not monitored, because of {type(error).__name__}: {error}")

    def tell_if_unused(self) -> None:
        if not self.is_started and _is_top_process():
            _say("this process did not import torch, so nothing in it was monitored")


def _is_top_process() -> bool:
    return os.environ.setdefault(_TOP_PROCESS, str(os.getpid())) == str(os.getpid())


def _say(text: str) -> None:
    print(f"gradkeel: {text}.", file=sys.stderr)


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [place for place in sys.path if place != here]
    if (spec := PathFinder.find_spec(__name__)) and spec.loader:
        from importlib.util import module_from_spec

        sys.modules[__name__] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if "GRADKEEL_RUN" in os.environ:
    _is_top_process()
    sys.meta_path.insert(0, _finder := _AfterImport())
    atexit.register(_finder.tell_if_unused)
_run_the_hidden_sitecustomize()
