"""Every use of a private name or a stack frame of torch, accelerate and the trainers.

Each module covers one topic and is imported on its own, because some import slow or optional
libraries. Tests in tests/compat fail when a library changes what is relied on here.
"""
