"""Noticing that a model has gained, lost or replaced a module or a parameter."""

from torch import nn


class ModuleStructure:
    """Walking a model is slow. Each module's own dictionaries show a change in a fraction of that.

    Attributes:
        parameter_views: Live views of the parameters of each module that had some.
    """

    def __init__(self, model: nn.Module) -> None:
        # TorchScript's are not dicts, and cannot change.
        modules = [x for x in model.modules() if isinstance(x._parameters, dict)]
        self.parameter_views = [x._parameters.values() for x in modules if x._parameters]
        self._children = [x._modules for x in modules if x._modules]
        self._children_before = [children.copy() for children in self._children]
        self._empty_dicts = [x for m in modules for x in (m._parameters, m._modules) if not x]

    def has_changed(self) -> bool:
        """Whether anything has changed that ``parameter_views`` would not show."""
        return self._children != self._children_before or any(self._empty_dicts)
