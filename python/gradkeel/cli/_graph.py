"""``gradkeel graph``: capture and analyze a model from the shell."""

import argparse
import contextlib
import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradkeel._errors import explained
from gradkeel._importing import running_as_script
from gradkeel.cli._arguments import (
    Terminal,
    add_html,
    add_json,
    add_target,
    check_outputs,
    text_writer,
    whole_number,
)
from gradkeel.cli._loading import CommandError, load_attribute
from gradkeel.cli._optimizers import read_optimizer
from gradkeel.graph import (
    Graph,
    MemoryPlan,
    analyze_graph,
    capture_graph,
    describe,
    plan_memory,
    read_budget,
)

SUMMARY = "count a model's FLOPs and memory, and find what to optimize"

_INPUT = re.compile(r"(?:(\w+)=)?(\d+(?:[x,]\d+)*)(?::(?:torch\.)?([a-z]\w*)(?::(\d+))?)?")


class _Input(NamedTuple):
    name: str | None
    shape: list[int]
    dtype: torch.dtype
    limit: int | None

    def make(self) -> Tensor:
        if self.limit:
            return torch.randint(self.limit, self.shape, dtype=self.dtype)
        if self.dtype.is_floating_point or self.dtype.is_complex:
            return torch.randn(self.shape, dtype=self.dtype)
        # 1 is a valid token id, and means "attend" in an attention mask.
        return torch.ones(self.shape, dtype=self.dtype)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(
        parser,
        "MODEL",
        "package.module:factory or file.py:factory, where factory() returns the model; or a graph "
        "that was written with --save",
    )
    add = parser.add_argument
    add(
        "--input",
        type=_read_input,
        action="append",
        default=[],
        metavar="[NAME=]SHAPE[:DTYPE[:LIMIT]]",
        help="a tensor to pass to the model, such as 1x3x224x224 or input_ids=1x128:int64:50257; "
        "repeat the option for each argument. DTYPE defaults to float32. An integer tensor is "
        "filled with ones, or with random values below LIMIT",
    )
    add(
        "--backward",
        action="store_true",
        help="include the backward pass (default: only the forward pass, under no_grad)",
    )
    add(
        "--optimizer",
        type=read_optimizer,
        metavar="NAME[:KEY=VALUE,...]",
        help="include a whole training step, with an optimizer such as adamw, sgd:momentum=0.9, "
        "bgeadam:state_bits=8 or muon. This implies --backward and --train",
    )
    add(
        "--budget",
        type=_read_budget,
        metavar="SIZE",
        help="say whether the step fits in this much memory, such as 24GB or 24GiB, and what to "
        "change if it does not",
    )
    add("--train", action="store_true", help="run in training mode (default: eval)")
    add(
        "--fake",
        action="store_true",
        help="use fake tensors, which have only shapes, so that not even the weights take memory",
    )
    add("--profile", action="store_true", help="measure each operation's time and the peak memory")
    add(
        "--depth",
        type=whole_number(0),
        help="how many levels of nested modules to show in the table and the DOT file",
    )
    add_json(parser, "the analysis")
    add_html(parser, "the analysis and the memory timeline")
    add("--dot", type=Path, metavar="FILE", help="write the graph in Graphviz's DOT format")
    add(
        "--save",
        type=Path,
        metavar="FILE",
        help="save the graph; pass FILE as MODEL to analyze it again",
    )


def run(terminal: Terminal, args: argparse.Namespace) -> int:
    path = Path(args.target)
    is_saved = path.suffix == ".json" or (path.exists() and path.suffix != ".py")
    check_outputs([args.json, args.html, args.dot, args.save], path)
    args.backward, args.train = (bool(x or args.optimizer) for x in (args.backward, args.train))
    if args.budget and not args.backward:
        raise CommandError(
            "--budget plans a training step: add --optimizer, as in --optimizer adamw"
        )
    if is_saved and (args.input or args.backward or args.train or args.fake or args.profile):
        raise CommandError(
            f"{args.target} is a saved graph, which is not run again. Remove --input, --backward, "
            "--optimizer, --budget, --train, --fake and --profile"
        )
    graph, plan = (Graph.load(args.target), None) if is_saved else _capture(args)
    analysis = dataclasses.replace(analyze_graph(graph), _plan=plan)
    terminal.say(describe(analysis, args.depth))
    depth: Any = "auto" if args.depth is None else args.depth
    terminal.write(
        (args.json, analysis.to_json),
        (args.html, analysis.save_report),
        (args.dot, text_writer(lambda: graph.to_dot(depth))),
        (args.save, graph.save),
    )
    return 0 if plan is None or plan.ok else 1


def _capture(args: argparse.Namespace) -> tuple[Graph, MemoryPlan | None]:
    factory: Any = load_attribute(args.target)
    torch.manual_seed(0)
    try:
        with running_as_script(args.target):
            model = factory if isinstance(factory, nn.Module) else _build(factory, args.fake)
        with torch.device("meta") if args.fake else contextlib.nullcontext():
            tensors = [(given.name, given.make()) for given in args.input]
    except Exception as error:
        raise CommandError(f"making the model and its inputs {explained(error)}") from None
    if not isinstance(model, nn.Module):
        raise CommandError(
            f"{args.target} must return a torch.nn.Module; got {type(model).__name__}"
        )

    positional = [tensor for name, tensor in tensors if name is None]
    named = {name: tensor for name, tensor in tensors if name}
    try:
        optimizer = args.optimizer and args.optimizer(model)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CommandError(f"making the optimizer {explained(error)}") from None
    call = model.train(args.train), positional, named
    options = {"backward": args.backward, "fake": args.fake, "profile": args.profile}
    try:
        with running_as_script(args.target), torch.set_grad_enabled(args.backward):
            graph = capture_graph(*call, optimizer=optimizer, **options)
            if not args.budget:
                return graph, None
            return graph, plan_memory(*call, budget=args.budget, optimizer=optimizer)
    except Exception as error:
        shown = ", ".join(f"{tuple(tensor.shape)} of {tensor.dtype}" for _, tensor in tensors)
        raise CommandError(
            f"running the model on {shown or 'no --input'} {explained(error)}"
        ) from None


def _build(factory: Callable[[], object], is_fake: bool) -> object:
    if is_fake:
        # A constructor that reads a tensor's values needs real ones.
        with contextlib.suppress(RuntimeError, TypeError), torch.device("meta"):
            return factory()
    return factory()


def _read_budget(text: str) -> int:
    try:
        return read_budget(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _read_input(text: str) -> _Input:
    if not (match := _INPUT.fullmatch(text.replace(" ", "").replace("\u00d7", "x"))):
        raise argparse.ArgumentTypeError(
            f"cannot read {text!r} as an input. Write a shape such as 1x3x224x224 or 1x128:int64"
        )
    name, shape, kind, limit = match.groups()
    if not isinstance(dtype := vars(torch).get(kind or "float32"), torch.dtype):
        raise argparse.ArgumentTypeError(
            f"{kind!r} is not a torch dtype: try float32, int64 or bool"
        )
    if kind == "int":  # torch.int is int32, but token ids and labels must be int64.
        dtype = torch.int64
    return _Input(
        name, list(map(int, re.split("[x,]", shape))), dtype, int(limit) if limit else None
    )
