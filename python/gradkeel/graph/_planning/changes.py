"""The description, the cost and the code that a plan gives for each change."""

import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from gradkeel._text import some_of
from gradkeel.graph._graph import Graph
from gradkeel.graph._planning import structure
from gradkeel.graph._planning.peaks import needs_bge_adam
from gradkeel.graph._planning.runs import cache_users
from gradkeel.graph._planning.setups import CHUNKS, Head, Setup
from gradkeel.optim import BGEAdam

_CHUNKED_LOSS = """\
def compute_loss(inputs, targets):
{preparation}
    head = model.get_submodule({path!r})
    model.set_submodule({path!r}, torch.nn.Identity())
    output = model(inputs)
    model.set_submodule({path!r}, head)
    hidden = getattr(output, "logits", output).flatten(0, -2)

    def chunk_loss(rows, classes):
        return torch.nn.functional.cross_entropy(head(rows).float(), classes, reduction="sum")

    chunks = zip(hidden.chunk({chunks}), targets.flatten().chunk({chunks}))
    total = sum(checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks)
    return total / (targets != -100).sum()"""

_UNSHIFTED = """\
    # targets holds one class per row of logits, or -100 to ignore the row. In a language model,
    # each target must be the next token, so shift the labels first."""
_SHIFTED = """\
    # targets are the labels that you would pass to the model, and are shifted as it shifts them.
    targets = torch.nn.functional.pad(targets[:, 1:], (0, 1), value=-100)"""
_BEFORE_THE_SCHEDULER = "# Create the learning rate scheduler after this, on the new optimizer."


class Wording(NamedTuple):
    description: str
    cost: str
    code: str


