"""What a GradScaler has done to the gradients, read without waiting for the device."""

from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer


def scale_in_gradients(scaler: GradScaler, optimizer: Optimizer | None) -> Tensor | None:
    """Return the factor that gradients still carry, or None if they are unscaled."""
    if not scaler.is_enabled():
        return None
    states = scaler._per_optimizer_states
    # The scaler may know the optimizer by a wrapper. Then any unscaling has to count.
    relevant = [states[id(optimizer)]] if id(optimizer) in states else states.values()
    is_unscaled = any(state["stage"] is not OptState.READY for state in relevant)
    return None if is_unscaled else scaler._scale


def scaling_left_to(optimizer: Optimizer | None) -> tuple[bool, Tensor | None]:
    """In a step, return whether a scaler has left skipping to a fused optimizer, and the scale."""
    may_skip = getattr(optimizer, "found_inf", None) is not None
    return may_skip, getattr(optimizer, "grad_scale", None)
