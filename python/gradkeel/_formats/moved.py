"""Private names that pickles and saved reproducers import, and where they are now."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

# For each module that is gone, its names as "module:name" within gradkeel.
_MOVED: dict[str, dict[str, str]] = {
    # The auditor.
    "gradkeel.audit._auditor": {"GradientAuditor": "audit:GradientAuditor"},
    "gradkeel.audit._model_results": {x: f"audit:{x}" for x in ("ModelAudit", "ModelFinding")},
    "gradkeel.audit._registry": {"Operation": "audit._catalogs.operations:Operation"},
    "gradkeel.audit._report": {"AuditReport": "audit:AuditReport"},
    "gradkeel.audit._spelling": {"recall": "audit._function.source_code:recall"},
    #
    # The graph analyzer.
    "gradkeel.graph._data_flow": {
        x: f"graph._analysis.data_flow:{x}" for x in ("DataFlow", "Lifetime", "SharedBuffer")
    },
    "gradkeel.graph._flops": {"Flops": "graph._analysis.flops:Flops"},
    "gradkeel.graph._growth": {x: f"graph._capture.growth:{x}" for x in ("Growth", "PowerLaw")},
    "gradkeel.graph._memory": {"Memory": "graph._analysis.memory:Memory"},
    "gradkeel.graph._paths": {
        x: f"graph._analysis.bottlenecks:{x}" for x in ("Bottlenecks", "Branches")
    },
    "gradkeel.graph._statistics": {"Statistics": "graph._analysis.statistics:Statistics"},
    #
    # The loss debugger.
    "gradkeel.losses._results": {
        name: f"losses:{name}" for name in ("Fault", "LogEntry", "LossReport", "TermHealth")
    },
    #
    # The monitor.
    #
}


class _OldModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _MOVED:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        for name, place in _MOVED[module.__name__].items():
            setattr(module, name, _find(place))


def _find(place: str) -> Any:
    module, _, name = place.partition(":")
    return getattr(importlib.import_module(f"gradkeel.{module}"), name)


def serve_old_names() -> None:
    """Let the modules that have moved be imported under their old names."""
    sys.meta_path.append(_OldModules())
