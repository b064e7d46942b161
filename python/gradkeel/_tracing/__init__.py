"""Watching torch run: each operation, where in the user's code it is, and what it changes."""
