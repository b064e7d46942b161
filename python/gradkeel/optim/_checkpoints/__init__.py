"""Saving and loading the optimizer's state."""
