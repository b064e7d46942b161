"""BGEAdam, the gradient monitor and the loss debugger in the transformers Trainer."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from gradkeel._arguments import check_flag
from gradkeel.integrations._trainer_muon import MuonBGEAdam
from gradkeel.optim import BGEAdam

if TYPE_CHECKING:
    from transformers import TrainingArguments

    from gradkeel.integrations._trainer_callback import MonitorCallback
    from gradkeel.integrations._trainer_probe import LossDebuggerCallback

__all__ = ["LossDebuggerCallback", "MonitorCallback", "bge_adam"]

# The callbacks are imported lazily: they need transformers, and bge_adam() does not.
_CALLBACKS = {"MonitorCallback": "_trainer_callback", "LossDebuggerCallback": "_trainer_probe"}


def __getattr__(name: str) -> Any:
    if name not in _CALLBACKS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__package__}.{_CALLBACKS[name]}"), name)


def _after_refresh(method: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(keywords: _LiveKeywords, *arguments: Any) -> Any:
        keywords.refresh()
        return method(keywords, *arguments)

    return wrapper


class _LiveKeywords(dict[str, Any]):
    """BGEAdam's keywords, which follow the Trainer's arguments unless the user has set them.

    A hyperparameter search changes the arguments in place before each trial.
    """

    def __init__(self, args: TrainingArguments, settings: dict[str, Any]) -> None:
        self._args = args
        self._following = {k: v for k, v in _keywords_of(args).items() if k not in settings}
        super().__init__(self._following | settings)

    def refresh(self) -> None:
        for name, value in _keywords_of(self._args).items():
            if name in self._following and super().get(name) == self._following[name]:
                self[name] = self._following[name] = value

    # Python unpacks a dict without calling __getitem__, unless its class has __iter__ too.
    __getitem__, __iter__ = _after_refresh(dict.__getitem__), _after_refresh(dict.__iter__)
    get, __repr__ = _after_refresh(dict.get), _after_refresh(dict.__repr__)
    items, values = _after_refresh(dict.items), _after_refresh(dict.values)


def _keywords_of(args: TrainingArguments) -> dict[str, Any]:
    return {
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
        "weight_decay": args.weight_decay,
    }


def bge_adam(
    args: TrainingArguments,
    *,
    muon: bool | Mapping[str, str] = False,
    step_in_backward: bool = False,
    **settings: Any,
) -> tuple[type[BGEAdam], dict[str, Any]]:
    """Return the value for ``Trainer(optimizer_cls_and_kwargs=...)`` that trains with BGEAdam.

    The Trainer does not pass its learning rate, betas and epsilon to an optimizer that is given
    this way, so they are read from ``args`` each time the Trainer creates the optimizer. The
    Trainer still schedules the learning rate, clips the gradients, and sets each parameter group's
    weight decay.

    Args:
        args: The same TrainingArguments that you pass to the Trainer.
        muon: If True, update the hidden weight matrices with Muon, as
            :meth:`~gradkeel.BGEAdam.with_muon` does. A dict also turns Muon on, and is used as that
            method's ``override`` argument.
        step_in_backward: If True, run the last backward pass of each step inside
            :meth:`~gradkeel.BGEAdam.step_in_backward`, to save gradient memory. This requires
            ``max_grad_norm=0`` in ``args``.
        **settings: Further keyword arguments for :class:`~gradkeel.BGEAdam`. Set ``weight_decay``
            in ``args``, not here.

    Returns:
        The optimizer class and a dict of its keyword arguments.
    """
    if "weight_decay" in settings:
        raise ValueError(
            "the Trainer would override weight_decay: set it in TrainingArguments instead"
        )
    if has_muon := isinstance(muon, Mapping) or check_flag("muon", muon):
        settings.setdefault("override", muon if isinstance(muon, Mapping) else None)
    kind = MuonBGEAdam if has_muon else BGEAdam
    if check_flag("step_in_backward", step_in_backward):
        from gradkeel.integrations import _trainer_in_backward as in_backward

        in_backward.refuse_clipping(args)
        kind = in_backward.InBackwardMuonBGEAdam if has_muon else in_backward.InBackwardBGEAdam
    return kind, _LiveKeywords(args, settings)
