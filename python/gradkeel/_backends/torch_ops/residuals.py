"""16-bit weights and their residuals in torch operations. csrc/cpu/storage.h explains them."""

import torch
from torch import Tensor

from gradkeel._backends.torch_ops.codecs import NAN_BITS

_FLOAT16_LIMIT = 4095


def exact_weights(values: Tensor, residual: Tensor) -> Tensor:
    """Return the float32 weights that 16-bit values and their residual make up."""
    rounded = values.float()
    exact = (rounded.view(torch.int32) + residual).view(torch.float32)
    belongs = (rounded != 0) & rounded.isfinite()
    if values.dtype == torch.float16:
        belongs &= (residual >= -_FLOAT16_LIMIT) & (residual <= _FLOAT16_LIMIT)
    return torch.where(belongs, exact, rounded)


def store_weights(exact: Tensor, values: Tensor, residual: Tensor) -> None:
    """Round float32 weights into ``values``, and keep what that loses in ``residual``."""
    bits = exact.view(torch.int32)
    if values.dtype == torch.bfloat16:
        bits = bits.clamp_max(NAN_BITS)  # A GPU's NaN would carry into the sign.
        rounded = (bits + 0x8000) & -0x10000
        residual.copy_(bits - rounded)
    else:
        rounded = exact.half().float().view(torch.int32)
        residual.copy_((bits - rounded).clamp_(-_FLOAT16_LIMIT, _FLOAT16_LIMIT))
    # A copy that also converts to float16 would lose the sign of a lazily negated view.
    values.copy_(rounded.view(torch.float32).to(values.dtype))
