"""The native kernels and their plain-torch counterparts."""
