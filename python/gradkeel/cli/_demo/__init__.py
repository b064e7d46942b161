"""``gradkeel demo``: race fused AdamW, plant two faults, find them, and write one report."""

import argparse
import json
import math
import re
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from gradkeel._results import spell_nonfinite
from gradkeel._text import text_table, wrapped
from gradkeel.audit import AuditReport, GradientAuditor, audit_model
from gradkeel.cli._arguments import (
    Terminal,
    add_html,
    add_json,
    check_outputs,
    text_writer,
    whole_number,
)
from gradkeel.cli._demo import faults, speed
from gradkeel.cli._demo.char_model import MIN_CHARACTERS, CharTransformer, Corpus
from gradkeel.cli._demo.training import Comparison
from gradkeel.cli._text import MAX_BYTES, UnusableText, python_documentation, read_text
from gradkeel.graph import analyze_graph, capture_graph, headline
from gradkeel.losses import LossReport
from gradkeel.monitor import Alert, RunLog, watcher_of
from gradkeel.report import write_report

SUMMARY = "train beside fused AdamW, plant two faults and find them, and write an HTML report"

_REPORT = Path("gradkeel-demo.html")
_OPERATIONS = ("add", "linear", "bmm", "softmax", "relu", "layer_norm", "cross_entropy", "sqrt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    limit = f"up to {MAX_BYTES >> 20} MiB (default: Python's own documentation)"
    add("--text", type=Path, metavar="FILE", help=f"text to learn, {limit}")
    add("--encoding", help="the encoding of FILE, such as cp1251 (default: detect it)")
    add("--steps", type=whole_number(1), default=200, help="training steps (default: %(default)s)")
    add_json(parser, "the results")
    add_html(parser, "the report", str(_REPORT))


def run(terminal: Terminal, args: argparse.Namespace) -> int:
    if args.encoding is not None and args.text is None:
        raise UnusableText("--encoding names the encoding of a file, so it needs --text FILE")
    check_outputs([args.html or _REPORT, args.json], args.text)
    corpus = _read_corpus(terminal, args.text, args.encoding)
    comparison = Comparison(corpus, args.steps)
    model = comparison.bge_adam.model
    training = _show_training(terminal, comparison, corpus)
    large_tensors = _show_speed(terminal)
    with tempfile.TemporaryDirectory() as log_dir:
        loop = faults.FaultyLoop(model, comparison.next_batch, Path(log_dir))
        with loop.monitor as monitor:
            _show_silent_fault(terminal, loop)
            batch, fault = _show_nan(terminal, loop, comparison)
        diagnosis = _show_replay(terminal, RunLog(log_dir), model)
        summary = watcher_of(monitor).outputs.summary()

    _heading(terminal, "5. The model's graph, and audits of its gradients")
    graph = analyze_graph(capture_graph(model, batch, backward=True))
    model_audit = audit_model(model, partial(model.terms, batch), loop.optimizer)
    auditor = GradientAuditor()
    operations = AuditReport({name: auditor.audit_operation(name) for name in _OPERATIONS})
    rows = [*headline(graph), *(("Model audit", _headline(x)) for x in model_audit.findings)]
    rows.append(("Operator audit", _headline(operations)))
    terminal.say("\n".join(x for title, text in rows for x in wrapped(text, f"{title:<15}")) + "\n")

    results = {
        "monitor": monitor.results(),
        "diagnosis": diagnosis,
        "graph": graph,
        "model_audit": model_audit,
        "operations": operations,
    }

    def as_json() -> str:
        plain = {key: result.to_dict() for key, result in results.items()}
        measured = {"training": training, "large_tensors": large_tensors, "fault": fault}
        return json.dumps(spell_nonfinite(measured | plain))

    terminal.write((args.json, text_writer(as_json)))
    parts = summary, diagnosis, graph, model_audit, operations
    terminal.write_page(args.html, _REPORT.absolute(), partial(write_report, parts, "demo"))
    return 0


def _read_corpus(terminal: Terminal, path: Path | None, encoding: str | None) -> Corpus:
    text = python_documentation() if path is None else read_text(path, encoding)
    if len(text.content) < MIN_CHARACTERS:
        raise UnusableText(
            f"{text.source} is too short: it has {len(text.content)} characters, and the demo "
            f"needs {MIN_CHARACTERS}"
        )
    _heading(
        terminal, "1. Training beside fused AdamW, with the same batches, schedule and clipping"
    )
    terminal.say(f"Text:    {text.source}, {len(text.content):,} characters")
    return Corpus(text.content)


def _show_training(terminal: Terminal, comparison: Comparison, corpus: Corpus) -> dict[str, Any]:
    kernels = comparison.optimizer.performance_stats()
    parameters = sum(param.numel() for param in comparison.adamw.model.parameters())
    terminal.say(f"Model:   a character transformer of {parameters:,} parameters")
    terminal.say(f"Kernels: native, {kernels.instruction_set}, {kernels.threads} threads")
    comparison.train(terminal.console)

    stats = {run.name: run.stats(corpus.validation) for run in comparison.runs}
    rows = [["optimizer", "steps", "first loss", "validation loss", "step()", "training time"]]
    for name, own in stats.items():
        losses = f"{own['first_loss']:.3f}", f"{own['validation_loss']:.3f}"
        times = f"{1000 * own['step_seconds']:.2f} ms", f"{own['total_seconds']:.1f} s"
        rows.append([name, str(own["steps"]), *losses, *times])
    terminal.say("\n".join(["", *text_table(rows), ""]))
    adamw, muon = stats[comparison.adamw.name], stats[comparison.muon.name]
    verb = "reached" if muon["validation_loss"] <= adamw["validation_loss"] else "did not reach"
    terminal.say(
        f"Muon {verb} AdamW's validation loss in {muon['steps'] / adamw['steps']:.0%} of the steps "
        f"and {muon['total_seconds'] / adamw['total_seconds']:.0%} of the time.\nThe monitor calls "
        f"its run {comparison.monitor.results().health}. Alerts: {len(comparison.monitor.alerts)}."
    )
    return stats


def _show_speed(terminal: Terminal) -> dict[str, Any]:
    parameters = sum(map(math.prod, speed.SHAPES))
    _heading(terminal, f"2. step() on {parameters:,} parameters (medians of {speed.ROUNDS} steps)")
    stats = speed.race_on_large_tensors()
    adamw = next(iter(stats.values()))
    rows = [["optimizer", "step()", "speed", "state"]]
    for name, own in stats.items():
        seconds, megabytes = own["step_seconds"], own["state_bytes"] / 1e6
        ratio = adamw["step_seconds"] / seconds
        rows.append([name, f"{1000 * seconds:.1f} ms", f"{ratio:.2f}x", f"{megabytes:.0f} MB"])
    terminal.say("\n".join(text_table(rows)))
    return stats


def _show_silent_fault(terminal: Terminal, loop: faults.FaultyLoop) -> None:
    _heading(terminal, "3. A silent fault: training goes on, but zero_grad() is never called")
    losses = loop.forget_zero_grad()
    terminal.say(f"Nothing raises. The losses are {', '.join(f'{x:.2f}' for x in losses)}.")
    _show_alerts(terminal, loop.monitor.alerts)


def _show_nan(
    terminal: Terminal, loop: faults.FaultyLoop, comparison: Comparison
) -> tuple[Tensor, dict[str, Any]]:
    _heading(terminal, "4. A NaN: a second loss term meets a row of nothing but padding")
    terminal.say(f"The demo puts the padding in row {faults.BAD_ROW} of step {faults.BAD_STEP}.")
    earlier_alerts = len(loop.monitor.alerts)
    batch, ours = loop.meet_a_bad_batch()
    adamw = comparison.adamw
    theirs = faults.step_with_two_terms(adamw.model, batch, adamw.clip_and_step)
    outcomes = {adamw.name: theirs, comparison.bge_adam.name: ours}
    for name, own in outcomes.items():
        terminal.say(
            f"{name + ':':<19}the loss is {own['loss']:.3f}; after the step, "
            f"{own['changed']:,} weights have changed and {own['nan']:,} are NaN."
        )
    _show_alerts(terminal, loop.monitor.alerts[earlier_alerts:])
    return batch, outcomes


def _show_replay(terminal: Terminal, log: RunLog, model: CharTransformer) -> LossReport:
    incident = min(log.incidents, key=lambda incident: incident.alert.kind != "nonfinite")
    terminal.say(f"\nThe monitor kept the batch of step {incident.step}. Replaying it gives:")
    diagnosis = incident.replay(model, model.terms)
    terminal.say("\n".join(map(str, diagnosis.faults)))
    return diagnosis


def _show_alerts(terminal: Terminal, alerts: list[Alert]) -> None:
    for alert in alerts:
        terminal.say(
            "\n".join([*wrapped(str(alert), "  alert   "), *wrapped(alert.advice, "  fix     ")])
        )


def _headline(result: object) -> str:
    """Return the start of a result's text, up to its indented details or its first table."""
    return re.split(r"\n\s", str(result))[0].replace("\n", " ")


def _heading(terminal: Terminal, text: str) -> None:
    terminal.console.print(f"\n{text}", style="bold")
