"""Whether a training step fits in memory, and what to change if it does not."""
