"""What plan_memory returns."""

from dataclasses import dataclass

from gradkeel._results import Result
from gradkeel._text import printable, wrapped
from gradkeel.graph._units import in_bytes, in_bytes_by_kind


@dataclass(frozen=True)
class Change(Result):
    """One change to the training step.

    Attributes:
        kind: ``"fused"``, ``"step_in_backward"``, ``"state_bits"``, ``"chunked_loss"``,
            ``"autocast"``, ``"accumulation"``, ``"checkpointing"`` or ``"sharding"``.
        value: The number of bits, the size of a micro-batch, the number of modules that are
            checkpointed, the number of ranks, or True.
        modules: Those that are checkpointed or sharded, or the head whose logits are chunked.
        saving: The bytes by which the plan's peak would be higher without this change. The savings
            of several changes do not add up.
        code: What to write for this change alone. The plan's ``code`` has all changes together.
    """

    kind: str
    value: int
    modules: tuple[str, ...]
    description: str
    saving: int
    cost: str
    code: str


@dataclass(frozen=True, repr=False)
class MemoryPlan(Result):
    """Whether a training step fits a budget, and what to change if not. Sizes are in bytes.

    Attributes:
        peak: That of the step as it is.
        by_kind: What is in memory at that peak.
        fits: Whether that peak is within the budget.
        batch_size: That of the inputs, if they have one.
        largest_batch: The largest that fits with no other change: 0 if none does, and None if the
            step does not run with another batch size, or its memory does not grow with that.
        changes: The cheapest that make the step fit together. If none do, those of the floor.
        planned_peak: The peak with those changes, on each rank if they include sharding.
        floor: If no changes make the step fit, the lowest peak that they reach. Otherwise None.
        code: All changes together, with a ``train_step`` function. Empty if there are none.
        notes: What the plan has had to assume or leave out.
    """

    budget: int
    peak: int
    by_kind: dict[str, int]
    fits: bool
    batch_size: int | None
    largest_batch: int | None
    changes: tuple[Change, ...]
    planned_peak: int
    floor: int | None
    code: str
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether the step fits, as it is or with the changes."""
        return self.planned_peak <= self.budget

    def __str__(self) -> str:
        kinds = in_bytes_by_kind(self.by_kind)
        lines = wrapped(
            f"The step {'fits' if self.fits else 'does not fit'} in {in_bytes(self.budget)}. "
            f"Its peak is {in_bytes(self.peak)}: {kinds}. {self._describe_batch()}"
        )
        if not self.fits:
            lines += ["", *wrapped(self._describe_outcome())]
        for number, change in enumerate(self.changes, 1):
            lines += wrapped(change.description, f"  {number}. ")
            lines += wrapped(in_bytes(change.saving), "     Saves: ")
            lines += wrapped(change.cost, "     Costs: ")
        if len(self.changes) > 1:
            lines.append("Each saving is measured beside the other changes, so they do not add up.")
        if self.code:
            lines += [
                "",
                "In this code, compute_loss runs your model and returns its loss:",
                "",
            ]
            lines += [f"    {printable(line)}".rstrip() for line in self.code.splitlines()]
        return "\n".join(lines + [x for note in self.notes for x in ["", *wrapped(note, "Note: ")]])

    __repr__ = __str__

    def _describe_batch(self) -> str:
        if self.largest_batch is None:
            return ""
        if self.largest_batch == 0:
            return "Not even a batch of 1 fits."
        return (
            f"The largest batch that fits is {self.largest_batch:,}; yours is {self.batch_size:,}."
        )

    def _describe_outcome(self) -> str:
        peak = in_bytes(self.planned_peak)
        peak += " on each rank" * any(change.kind == "sharding" for change in self.changes)
        if self.ok:
            return f"With these changes it fits, at {peak}:"
        if not self.changes:
            return f"No change that applies lowers the peak, so the floor is {peak}."
        return f"No combination of changes makes it fit. The floor is {peak}, with these:"
