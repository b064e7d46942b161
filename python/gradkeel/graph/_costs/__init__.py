"""The type, FLOPs and memory traffic of one operator."""
