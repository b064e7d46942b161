"""``gradkeel graph``: capture and analyze a model from the shell."""

import argparse
import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from torch import Tensor, nn

from gradkeel._files import replacing
from gradkeel.cli._loading import CommandError, load_attribute
from gradkeel.graph import Graph, analyze_graph, capture_graph
from gradkeel.graph._text import describe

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
        return torch.ones(self.shape, dtype=self.dtype)  # A valid token, and an open mask.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="package.module:factory, file.py:factory, or a saved graph")
    add(
        "--input",
        type=_read_input,
        action="append",
        default=[],
        metavar="[NAME=]SHAPE[:DTYPE[:LIMIT]]",
        help="one argument, such as 1x3x224x224 or input_ids=1x128:int64:50257. Integers are "
        "ones, or random below LIMIT",
    )
    add("--backward", action="store_true", help="take in the backward pass (default: no_grad)")
    add("--train", action="store_true", help="run in training mode (default: eval)")
    add("--fake", action="store_true", help="allocate and compute nothing, even for the weights")
    add("--profile", action="store_true", help="measure each node's time, and the peak memory")
    add("--depth", type=_read_depth, help="of the modules in the table and the DOT file")
    add("--json", type=Path, metavar="FILE", help="write the analysis as JSON")
    add("--html", type=Path, metavar="FILE", help="write a page with the memory timeline")
    add("--dot", type=Path, metavar="FILE", help="write the graph for Graphviz")
    add("--save", type=Path, metavar="FILE", help="write the graph, to be analyzed again")


def run(console: Console, args: argparse.Namespace) -> None:
    is_saved = args.model.endswith(".json") or (":" not in args.model and Path(args.model).exists())
    outputs = [x.resolve() for x in (args.json, args.html, args.dot, args.save) if x]
    if len({*outputs, Path(args.model.rpartition(":")[0] or args.model).resolve()}) <= len(outputs):
        raise CommandError("each output needs a file of its own, other than the input")
    if is_saved and (args.input or args.backward or args.train or args.fake or args.profile):
        raise CommandError("a saved graph is not run again, so it takes no options for running")
    try:
        graph = Graph.load(args.model) if is_saved else _capture(args)
        analysis = analyze_graph(graph)
        console.print(describe(analysis, args.depth), soft_wrap=True)
        depth: Any = "auto" if args.depth is None else args.depth
        writers = (
            (args.json, lambda path: _write(path, analysis.to_json())),
            (args.html, analysis.save_report),
            (args.dot, lambda path: _write(path, graph.to_dot(depth))),
            (args.save, graph.save),
        )
        for path, write in writers:
            if path:
                write(path)
                console.print(f"Wrote {path}", soft_wrap=True)
    except (ValueError, OSError) as error:
        raise CommandError(error) from None


def _capture(args: argparse.Namespace) -> Graph:
    factory: Any = load_attribute(args.model)
    torch.manual_seed(0)
    try:
        model = factory if isinstance(factory, nn.Module) else _build(factory, args.fake)
        with torch.device("meta") if args.fake else contextlib.nullcontext():
            tensors = [(given.name, given.make()) for given in args.input]
    except Exception as error:
        raise CommandError.of(error, "making the model and its inputs") from None
    if not isinstance(model, nn.Module):
        raise CommandError(f"{args.model} gave a {type(model).__name__}, not a torch.nn.Module")

    positional = [tensor for name, tensor in tensors if name is None]
    named = {name: tensor for name, tensor in tensors if name}
    options = {"backward": args.backward, "fake": args.fake, "profile": args.profile}
    try:
        with torch.set_grad_enabled(args.backward):
            return capture_graph(model.train(args.train), positional, named, **options)
    except Exception as error:
        shown = ", ".join(f"{tuple(tensor.shape)} of {tensor.dtype}" for _, tensor in tensors)
        raise CommandError.of(error, f"running the model on {shown or 'no --input'}") from None


def _build(factory: Callable[[], object], is_fake: bool) -> object:
    if is_fake:
        # A constructor that reads a tensor's values needs real ones.
        with contextlib.suppress(RuntimeError, TypeError), torch.device("meta"):
            return factory()
    return factory()


def _read_input(text: str) -> _Input:
    if not (match := _INPUT.fullmatch(text.replace(" ", "").replace("\u00d7", "x"))):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 1x3x224x224 or 1x128:int64")
    name, shape, kind, limit = match.groups()
    if not isinstance(dtype := vars(torch).get(kind or "float32"), torch.dtype):
        raise argparse.ArgumentTypeError(f"{kind!r} is no dtype: try float32, int64 or bool")
    if kind == "int":  # As in Python's int, and as tokens and labels must be.
        dtype = torch.int64
    return _Input(
        name, list(map(int, re.split("[x,]", shape))), dtype, int(limit) if limit else None
    )


def _read_depth(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, 0 or more, not {text!r}")
    return int(text)


def _write(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text)
