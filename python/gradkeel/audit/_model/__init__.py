"""The audit of one model."""
