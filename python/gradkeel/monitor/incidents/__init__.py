"""The batch behind a critical alert: keeping it, and running its step again."""
