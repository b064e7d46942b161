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
    """``number`` counts the process's optimizers from 1. ``on_alert`` is told if this rank logs."""
    model, own = model_of(optimizer), params_of(optimizer)
    others = [x for x in model.parameters() if x.requires_grad and id(x) not in own]
    monitor = GradientMonitor(
        model,
        optimizer,
        log_dir=_choose_folder(settings, number),
        # What no optimizer has is watched too, and gets its alert.
        name_filter=cast(Any, OfOptimizer(optimizer, None)) if optimizers_of(others) else None,
        on_alert=lambda alert: on_alert(outputs.is_writer, alert),
        scaler=scaler,
        activations=settings.activations,
        keep_incidents=settings.keep_incidents,
    )
    watcher = watcher_of(monitor)
    outputs = watcher.outputs
    outputs.uses_logging = False  # The script's own handlers may write to its output.
    if outputs.is_writer:
        what = f"{len(monitor.names):,} layers under {type(optimizer).__name__}"
        say(f"watching {what}, with a log in {outputs.log_dir}.")
        if settings.keep_incidents and number == 1:
            say(
                f"up to {settings.keep_incidents} batches with a critical alert will be saved "
                "there. To keep your data off the disk, pass --keep-incidents 0."
            )
    return watcher


def _choose_folder(settings: Settings, first_number: int) -> Path:
    """The first optimizer gets log_dir itself, unless another process of this run has it."""
    root = Path(settings.log_dir)
    folders = (root if n == 1 else root / f"optimizer-{n}" for n in itertools.count(first_number))
    if own_rank():
        return next(folders)
    folder = next(each for each in folders if not written_since(each, settings.started))
    if aside := make_way(folder):
        say(f"{folder} had the log of an earlier run, which is now in {aside}.")
    return folder
