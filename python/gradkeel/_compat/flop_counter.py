"""The formulas that libraries of kernels have registered with torch's FLOP counter."""

from typing import Any


def registered_flop_formula(operator: Any) -> Any:
    """Return a function of the operator's arguments and ``out_val``, or None."""
    from torch.utils.flop_counter import flop_registry

    return flop_registry.get(getattr(operator, "overloadpacket", None))
