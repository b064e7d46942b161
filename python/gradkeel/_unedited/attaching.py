"""Making the monitor for an optimizer that the script has begun to use."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from gradkeel._unedited.models import model_of, optimizers_of, params_of
from gradkeel._unedited.settings import Settings
from gradkeel._unedited.telling import own_rank, say
from gradkeel.monitor import (
    Alert,
    GradientMonitor,
    OfOptimizer,
    Watcher,
    make_way,
    watcher_of,
    written_since,
)


def attach(
    optimizer: Optimizer,
    number: int,
    settings: Settings,
    scaler: GradScaler | None,
    on_alert: Callable[[bool, Alert], None],
) -> Watcher:
    """Create a monitor for the optimizer, announce it, and return its Watcher.

    ``number`` counts the process's optimizers from 1. The first argument of ``on_alert`` says
    whether this rank writes the log.
    """
    model, own = model_of(optimizer), params_of(optimizer)
    others = [x for x in model.parameters() if x.requires_grad and id(x) not in own]
    monitor = GradientMonitor(
        model,
        optimizer,
        log_dir=_choose_folder(settings, number),
        # If other optimizers train parts of the model, watch only this one's parameters. Otherwise
        # watch all of them, so that a parameter that is in no optimizer gets an alert.
        name_filter=cast(Any, OfOptimizer(optimizer, None)) if optimizers_of(others) else None,
        on_alert=lambda alert: on_alert(outputs.is_writer, alert),
        scaler=scaler,
        activations=settings.activations,
        keep_incidents=settings.keep_incidents,
    )
    watcher = watcher_of(monitor)
    outputs = watcher.outputs
    outputs.uses_logging = False  # The script's logging handlers may write to its stdout.
    if outputs.is_writer:
        count = sum(param.requires_grad for param in own.values())
        what = f"{count:,} trainable parameter tensor{'' if count == 1 else 's'}"
        say(f"monitoring {type(optimizer).__name__} with {what}. The log is in {outputs.log_dir}.")
        if settings.keep_incidents and number == 1:
            say(
                f"up to {settings.keep_incidents} batches that cause a critical alert will be "
                "saved there. To keep your data off the disk, pass --keep-incidents 0."
            )
    return watcher


def _choose_folder(settings: Settings, first_number: int) -> Path:
    """Return the folder for an optimizer's log.

    The first optimizer gets log_dir itself, unless another process of this run already writes
    there.
    """
    root = Path(settings.log_dir)
    folders = (root if n == 1 else root / f"optimizer-{n}" for n in itertools.count(first_number))
    if own_rank():
        return next(folders)
    folder = next(each for each in folders if not written_since(each, settings.started))
    if aside := make_way(folder):
        say(f"{folder} held the log of an earlier run. That log was moved to {aside}.")
    return folder
