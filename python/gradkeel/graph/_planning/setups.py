"""A combination of changes to a training step."""

from typing import NamedTuple

# The chunks of a chunked loss.
CHUNKS = 8


class Setup(NamedTuple):
    """A combination of changes. Each field is a kind of change, and its default changes nothing.

    Attributes:
        accumulation: The size of a micro-batch.
        checkpointing: How many blocks are checkpointed, counting from the model's first.
        sharding: The number of ranks.
    """

    fused: bool = False
    step_in_backward: bool = False
    state_bits: int | None = None
    chunked_loss: bool = False
    autocast: bool = False
    accumulation: int | None = None
    checkpointing: int = 0
    sharding: int = 1

    def kinds(self) -> list[str]:
        """Return the changes that it makes."""
        return [kind for kind in self._fields if getattr(self, kind) != self._field_defaults[kind]]

    def without(self, *kinds: str) -> "Setup":
        return self._replace(**{kind: self._field_defaults[kind] for kind in kinds})

    def of_the_passes(self) -> "Setup":
        """Return the changes that show in a capture of the forward and the backward pass."""
        return self.without("fused", "step_in_backward", "state_bits", "sharding")


class Head(NamedTuple):
    """The linear layer whose output goes straight into a cross-entropy."""

    path: str
    classes: int
