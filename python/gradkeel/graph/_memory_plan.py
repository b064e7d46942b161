"""What plan_memory returns."""

from dataclasses import dataclass

from gradkeel._results import Result
from gradkeel._text import printable, wrapped
from gradkeel.graph._units import in_bytes, in_bytes_by_kind


@dataclass(frozen=True)
class Change(Result):
    """One change to the training step that lowers its peak memory.

    Attributes:
        kind: ``"fused"``, ``"step_in_backward"``, ``"state_bits"``, ``"chunked_loss"``,
            ``"autocast"``, ``"accumulation"``, ``"checkpointing"`` or ``"sharding"``.
        value: The number of bits for ``"state_bits"``, the size of a micro-batch for
            ``"accumulation"``, the number of modules for ``"checkpointing"``, the number of ranks
            for ``"sharding"``, and True for the other kinds.
        modules: The paths of the modules to checkpoint or to shard, or of the output layer whose
            logits are computed in chunks.
        description: The change, in a sentence.
        saving: How many bytes higher the plan's peak would be without this change. The savings of
            several changes do not add up.
        cost: What the change costs in speed, accuracy or features, in words.
        code: The code for this change alone. The plan's ``code`` combines all changes.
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
    """Whether a training step fits in a memory budget, and what to change if it does not.

    All sizes are in bytes. Print the plan to read it as text.

    Attributes:
        budget: The budget that was given.
        peak: The peak memory of the step without any change.
        by_kind: That peak, divided into parameters, activations, optimizer state and so on.
        fits: Whether the step fits without any change. See also :attr:`ok`.
        batch_size: The batch size of the inputs, or None if they have no batch dimension.
        largest_batch: The largest batch size that fits with no other change, or 0 if none fits. It
            is None if the step does not run with another batch size, or if its memory does not grow
            with the batch size.
        changes: The cheapest combination of changes that makes the step fit. If no combination
            does, the changes that give the lowest peak.
        planned_peak: The peak memory with those changes. With sharding, it is the peak of one rank.
        floor: The lowest peak that the changes reach, if that is still over the budget. Otherwise
            None.
        code: Code that makes all the changes and defines a ``train_step`` function. It is empty if
            there are no changes.
        notes: What the plan had to assume or leave out.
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
        """Whether the step fits, either as it is or with the plan's changes."""
        return self.planned_peak <= self.budget

    def __str__(self) -> str:
        kinds = in_bytes_by_kind(self.by_kind)
        lines = wrapped(
            f"The step {'fits' if self.fits else 'does not fit'} in {in_bytes(self.budget)}. "
            f"Its peak memory is {in_bytes(self.peak)}: {kinds}. {self._describe_batch()}"
        )
        if not self.fits:
            lines += ["", *wrapped(self._describe_outcome())]
        for number, change in enumerate(self.changes, 1):
            lines += wrapped(change.description, f"  {number}. ")
            lines += wrapped(in_bytes(change.saving), "     Saves: ")
            lines += wrapped(change.cost, "     Costs: ")
        if len(self.changes) > 1:
            lines.append("Each saving assumes the other changes, so the savings do not add up.")
        if self.code:
            lines += ["", "This code makes the changes."]
            if "def compute_loss" not in self.code:
                lines[-1] += " Define compute_loss(inputs, targets) to return your model's loss."
            lines.append("")
            lines += [f"    {printable(line)}".rstrip() for line in self.code.splitlines()]
        return "\n".join(lines + [x for note in self.notes for x in ["", *wrapped(note, "Note: ")]])

    __repr__ = __str__

    def _describe_batch(self) -> str:
        if self.largest_batch is None:
            return ""
        if self.largest_batch == 0:
            return "Without other changes, not even a batch size of 1 fits."
        return (
            f"The largest batch size that fits with no other change is {self.largest_batch:,}; "
            f"yours is {self.batch_size:,}."
        )

    def _describe_outcome(self) -> str:
        peak = in_bytes(self.planned_peak)
        peak += " on each rank" * any(change.kind == "sharding" for change in self.changes)
        if self.ok:
            return f"With these changes it fits, with a peak of {peak}:"
        if not self.changes:
            return f"None of the available changes lowers the peak, so it stays at {peak}."
        return f"No combination of changes makes it fit. The lowest peak is {peak}, with these:"
