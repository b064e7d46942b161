"""The run log: its files, and writing and reading them."""