class Writer(NamedTuple):
    """Puts one setup into words and code.

    Attributes:
        shifts_labels: Whether the model was given labels, and predicts each from the tokens before.
    """

    setup: Setup
    graph: Graph
    model: nn.Module
    optimizer: Optimizer | None
    batch_size: int | None
    batch_dim: int
    blocks: list[str]
    head: Head | None
    shifts_labels: bool

    def change(self, kind: str) -> Wording:
        wording: Wording = getattr(self, f"_{kind}")()
        return wording

    def program(self) -> str:
        """Return the code of all changes together: what to do once, and then a training step."""
        setup, kinds = self.setup, self.setup.kinds()
        imports = ["import functools"] * bool(setup.checkpointing) + ["import torch"]
        imports += ["from torch.distributed.fsdp import fully_shard"] * (setup.sharding > 1)
        if setup.checkpointing or setup.chunked_loss:
            imports.append("from torch.utils.checkpoint import checkpoint")
        imports += ["import gradkeel"] * self._switches_optimizer
        once = [self.change(x).code for x in ("checkpointing", "sharding", "fused") if x in kinds]
        once += [self._optimizer_code(setup)] if needs_bge_adam(setup) else []
        once += [self._chunked_loss().code] if setup.chunked_loss else []
        step = "def train_step(inputs, targets):\n" + _indented(self._step_code(setup))
        return "\n\n".join(filter(None, ["\n".join(imports), *once, step]))

    def _fused(self) -> Wording:
        return Wording(
            "Use the optimizer's fused kernel, which allocates no temporary tensors.",
            "Nothing. The fused kernel is usually faster.",
            _setting_groups(fused=True, foreach=False) + "  # Or pass fused=True to the optimizer.",
        )

    def _state_bits(self) -> Wording:
        setup = Setup(state_bits=self.setup.state_bits)
        return Wording(
            f"Store the optimizer's moments in {setup.state_bits} bits{self._with_bge_adam}.",
            "The moments are rounded stochastically, which has little effect on the loss.",
            self._optimizer_code(setup),
        )

    def _step_in_backward(self) -> Wording:
        setup = Setup(step_in_backward=True)
        return Wording(
            "Update each parameter during the backward pass, and free its gradient at once"
            f"{self._with_bge_adam}.",
            "You cannot use DDP or a GradScaler, or clip by the global gradient norm. To clip, use "
            "spike_clip instead.",
            "\n".join(filter(None, [self._optimizer_code(setup), self._step_code(setup)])),
        )

    def _chunked_loss(self) -> Wording:
        assert self.head
        preparation = _SHIFTED if self.shifts_labels else _UNSHIFTED
        return Wording(
            f"Compute the logits of {self.head.path} and their cross-entropy in {CHUNKS} chunks.",
            f"{self._recomputing([self.head.path])} The code computes only the cross-entropy, so "
            "add any other terms of your loss to it.",
            _CHUNKED_LOSS.format(path=self.head.path, chunks=CHUNKS, preparation=preparation),
        )

    def _autocast(self) -> Wording:
        return Wording(
            "Run the forward pass under autocast in bfloat16.",
            "Matrix products are less precise. They are faster on recent GPUs, and slower on most "
            "CPUs.",
            self._step_code(Setup(autocast=True)),
        )

    def _accumulation(self) -> Wording:
        count = math.ceil((self.batch_size or 1) / (self.setup.accumulation or 1))
        cost = "The FLOPs stay the same, but small batches use a GPU less efficiently."
        if structure.has_batch_statistics(self.graph):
            cost += " Batch norm sees one micro-batch at a time, which changes the result."
        return Wording(
            f"Accumulate gradients over {count} micro-batches of size {self.setup.accumulation}.",
            cost,
            self._step_code(Setup(accumulation=self.setup.accumulation)),
        )

    def _checkpointing(self) -> Wording:
        paths = self.blocks[: self.setup.checkpointing]
        cost = self._recomputing(paths)
        if structure.has_batch_statistics(self.graph):
            cost += " Batch norm updates its running statistics twice."
        body = "block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)"
        caches = [
            f"\n{f'model.get_submodule({path!r})' if path else 'model'}.config.use_cache = False"
            for path in cache_users(self.model)
        ]
        which = f"the first {len(paths)} of" if len(paths) < len(self.blocks) else "all"
        blocks = f"{which} {len(self.blocks)} blocks, " if len(paths) > 3 else ""
        return Wording(
            f"Use activation checkpointing for {blocks}{some_of(paths, 3)}.",
            cost,
            _for_blocks(paths, body) + "".join(caches),
        )

    def _sharding(self) -> Wording:
        ranks = self.setup.sharding
        lines = [f"# Start with: torchrun --nproc-per-node {ranks}"]
        lines += [_for_blocks(self.blocks, "fully_shard(block)")] if self.blocks else []
        lines.append("fully_shard(model)")
        if self.optimizer:
            lines.append("optimizer = make_optimizer(model)  # Recreate it on the sharded params.")
            lines += [] if self._switches_optimizer else [_BEFORE_THE_SCHEDULER]
        return Wording(
            f"Shard the parameters, gradients and optimizer state over {ranks} ranks with FSDP2.",
            f"It needs {ranks} devices, which communicate in the forward and backward passes. Each "
            "rank runs its own batch of the given size.",
            "\n".join(lines),
        )

    @property
    def _switches_optimizer(self) -> bool:
        return needs_bge_adam(self.setup) and not isinstance(self.optimizer, BGEAdam)

    @property
    def _with_bge_adam(self) -> str:
        return ", by switching to gradkeel.BGEAdam" if self._switches_optimizer else ""

    @property
    def _share_code(self) -> str:
        """The weight of a micro-batch's mean loss in the mean over the whole batch."""
        if not structure.has_class_targets(self.graph):
            return f"share = part[0].size({self.batch_dim}) / inputs.size({self.batch_dim})"
        counted = "[:, 1:]" if self.shifts_labels else ""
        return (
            "# The cross-entropy is a mean over the targets that are not ignored.\n"
            f"share = (part[1]{counted} != -100).sum() / (targets{counted} != -100).sum()"
        )

    def _recomputing(self, paths: list[str]) -> str:
        return f"Recomputation adds {structure.forward_share(self.graph, paths):.0%} to the FLOPs."

    def _optimizer_code(self, setup: Setup) -> str:
        settings: dict[str, object] = {"state_bits": setup.state_bits} if setup.state_bits else {}
        if self._switches_optimizer:
            arguments = ", ".join(["optimizer.param_groups", *_keywords(settings)])
            return f"optimizer = gradkeel.BGEAdam({arguments})\n{_BEFORE_THE_SCHEDULER}"
        assert self.optimizer
        group = self.optimizer.param_groups[0]
        if setup.step_in_backward and group["max_grad_norm"] is not None:
            settings |= {"max_grad_norm": None, "spike_clip": group.get("spike_clip") or 2.0}
        if setup.step_in_backward and group["nonfinite"] != "skip_tensor":
            settings["nonfinite"] = "skip_tensor"
        return _setting_groups(**settings) if settings else ""

    def _step_code(self, setup: Setup) -> str:
        code = "loss = compute_loss(inputs, targets)"
        if setup.accumulation:
            code = "loss = compute_loss(*part)"
        if setup.autocast:
            code = (
                "with torch.autocast(next(model.parameters()).device.type, torch.bfloat16):\n"
                + _indented(code)
            )
        if setup.accumulation:
            size, dim = setup.accumulation, self.batch_dim
            code = (
                f"for part in zip(inputs.split({size}, {dim}), targets.split({size}, {dim})):\n"
                + _indented(f"{code}\n{self._share_code}\n(loss * share).backward()")
            )
        elif setup.step_in_backward:
            code += "\nwith optimizer.step_in_backward():\n    loss.backward()"
        else:
            code += "\nloss.backward()"
        return code + ("\noptimizer.step()\noptimizer.zero_grad()" if self.optimizer else "")


def _indented(code: str) -> str:
    return textwrap.indent(code, "    ")


def _keywords(settings: dict[str, object]) -> list[str]:
    return [f"{name}={value!r}" for name, value in settings.items()]


def _setting_groups(**settings: object) -> str:
    return (
        f"for group in optimizer.param_groups:\n    group.update({', '.join(_keywords(settings))})"
    )


def _for_blocks(paths: Sequence[str], body: str) -> str:
    parent = paths[0].rpartition(".")[0]
    if parent and list(paths) == [f"{parent}.{index}" for index in range(len(paths))]:
        return f"for block in model.get_submodule({parent!r})[:{len(paths)}]:\n    {body}"
    names = _indented("\n".join(f"{path!r}," for path in paths))
    return f"names = [\n{names}\n]\nfor block in map(model.get_submodule, names):\n    {body}"
