"""Glue for other libraries. Each module is imported on its own."""
