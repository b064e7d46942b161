"""``gradkeel demo``: train beside fused AdamW, plant a fault, find it, and write one report."""

import argparse
import json
import re
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradkeel._errors import GradkeelWarning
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
from gradkeel.cli._char_model import MIN_CHARACTERS, Corpus
from gradkeel.cli._comparison import Comparison
from gradkeel.cli._text import MAX_BYTES, UnusableText, python_documentation, read_text
from gradkeel.graph import analyze_graph, capture_graph, headline
from gradkeel.losses import LossDebugger
from gradkeel.monitor import watcher_of
from gradkeel.report import write_report

SUMMARY = "train beside fused AdamW, plant a fault and find it, and write one HTML report"

_REPORT = Path("gradkeel-demo.html")
_OPERATIONS = ("add", "linear", "bmm", "softmax", "relu", "layer_norm", "cross_entropy", "sqrt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    limit = f"up to {MAX_BYTES >> 20} MiB (default: Python's own documentation)"
    add("--text", type=Path, metavar="FILE", help=f"text to learn, {limit}")
    add("--encoding", help="that of FILE, such as cp1251 (default: detect it)")
    add("--steps", type=whole_number(1), default=200, help="default: %(default)s")
    add_json(parser, "the results")
    add_html(parser, "the report", str(_REPORT))


def run(terminal: Terminal, args: argparse.Namespace) -> int:
    if args.encoding is not None and args.text is None:
        raise UnusableText("--encoding names the encoding of a file, so it needs --text FILE")
    check_outputs([args.html or _REPORT, args.json], args.text)
    corpus = _read_corpus(terminal, args.text, args.encoding)
    comparison = Comparison(corpus)
    model = comparison.model
    with comparison.monitor as monitor:
        training = _train(terminal, comparison, corpus, args.steps)
        batch = comparison.next_batch()
        fault = _plant_fault(terminal, comparison, batch)

    _heading(terminal, "3. LossDebugger on the same batch")
    diagnosis = LossDebugger(model, verbose=False).check(partial(model.terms, batch))
    terminal.say("\n".join(map(str, diagnosis.faults)))

    _heading(terminal, "4. The model's graph and audit")
    graph = analyze_graph(capture_graph(model, batch, backward=True))
    model_audit = audit_model(model, partial(model.terms, batch), comparison.optimizer)
    auditor = GradientAuditor()
    operations = AuditReport({name: auditor.audit_operation(name) for name in _OPERATIONS})
    rows = [*headline(graph), *(("Model audit", _headline(x)) for x in model_audit.findings)]
    rows.append(("Ops' audit", _headline(operations)))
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
        return json.dumps(spell_nonfinite({"training": training, "fault": fault} | plain))

    terminal.write((args.json, text_writer(as_json)))
    parts = watcher_of(monitor).outputs.summary(), diagnosis, graph, model_audit, operations
    terminal.write_page(args.html, _REPORT.absolute(), partial(write_report, parts, "demo"))
    return 0


def _read_corpus(terminal: Terminal, path: Path | None, encoding: str | None) -> Corpus:
    text = python_documentation() if path is None else read_text(path, encoding)
    if len(text.content) < MIN_CHARACTERS:
        raise UnusableText(
            f"{text.source} is too short: it has {len(text.content)} characters, and the demo "
            f"needs {MIN_CHARACTERS}"
        )
    _heading(terminal, "1. Training beside fused AdamW, both with clipping")
    terminal.say(f"Text:    {text.source}, {len(text.content):,} characters")
    return Corpus(text.content)


def _train(
    terminal: Terminal, comparison: Comparison, corpus: Corpus, steps: int
) -> dict[str, Any]:
    kernels = comparison.optimizer.performance_stats()
    parameters = sum(param.numel() for param in comparison.model.parameters())
    terminal.say(f"Model:   a character transformer of {parameters:,} parameters")
    terminal.say(f"Kernels: native, {kernels.instruction_set}, {kernels.threads} threads")
    comparison.train(terminal.console, steps)

    stats = {
        each.name: each.stats(corpus.validation) for each in (comparison.ours, comparison.baseline)
    }
    rows = [["optimizer", "first loss", "last loss", "validation loss", "step time"]]
    for name, own in stats.items():
        *losses, seconds = own.values()
        rows.append([name, *(f"{loss:.3f}" for loss in losses), f"{1000 * seconds:.2f} ms"])
    terminal.say("\n".join(["", *text_table(rows), ""]))
    ours, baseline = (own["step_seconds"] for own in stats.values())
    terminal.say(
        f"The monitored step() ran at {baseline / ours:.2f}x the speed of clip_grad_norm_ + fused "
        f"AdamW (medians of {steps} steps).\nMonitor: {comparison.monitor.results().health}, with "
        f"{len(comparison.monitor.alerts)} alerts in {len(comparison.monitor.names)} layers."
    )
    return stats


def _plant_fault(terminal: Terminal, comparison: Comparison, batch: Tensor) -> dict[str, Any]:
    _heading(terminal, "2. A second loss term with a fault: the distance between neighbours")
    batch[0, 1] = batch[0, 0]  # A double letter, which not every text has.
    found: dict[str, Any] = {}
    for each in (comparison.baseline, comparison.ours):
        params = list(each.model.parameters())
        before = [param.detach().clone() for param in params]
        each.model.zero_grad()
        loss = torch.stack(list(each.model.terms(batch).values())).sum()
        loss.backward()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", GradkeelWarning)
            each.step()
        nans = sum(int(param.isnan().sum()) for param in params)
        changed = sum(int((x != y).sum()) for x, y in zip(params, before, strict=True))
        found[each.name] = {"loss": loss.item(), "changed": changed, "nan": nans}
        terminal.say(
            f"{each.name + ':':<19}the loss is {loss.item():.3f}; after the step, "
            f"{changed:,} weights have changed and {nans:,} are NaN."
        )
        for warning in caught:
            terminal.say("\n".join(wrapped(str(warning.message), "  warning  ")))
    terminal.say("\n".join(wrapped(str(comparison.monitor.alerts[-1]), "  alert    ")))
    return found


def _headline(result: object) -> str:
    """Return the start of a result's text, up to its indented details or its first table."""
    return re.split(r"\n\s", str(result))[0].replace("\n", " ")


def _heading(terminal: Terminal, text: str) -> None:
    terminal.console.print(f"\n{text}", style="bold")
