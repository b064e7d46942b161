"""The same values in other memory."""

import torch
from torch import Tensor

CONTIGUOUS, TRANSPOSED, STRIDED, EXPANDED = "contiguous", "transposed", "strided", "expanded"
CHANNELS_LAST = "channels_last"
# The gradients of sum(-1) and sum(). EXPANDED is that of sum(0).
EXPANDED_ROWS, EXPANDED_WHOLLY = "expanded along rows", "expanded from one"


def fitted(values: Tensor, layout: str) -> Tensor:
    """Return values that the layout can hold: an expanded tensor repeats its first slice."""
    return lay_out(values, layout).contiguous() if layout.startswith(EXPANDED) else values


# Reproducers include this function's source, so it may use nothing but torch. Each storage has
# room for all elements, so a kernel that ignores strides is wrong and no worse.
def lay_out(x: torch.Tensor, layout: str) -> torch.Tensor:
    """Return a copy in this layout."""
    if layout == "contiguous" or not (x.dim() and x.numel()):
        return x.clone(memory_format=torch.contiguous_format)
    if layout.startswith("expanded"):
        part = x[:1] if layout == "expanded" else x[..., :1]
        part = x[(slice(1),) * x.dim()] if layout == "expanded from one" else part
        room = torch.cat([part.flatten(), x.new_zeros(x.numel())])
        return room[: part.numel()].view(part.shape).expand(x.shape)
    if layout == "strided":
        return x.new_zeros(*x.shape, 2)[..., 1].detach().copy_(x)
    if layout == "channels_last" and x.dim() == 4:
        return x.clone(memory_format=torch.channels_last)
    return x.new_zeros(x.shape[::-1]).permute(list(range(x.dim()))[::-1]).detach().copy_(x)
