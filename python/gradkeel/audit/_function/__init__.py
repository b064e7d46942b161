"""The audit of one function."""
