"""plan_memory."""

import bisect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

from torch import Tensor
from torch.optim import Optimizer

from gradkeel._arguments import check_choice, check_count, check_flag
from gradkeel._compat.optimizers import run_eagerly
from gradkeel._distributed import is_distributed
from gradkeel._tracing import find_wrappers
from gradkeel.graph._analysis.memory import analyze_memory
from gradkeel.graph._capture.capture import ModelCall, NeedsValuesError, capture_call, lacks_values
from gradkeel.graph._capture.optimizers import checked_optimizer
from gradkeel.graph._graph import Graph
from gradkeel.graph._memory_plan import Change, MemoryPlan
from gradkeel.graph._nodes import size_of
from gradkeel.graph._planning.budget import read_budget
from gradkeel.graph._planning.changes import Writer
from gradkeel.graph._planning.peaks import Peaks
from gradkeel.graph._planning.runs import Runs
from gradkeel.graph._planning.search import Search
from gradkeel.graph._planning.setups import Setup
from gradkeel.graph._units import in_bytes

_MAX_BATCH_SIZE = 2**40
# If the output is below this fraction of the peak, the choice of loss makes little difference.
_NOTABLE_SHARE = 0.005
_TIGHT_SHARE = 0.95


@run_eagerly
def plan_memory(
    model: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: str | float,
    optimizer: Optimizer | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    fake: bool | None = None,
    batch_dim: int = 0,
    max_ranks: int = 8,
    exclude: Iterable[str] = (),
) -> MemoryPlan:
    """Check whether a training step fits in memory, and find the cheapest changes that make it fit.

    The model and the optimizer are not modified. The plan contains the code for its changes.

    Args:
        model: A module or a function, as for :func:`~gradkeel.capture_graph`. It may be on the meta
            device, and must not be sharded yet.
        args: The model's positional arguments as a tuple or list, or its only argument.
        kwargs: The model's keyword arguments.
        budget: The memory available for tensors on one device, such as ``"24GB"``, ``"24 GiB"`` or
            a number of bytes.
        optimizer: The optimizer whose state and step are counted. Without it, the plan covers only
            the forward and backward passes.
        loss: A function that takes the model's output and returns a scalar loss. By default, the
            loss is the sum of the first tensor in the output.
        fake: Whether to run on fake tensors, which take no memory. By default, fake tensors are
            used unless the model needs a tensor's values, for example to branch on them. A model or
            an input on the meta device always runs on fake tensors.
        batch_dim: The batch dimension of the inputs.
        max_ranks: The largest number of devices that the plan may shard over.
        exclude: Kinds of change that the plan must not propose, such as ``["autocast",
            "sharding"]``.

    Returns:
        The peak memory of the step, the largest batch size that fits, and the changes to make.

    Example:
        >>> import torch
        >>> model = torch.nn.Linear(1000, 1000)
        >>> optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        >>> plan = plan_memory(model, torch.ones(8, 1000), budget="13MB", optimizer=optimizer)
        >>> plan.fits, [(change.kind, change.value) for change in plan.changes]
        (False, [('state_bits', 16)])
    """
    limit = read_budget(budget)
    check_count("batch_dim", batch_dim, 0)
    max_ranks = check_count("max_ranks", max_ranks, 1)
    excluded = [exclude] if isinstance(exclude, str) else list(exclude)
    for kind in excluded:
        check_choice("each entry of exclude", kind, Setup._fields)
    call = ModelCall.checked(model, args, kwargs, True, loss)
    if any(map(is_distributed, call.module.parameters())):
        raise ValueError(
            "plan_memory got a model with sharded parameters: pass the model before you shard it. "
            "If it is too large for one device, build it under torch.device('meta')"
        )
    under_ddp = bool(find_wrappers(call.module))
    if under_ddp:
        excluded.append("step_in_backward")  # DDP reduces the gradients after their hooks.
    optimizer = None if optimizer is None else checked_optimizer(optimizer)
    graph, is_fake = _capture(call, optimizer, None if fake is None else check_flag("fake", fake))

    memory, runs = analyze_memory(graph), Runs(call, is_fake, batch_dim)
    peak, peaks = memory.peak or 0, Peaks(graph, runs, optimizer)
    search = Search(peaks, graph, optimizer, runs.batch_size, max_ranks, excluded)
    setup = Setup() if peak <= limit else search.cheapest(limit)
    planned = peaks.peak(setup) if setup.kinds() else peak
    batch = runs.batch_size, batch_dim
    writer = Writer(
        setup, graph, call.module, optimizer, *batch, peaks.blocks, peaks.head, _shifts_labels(call)
    )
    modules = {
        "checkpointing": peaks.blocks[: setup.checkpointing],
        "sharding": peaks.blocks,
        "chunked_loss": [peaks.head.path] if peaks.head else [],
    }
    changes = tuple(
        Change(
            kind,
            getattr(setup, kind),
            tuple(modules.get(kind, ())),
            saving=peaks.peak(setup.without(kind)) - planned,
            **writer.change(kind)._asdict(),
        )
        for kind in setup.kinds()
    )
    notes = _notes(graph, call, optimizer, peaks, peak, under_ddp) + search.notes
    if _TIGHT_SHARE * limit < planned <= limit:
        notes.append(
            f"This leaves only {in_bytes(limit - planned)} of the budget. The plan counts tensors "
            "alone, and a GPU also needs room for the CUDA context and for fragmentation."
        )
    return MemoryPlan(
        budget=limit,
        peak=peak,
        by_kind=memory.by_kind,
        fits=peak <= limit,
        batch_size=runs.batch_size,
        largest_batch=_largest_batch(peaks, runs.batch_size, limit),
        changes=changes,
        planned_peak=planned,
        floor=planned if planned > limit else None,
        code=writer.program() if changes else "",
        notes=tuple(notes),
    )


