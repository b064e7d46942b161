"""Reading a run log, even one that is being written."""

import csv
import json
import math
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradkeel._errors import FormatError, reading_saved_data, warn
from gradkeel._files import PathLike, replacing
from gradkeel._results import Convertible, spell_nonfinite
from gradkeel._text import some_of
from gradkeel.monitor._arrays import Columns
from gradkeel.monitor._causes import KINDS
from gradkeel.monitor._results import (
    FIELDS,
    FIRST_FIELDS,
    MODULE_STATISTICS,
    STEP_SCALARS,
    Alert,
    Step,
    by_module,
    read_alert,
)
from gradkeel.monitor.incidents.files import CRASH, Incident, batch_paths
from gradkeel.monitor.log import format as log_format
from gradkeel.monitor.log.format import (
    ALERTS_FILE,
    COUNTS_FILE,
    HEADER_FILE,
    SCALARS_FILE,
    STEPS_FILE,
    Span,
)
from gradkeel.monitor.log.scalars import Scalars
from gradkeel.monitor.summary.overview import Overview
from gradkeel.monitor.summary.page import RunSummary

_BYTES_AT_A_TIME = 16 << 20
_AFTER_ALL_STEPS = np.iinfo(np.int64).max


class RunLog(Convertible):
    """Reads the log that a monitor wrote to its ``log_dir``, even while the run continues.

    The object covers the steps that had been written when it was created.

    ``log["norm"]``, like each name in ``fields``, gives a float32 array of shape ``(steps,
    parameters)``. ``log["loss"]``, like each name in ``scalars``, gives one value for each step. If
    a step was run again after a resume, only its last run appears. A field is NaN at steps that
    were written by a release that did not have that field.

    Args:
        log_dir: The folder that was given to the monitor.

    Attributes:
        names: The names of all parameters that the run has had, in column order. A parameter's norm
            is NaN at steps where it was frozen or absent.
        fields: The names of the statistics that are logged for each parameter.
        scalars: The names of the values that are logged once for a step, such as ``"loss"`` and
            ``"global_norm"``.
        steps: The number of each step.
        times: When each step was taken, in seconds since the epoch.
        alerts: All alerts, in order of step.
        notes: Messages about missing or damaged data, and about later runs that continued the log.

    Raises:
        FormatError: The folder has no log, or the log is unreadable, too large, or in a newer
            format.
    """

    __module__ = "gradkeel"

    fields = FIELDS

    @reading_saved_data()
    def __init__(self, log_dir: PathLike) -> None:
        self._folder = folder = Path(log_dir)
        log_format.check_sizes(folder)
        # In the reverse of a writer's order, so that each file covers those read before it.
        counts = log_format.read_counts(folder)
        alert_lines = log_format.bytes_of(folder / ALERTS_FILE)
        size = log_format.size_of(folder / STEPS_FILE)
        header = log_format.read_header(folder)
        self.names, self._spans = header.names, header.spans(size)
        self.notes: list[str] = []
        if header.is_damaged:
            self.notes.append(f"{HEADER_FILE} is damaged, so names and notes may be wrong.")
        if header.lost_counts or (header.has_checksum and not counts):
            self.notes.append(
                f"{COUNTS_FILE} was damaged or could not be written, so steps and alerts may be "
                "missing."
            )

        steps, times, is_repeat = self._scan(size, counts.rows if counts else 0)
        earliest_from = np.minimum.accumulate(np.append(steps, _AFTER_ALL_STEPS)[::-1])[::-1]
        self._is_kept = steps < earliest_from[1:]
        self.steps, self.times = steps[self._is_kept], times[self._is_kept]
        # Alerts and gaps give their row as it was when they were written.
        self._earliest_from = earliest_from[np.append(~is_repeat, True)]
        self.alerts = self._read_alerts(alert_lines, counts.alerts if counts else 0)
        self._read_scalars()
        self._note_gaps([*header.gaps, *filter(None, [counts and counts.gap])])
        uncounted = header.uncounted_rows if header.has_checksum else len(steps)
        self._note_jumps(self.steps[: np.count_nonzero(self._is_kept[:uncounted])])
        self._is_complete = not self.notes
        self.notes += [
            f"A new run began at step {step:,}, and continued the earlier run's step numbers."
            for row, step in header.restarts
            if step < self._replaced_from(row + 1)
        ]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_spans" not in state:  # The first release's logs had one kind of row.
            self._spans = [Span(0, len(self._is_kept), 0, FIRST_FIELDS, state["_type"])]
            self._is_complete = not self.notes
        if "_scalars" not in state:
            self._read_scalars()

    def _read_scalars(self) -> None:
        self._scalars = Scalars(self._folder / SCALARS_FILE, self.steps, self.times)
        self.scalars = tuple(dict.fromkeys([*STEP_SCALARS, *self._scalars.series]))
        # Scalars came in the same release as this field.
        is_due = np.repeat(["lr" in x.fields for x in self._spans], [x.rows for x in self._spans])
        if missing := np.count_nonzero(is_due[self._is_kept] & ~self._scalars.has_line):
            self.notes.append(
                f"In {SCALARS_FILE}, {missing:,} of {len(self.steps):,} steps are missing or "
                "damaged."
            )

    @property
    def incidents(self) -> list[Incident]:
        """The steps that ``keep_incidents`` saved, in order. Damaged files warn and are skipped."""
        found, problems = self._read_incidents()
        for problem in problems:
            warn(problem)
        return found

    def _read_incidents(self) -> tuple[list[Incident], list[str]]:
        found, problems = [], []
        for path in batch_paths(self._folder):
            try:
                found.append(Incident(path))
            except FormatError as error:
                problems.append(str(error))
        # A step that was run again after a resume is later in time, and keeps its incident only
        # if it has alerted again.
        alerted = {alert.step for alert in self.alerts}
        kept = [x for x in found if x.step in alerted or x.rank or not self._was_run_again(x.alert)]
        return sorted(kept, key=lambda incident: (incident.step, incident.rank)), problems

    def _was_run_again(self, alert: Alert) -> bool:
        return bool(((self.steps <= alert.step) & (self.times > alert.timestamp)).any())

    def __getitem__(self, field: str) -> NDArray[np.floating[Any]]:
        if field in self.scalars:
            return self._scalars.dense(field)
        if field not in FIELDS:
            known = ", ".join([*FIELDS, *STEP_SCALARS])
            raise KeyError(f"{field!r} is not a field or a scalar of the log, which has {known}")
        result = np.empty((len(self.steps), len(self.names)), np.float32)
        for index, (_, _, values) in enumerate(self._rows()):
            result[index] = values[FIELDS.index(field)]
        return result

    def __repr__(self) -> str:
        counts = (
            f"{len(self.steps):,} steps, {len(self.names):,} parameter tensors, "
            f"{len(self.alerts):,} alerts"
        )
        return f"<RunLog {str(self._folder)!r}: {counts}>"

    def to_csv(self, path: PathLike) -> None:
        """Write the log as CSV, with a line for each step and parameter.

        Modules with logged activations get lines too. Every line repeats its step's scalars. A name
        that a spreadsheet would read as a formula is prefixed with ``'``.

        Args:
            path: The file to write.
        """
        names = list(map(_as_text, self.names))
        own = [name for name in self.scalars if not name.startswith(MODULE_STATISTICS)]
        of_modules = MODULE_STATISTICS if len(own) < len(self.scalars) else ()
        with replacing(path) as file:
            writer = csv.writer(file)
            writer.writerow(("step", "time", "layer", *FIELDS, *own, *of_modules))
            for step, time, values, scalars in self._steps():
                shared = [f"{scalars.get(name, math.nan):.9g}" for name in own]
                blank = ["nan"] * len(of_modules)
                for name, row in zip(names, values.T.tolist(), strict=True):
                    writer.writerow((step, time, name, *(f"{x:.9g}" for x in row), *shared, *blank))
                for module, found in by_module(scalars).items():
                    row = [f"{found.get(name, math.nan):.9g}" for name in of_modules]
                    writer.writerow(
                        (step, time, _as_text(module), *["nan"] * len(FIELDS), *shared, *row)
                    )

    def to_dict(self) -> dict[str, Any]:
        """Return the whole log as plain data."""
        return self._head() | {"steps": list(self._records())}

    def _head(self) -> dict[str, Any]:
        alerts = [alert.to_dict() for alert in self.alerts]
        return {"names": self.names, "notes": self.notes, "alerts": alerts}

    def _records(self) -> Iterator[dict[str, Any]]:
        for step, time, values, scalars in self._steps():
            fields = dict(zip(FIELDS, values.tolist(), strict=True))
            yield {"step": step, "time": time} | fields | {"scalars": scalars}

    def _json_pieces(self) -> Iterator[str]:
        """The steps may not fit in memory."""
        yield f'{json.dumps(spell_nonfinite(self._head()))[:-1]}, "steps": ['
        for index, record in enumerate(self._records()):
            yield ("," if index else "") + "\n" + json.dumps(spell_nonfinite(record))
        yield "\n]}\n"

    def _steps(self) -> Iterator[tuple[int, float, NDArray[np.float32], dict[str, float]]]:
        for row, scalars in zip(self._rows(), self._scalars.by_step(), strict=True):
            yield *row, scalars

    def _rows(self) -> Iterator[tuple[int, float, NDArray[np.float32]]]:
        """Yield each step's number, time, and values by field and layer."""
        for start, fields, block in self._blocks():
            values = saved = block["values"]
            if fields != FIELDS or saved.shape[-1] < len(self.names):
                values = np.full((len(block), len(FIELDS), len(self.names)), np.nan, np.float32)
                for field in set(fields).intersection(FIELDS):
                    values[:, FIELDS.index(field), : saved.shape[-1]] = saved[
                        :, fields.index(field)
                    ]
            for index in np.flatnonzero(self._is_kept[start : start + len(block)]):
                yield int(block["step"][index]), float(block["time"][index]), values[index]

    def _blocks(self) -> Iterator[tuple[int, tuple[str, ...], NDArray[np.void]]]:
        """Yield the saved rows some at a time, with the first one's place and their fields."""
        size = max(_BYTES_AT_A_TIME // self._spans[-1].row_type.itemsize, 1)
        for span in self._spans:
            for start in range(0, span.rows, size):
                block = span.read(self._folder / STEPS_FILE, start, min(size, span.rows - start))
                yield span.first_row + start, span.fields, block

    def _scan(
        self, size: int, rows_due: int
    ) -> tuple[NDArray[np.int64], NDArray[np.float64], NDArray[np.bool_]]:
        """Return every row's step and time, and whether it is a copy of an earlier row.

        The step of a copy or of a damaged row comes after all others.
        """
        rows, torn_bytes = sum(span.rows for span in self._spans), size - self._spans[-1].end
        steps, times = np.empty(rows, np.int64), np.empty(rows)
        for start, _, block in self._blocks():
            raw = block.view(np.uint8).reshape(len(block), -1)
            is_intact = [log_format.is_intact(row.data) for row in raw]
            steps[start : start + len(block)] = np.where(is_intact, block["step"], _AFTER_ALL_STEPS)
            times[start : start + len(block)] = np.where(is_intact, block["time"], np.nan)
        if damaged := np.count_nonzero(steps == _AFTER_ALL_STEPS):
            self.notes.append(f"Skipped {damaged:,} of {rows:,} steps in {STEPS_FILE} as damaged.")
        if torn_bytes:
            self.notes.append(
                f"Skipped a partly written last step in {STEPS_FILE} ({torn_bytes:,} bytes)."
            )

        # A copied or moved row would pass for a resume, but a resume is later in time.
        order, is_repeat = np.lexsort((times, steps)), np.zeros(rows, bool)
        is_repeat[order[1:]] = (np.diff(steps[order]) == 0) & (np.diff(times[order]) == 0)
        steps[is_repeat], times[is_repeat] = _AFTER_ALL_STEPS, np.nan
        if repeats := int(np.count_nonzero(is_repeat)):
            self.notes.append(f"Skipped {repeats:,} of {rows:,} steps in {STEPS_FILE} as repeated.")
        is_usable = steps != _AFTER_ALL_STEPS
        if ((np.diff(steps[is_usable]) < 0) & (np.diff(times[is_usable]) < 0)).any():
            self.notes.append(f"Steps in {STEPS_FILE} are out of order, so some may be left out.")
        if (missing := rows_due - (rows - repeats) - bool(torn_bytes)) > 0:
            self.notes.append(f"{STEPS_FILE} is missing {missing:,} of {rows_due:,} steps.")
        return steps, times, is_repeat

    def _replaced_from(self, row: int) -> int:
        """Return the first step that was run again in this row or a later one."""
        return int(self._earliest_from[min(max(row, 0), len(self._earliest_from) - 1)])

    def _read_alerts(self, text: bytes, alerts_due: int) -> list[Alert]:
        *lines, tail = text.split(b"\n")
        lines = list(filter(bytes.strip, lines))
        distinct = dict.fromkeys(lines)
        alerts, damaged, known = [], 0, frozenset(self.names)
        for line in distinct:
            try:
                record = json.loads(line)
                alert, row = read_alert(record, known), int(record["row"])
                # With a checksum to vouch for it, an unknown kind is a later release's.
                is_garbled = alert.kind not in KINDS and "checksum" not in record
                if is_garbled or log_format.fails_checksum(record):
                    raise ValueError("the line has changed")
            except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
                damaged += 1
                continue
            if alert.step < self._replaced_from(row + 1):
                alerts.append(alert)
        for count, fault in ((damaged, "damaged"), (len(lines) - len(distinct), "repeated")):
            if count:
                self.notes.append(
                    f"Skipped {count:,} of {len(lines):,} lines in {ALERTS_FILE} as {fault}."
                )
        if is_torn := bool(tail.strip()):
            self.notes.append(f"Skipped a partly written last line in {ALERTS_FILE}.")
        if (missing := alerts_due - len(distinct) - is_torn) > 0:
            self.notes.append(f"{ALERTS_FILE} is missing {missing:,} of {alerts_due:,} alerts.")
        return sorted(alerts, key=lambda alert: alert.step)

    def _note_gaps(self, gaps: list[log_format.Gap]) -> None:
        for gap in dict.fromkeys(gaps):
            if (last := min(gap.last, self._replaced_from(gap.row) - 1)) >= gap.first:
                steps = min(gap.steps, last - gap.first + 1)
                self.notes.append(str(gap._replace(last=last, steps=steps)))

    def _note_jumps(self, steps: NDArray[np.int64]) -> None:
        """Early releases recorded no gaps, which show only as jumps in the step numbers."""
        strides = np.diff(steps)
        if len(strides) and len(jumps := np.flatnonzero(strides > strides.min())):
            missing = int((strides[jumps] // strides.min() - 1).sum())
            self.notes.append(
                f"The log lacks {missing:,} of its steps, the first after step {steps[jumps[0]]:,}."
                " They could not be written, or a GradScaler skipped them."
            )


def _as_text(name: str) -> str:
    return f"'{name}" if name.lstrip().startswith((*"=+-@",)) else name


def play_back(log: RunLog) -> Iterator[Step]:
    """Yield the steps as a monitor's listeners got them."""
    alerts = deque(log.alerts)
    for step, time, values, scalars in log._steps():
        due = []
        while alerts and (alerts[0].step <= step or step == log.steps[-1]):
            due.append(alerts.popleft())
        columns: Columns = dict(zip(FIELDS, values, strict=True))
        yield Step(step, time, log.names, columns, scalars, due)


def summarize_log(log: RunLog) -> RunSummary:
    overview = Overview(log.names)
    for step, _, values, scalars in log._steps():
        overview.add(step, values, scalars)
    incidents, problems = log._read_incidents()
    notes = [*log.notes, *(f"Skipped an incident: {problem}." for problem in problems)]
    if steps := dict.fromkeys(f"{x.step:,}" for x in incidents if x.micro_batches):
        saved = "The batches of steps {} were" if len(steps) > 1 else "The batch of step {} was"
        notes.append(
            f"{saved.format(some_of(list(steps)))} saved. To find the rows and the "
            "operation at fault, call gradkeel.RunLog(log_dir).incidents[0].replay(model, "
            "loss_fn), where loss_fn(model, batch) returns the loss."
        )
    if any(incident.rank for incident in incidents):
        notes.append("Each rank has saved its own batch, so replay all incidents of a step.")
    crashes = [incident.alert.message for incident in incidents if incident.alert.kind == CRASH]
    return RunSummary(overview, log.alerts, crashes + notes, log._is_complete and not crashes)
