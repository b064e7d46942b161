"""``gradkeel audit``: audit torch's operations or a module's own, in worker processes."""

import argparse
import fnmatch
import os
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from gradkeel._importing import locate
from gradkeel.audit import BUILT_IN, TORCH, AuditReport, Job, LoadingError, audit_in_workers
from gradkeel.cli._arguments import (
    Terminal,
    add_html,
    add_json,
    add_target,
    check_outputs,
    whole_number,
)
from gradkeel.cli._loading import CommandError, names_python_code

SUMMARY = "check the gradients of PyTorch's operations or your own, and report the wrong ones"

_MAX_DEFAULT_JOBS = 4
_MAX_DETAILS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = (
        "package.module or file.py that registers the functions to audit "
        "(default: gradkeel's built-in list of PyTorch operations)"
    )
    add_target(parser, "MODULE", text, names_python_code)
    add = parser.add_argument
    add(
        "--torch",
        action="store_true",
        help="audit every operation in op_db, the list that PyTorch's own tests use",
    )
    add(
        "--only",
        action="append",
        metavar="PATTERN",
        help="audit only operations whose names match, such as 'special.*'; may be repeated",
    )
    add(
        "--baseline",
        type=Path,
        metavar="FILE",
        help="a report saved earlier with --json; fail only if an operation is worse than it was "
        "there, or is new and fails",
    )
    add("--seed", type=whole_number(0, 2**32 - 1), help="random seed for the test inputs")
    add(
        "--timeout",
        type=whole_number(1, 10**6),
        default=60,
        metavar="SECONDS",
        help="time limit for each operation (default: %(default)s)",
    )
    add(
        "--jobs",
        type=whole_number(1, 256),
        help="number of worker processes (default: 1, or up to 4 with --torch)",
    )
    add_json(parser, "the report")
    add_html(parser, "the report")


def run(terminal: Terminal, args: argparse.Namespace) -> int:
    if args.torch and args.target:
        raise CommandError(f"audit either {args.target} or --torch, not both")
    # --json may overwrite the baseline file, because the baseline is read first.
    check_outputs([args.html, args.json], args.target)
    check_outputs([args.html], args.baseline)
    baseline = args.baseline and AuditReport.load(args.baseline)
    report = _audit(args)
    details = map(str, report) if len(report) <= _MAX_DETAILS else ()
    terminal.say("\n\n".join([report.summary(), *details]))
    terminal.write((args.json, report.save), (args.html, report.save_report))
    if baseline is None:
        # Findings in PyTorch's own operations do not fail the command.
        return int(not (report.ok or args.torch))
    regressions = report.regressions(baseline)
    terminal.say(
        f"\nOperations that are worse than in {args.baseline}: {len(regressions) or 'none'}"
    )
    for audit in regressions:
        terminal.say(str(audit))
    return int(bool(regressions))


def _audit(args: argparse.Namespace) -> AuditReport:
    origin = TORCH if args.torch else locate(args.target) if args.target else BUILT_IN
    jobs = args.jobs or (min(os.cpu_count() or 1, _MAX_DEFAULT_JOBS) if args.torch else 1)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True)) as progress:
        task = progress.add_task("Auditing", total=None)

        def choose(names: Sequence[str]) -> Sequence[str]:
            if not names:
                raise CommandError(
                    f"{args.target} registers nothing to audit. Call "
                    "gradkeel.get_auditor().register() in that module"
                )
            for pattern in args.only or ():
                if not fnmatch.filter(names, pattern):
                    raise CommandError(
                        f"no operation matches {pattern!r}, which was passed to --only"
                    )
            names = [x for x in names if any(fnmatch.fnmatch(x, y) for y in args.only or ["*"])]
            progress.update(task, total=len(names))
            return names

        try:
            job = Job(origin, args.seed, args.timeout)
            return audit_in_workers(job, jobs, choose, lambda _: progress.advance(task))
        except LoadingError as error:
            raise CommandError(f"importing {args.target or 'the operations'} {error}") from None