def _capture(call: ModelCall, optimizer: Optimizer | None, fake: bool | None) -> tuple[Graph, bool]:
    must_be_fake = fake or lacks_values(call.module, (call.args, call.kwargs))
    if must_be_fake or fake is None:
        try:
            return capture_call(call, optimizer, fake=True), True
        except NeedsValuesError:
            if must_be_fake:
                raise
    return capture_call(call, optimizer, fake=False), False


def _shifts_labels(call: ModelCall) -> bool:
    """Whether this is one of transformers' causal language models, computing its own loss."""
    return "labels" in call.kwargs and any(
        hasattr(module, "can_generate")
        and cast(Any, module).can_generate()
        and not cast(Any, module).config.is_encoder_decoder
        for module in call.module.modules()
    )


def _largest_batch(peaks: Peaks, batch_size: int | None, limit: int) -> int | None:
    def is_over(size: int) -> bool:
        return peaks.peak(Setup(), None if size == batch_size else size) > limit

    if peaks.why_batch_is_fixed or not is_over(_MAX_BATCH_SIZE):
        return None
    assert batch_size
    sizes = range(1, batch_size) if is_over(batch_size) else range(batch_size + 1, _MAX_BATCH_SIZE)
    return sizes.start - 1 + bisect.bisect_left(sizes, True, key=is_over)


def _notes(
    graph: Graph,
    call: ModelCall,
    optimizer: Optimizer | None,
    peaks: Peaks,
    peak: int,
    under_ddp: bool,
) -> list[str]:
    notes = []
    if optimizer is None:
        notes.append("No optimizer was given, so its state is not counted.")
    if under_ddp:
        notes.append(
            "DDP's gradient buckets are not counted. They take as much memory as the gradients, "
            "and are never freed. In the plan's code, model is the module that DDP wraps."
        )
    if peaks.why_batch_is_fixed:
        notes.append(f"The plan considers no other batch size, because {peaks.why_batch_is_fixed}.")
    last = [node for node in graph if node.phase == "forward"][-1]
    size = 4 * (size_of(last.input_shapes[0]) or 0) if last.input_shapes else 0
    if call.loss is None and size > _NOTABLE_SHARE * peak:
        notes.append(
            "No loss was given, so the plan used the sum of the output. A cross-entropy loss would "
            f"need up to {in_bytes(2 * size)} more. To count it, pass loss=, or pass the labels if "
            "the model computes its own loss."
        )
    return notes
