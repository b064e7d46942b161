"""The largest attention logit of a block, fused attention included."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gradkeel._compat.dispatch import unobserved
from gradkeel._compat.tensors import without_autocast
from gradkeel.monitor.collect.subsample import own_values

# A fused kernel keeps its logits to itself, so they are computed again, up to this many. Beyond
# that, each head contributes its longest queries, which tend to have the largest.
_MAX_LOGITS = 1 << 22
_MIN_QUERIES = 8


class AttentionWatch(TorchFunctionMode):
    """Notes the largest logit of each attention that runs inside the block.

    Attributes:
        found: Each largest logit, with the type that the model computes it in.
    """

    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[Tensor, torch.dtype]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)  # First, so that bad arguments get torch's own error.
        if not torch.compiler.is_compiling() and (find := _FINDERS.get(func)):
            with torch.no_grad(), unobserved(), without_autocast():
                if found := find(*args, **kwargs):
                    self.found.append(found)
        return result


_Found = tuple[Tensor, torch.dtype] | None


def _are_readable(*tensors: Tensor) -> bool:
    return all(own_values(tensor) is tensor for tensor in tensors)


def _of_softmax(input: Tensor, dim: int | None = None, *_: Any, **__: Any) -> _Found:
    """Attention by hand shows in its shape: it has heads, or as many keys as queries."""
    is_attention = input.ndim > 3 or (input.ndim == 3 and input.size(1) == input.size(2))
    if not (is_attention and dim in (-1, input.ndim - 1) and _are_readable(input)):
        return None
    return input.amax(), input.dtype


def _of_fused(
    query: Tensor,
    key: Tensor,
    value: object = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    **_: Any,
) -> _Found:
    if not _are_readable(query, key):
        return None
    if query.ndim > 2 and key.ndim > 2 and 1 < key.size(-3) < query.size(-3):
        key = key.repeat_interleave(query.size(-3) // key.size(-3), dim=-3)
    queries, keys = query.size(-2), key.size(-2)
    heads = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    query = query.expand(*heads, -1, -1)
    rows = torch.arange(queries, device=query.device).expand(*heads, -1)[..., None]
    if (count := max(_MAX_LOGITS // (heads.numel() * keys), _MIN_QUERIES)) < queries:
        lengths = torch.linalg.vector_norm(query, dim=-1, keepdim=True, dtype=_wide(query))
        rows = lengths.topk(count, dim=-2, sorted=False).indices
        query = query.take_along_dim(rows, dim=-2)
    scale = 1 / math.sqrt(query.size(-1)) if scale is None else scale
    logits = (query.to(_wide(query)) * scale) @ key.to(_wide(query)).mT
    if is_causal:
        logits.masked_fill_(torch.arange(keys, device=rows.device) > rows, -math.inf)
    # A subclass, such as a causal bias, has no values to add.
    if attn_mask is not None and type(attn_mask) is Tensor:
        mask = attn_mask.expand(*heads, queries, keys)
        mask = mask.take_along_dim(rows, dim=-2) if count < queries else mask
        logits = (
            logits.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else logits + mask
        )
    return logits.amax(), query.dtype


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _of_multi_head(query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> _Found:
    """A mode does not see what this function calls, so its projections are repeated here."""
    if len(args) < 5:  # nn.MultiheadAttention passes these by position.
        return None
    _, width, heads, weight, bias = args[:5]
    weights = weight.chunk(3) if weight is not None else [kwargs[f"{x}_proj_weight"] for x in "qk"]
    biases = (None, None) if bias is None else bias.chunk(3)
    if not _are_readable(query, key, *weights):
        return None

    def projected(x: Tensor, index: int) -> Tensor:
        own_bias, wide = biases[index], _wide(x)
        x = functional.linear(x.to(wide), weights[index].to(wide))
        x = x if own_bias is None else x + own_bias
        return x.reshape(len(x), -1, heads, width // heads).permute(1, 2, 0, 3)

    queries, keys = projected(query, 0), projected(key, 1)
    mask = None
    if (given := kwargs.get("attn_mask")) is not None:
        mask = _additive(given if given.ndim == 2 else given.unflatten(0, (-1, heads)))
    if (given := kwargs.get("key_padding_mask")) is not None:
        padding = _additive(given.reshape(-1, 1, 1, keys.size(-2)))
        mask = padding if mask is None else mask + padding
    found = _of_fused(queries, keys, attn_mask=mask)
    return found and (found[0], query.dtype)


def _additive(mask: Tensor) -> Tensor:
    return torch.where(mask, -math.inf, 0.0) if mask.dtype == torch.bool else mask


_FINDERS: dict[Any, Callable[..., _Found]] = {
    functional.softmax: _of_softmax,
    torch.softmax: _of_softmax,
    Tensor.softmax: _of_softmax,
    functional.scaled_dot_product_attention: _of_fused,
    functional.multi_head_attention_forward: _of_multi_head,
}
