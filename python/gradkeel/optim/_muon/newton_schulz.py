"""Orthogonalizing matrices with torch's products, by the iteration of ``torch.optim.Muon``.

For a wide matrix X with the Gram matrix G = X Xᵀ, a step is X ← (a + b G + c G²) X. Five steps
bring all but the smallest singular values to between 0.7 and 1.2.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from gradkeel._compat.tensors import cpu_has_bfloat16_products
from gradkeel._tensors import arithmetic_dtype

_A, _B, _C = 3.4445, -4.7750, 2.0315
_STEPS = 5
# A matrix with a smaller norm is divided by this instead, so that zeros stay zeros.
_MIN_NORM = 1e-7
# About the root mean square of an update of AdamW, so that one learning rate serves both.
_TARGET_RMS = 0.2

# With fewer rows, a CPU's bfloat16 products lose more in preparation than they gain.
_MIN_BFLOAT16_ROWS = 256
# The largest matrix that a CPU batches, and the largest batch on each kind of device, in elements.
_CPU_BATCHED, _CPU_BATCH, _DEVICE_BATCH = 2**16, 2**18, 2**25
# A CPU works out a symmetric product in this many bands, each a multiple of this many rows.
_BANDS, _BAND_ROWS = 5, 128


def product_dtype(dtype: torch.dtype, device: torch.device, shape: Sequence[int]) -> torch.dtype:
    """Return the fastest type that is precise enough. Float64 parameters keep theirs."""
    if dtype == torch.float64:
        return dtype
    if device.type == "cuda":
        is_fast = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        is_large = min(shape) >= _MIN_BFLOAT16_ROWS
        is_fast = device.type == "cpu" and is_large and cpu_has_bfloat16_products()
    return torch.bfloat16 if is_fast else arithmetic_dtype(dtype)


def cost_of(shape: Sequence[int]) -> int:
    """Return a number that is proportional to the work for one matrix."""
    short, long = sorted(shape)
    return short * short * (2 * long + short)


def orthogonalize(directions: Sequence[Tensor]) -> None:
    """Orthogonalize and scale each tensor in place, viewed as the matrix ``flatten(1)``."""
    alike = defaultdict(list)
    for direction in directions:
        alike[direction.shape, direction.dtype, direction.device].append(direction)
    for same in alike.values():
        size = _batch_size(same[0])
        for start in range(0, len(same), size):
            _orthogonalize_batch(same[start : start + size])


def _batch_size(matrix: Tensor) -> int:
    if matrix.is_cpu:
        return _CPU_BATCH // matrix.numel() if matrix.numel() <= _CPU_BATCHED else 1
    return max(_DEVICE_BATCH // matrix.numel(), 1)


def _orthogonalize_batch(directions: list[Tensor]) -> None:
    first = directions[0]
    rows, columns = len(first), first[0].numel()
    # Torch copies slices and transposes less often, and faster, for a matrix than for a batch.
    matrices = _stacked(directions).squeeze(0)
    matrices = matrices.to(product_dtype(first.dtype, first.device, (rows, columns)))
    matrices = (matrices.mT if rows > columns else matrices).contiguous()
    matrices = _iterate(_normalize(matrices), _TARGET_RMS * math.sqrt(max(rows, columns)))
    matrices = (matrices.mT if rows > columns else matrices)[..., :rows, :columns]
    for direction, matrix in zip(
        directions, matrices if matrices.ndim == 3 else [matrices], strict=False
    ):
        direction.copy_(matrix.unflatten(1, first.shape[1:]))


def _stacked(directions: list[Tensor]) -> Tensor:
    """Stack the matrices. On a CPU, small ones are padded with zeros, and a lone one is repeated.

    A CPU's rounding depends on whether a product is in a batch, and on its alignment in a cache
    line. Keeping both fixed makes step_in_backward() and other ranks bit-identical to an ordinary
    step.
    """
    if not (directions[0].is_cpu and _batch_size(directions[0]) > 1):
        return torch.stack(directions).flatten(2)
    matrices = torch.stack(directions * 2 if len(directions) == 1 else directions).flatten(2)
    rows, columns = (-size % 4 for size in matrices.shape[1:])
    return functional.pad(matrices, (0, columns, 0, rows)) if rows or columns else matrices


def _normalize(matrices: Tensor) -> Tensor:
    """Divide each by its norm, in place."""
    flat = matrices.flatten(-2)
    peaks = torch.maximum(flat.amax(-1, keepdim=True), -flat.amin(-1, keepdim=True))
    # Dividing by a power of two loses nothing, and keeps the squares from overflowing.
    powers = peaks.clamp_min_(_MIN_NORM).log2_().floor_().exp2_()
    norms = torch.linalg.vector_norm(flat.div_(powers), dim=-1, keepdim=True)
    flat.div_(norms.clamp_min_(_MIN_NORM / powers))
    return matrices


def _iterate(matrices: Tensor, scale: float) -> Tensor:
    runs = _runs_of_steps(matrices)
    for index, steps in enumerate(runs):
        gram, alpha = _symmetric_product(matrices, matrices), scale if index == len(runs) - 1 else 1
        if steps == 1:  # Adding a to the diagonal first would double the error in bfloat16.
            factor, beta = _symmetric_product(gram, gram, add=gram), _A
        else:
            factor, beta = _factor_for(gram, steps), 0
        matrices = _add_product(matrices, factor, matrices, alpha * beta, alpha)
    return matrices


def _runs_of_steps(matrices: Tensor) -> tuple[int, ...]:
    """Return how many steps to take at a time on the Gram matrix alone.

    That saves work if the matrix is much wider than its Gram matrix. But each step of a run
    multiplies rounding errors by up to a², and the iteration diverges from a singular value of
    1.27. So runs are short, and only for products that keep all of float32's bits.
    """
    is_precise = matrices.dtype == torch.float64 or (
        matrices.dtype == torch.float32
        and matrices.is_cpu
        and torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    )
    return (2, 3) if is_precise and matrices.size(-1) > 1.5 * matrices.size(-2) else (1,) * _STEPS


def _factor_for(gram: Tensor, steps: int) -> Tensor:
    """Return F such that ``steps`` iterations turn X into F X, where ``gram`` is X Xᵀ."""
    factor = _symmetric_product(gram, gram, add=gram)
    factor.diagonal(dim1=-2, dim2=-1).add_(_A)
    if steps == 1:
        return factor
    next_gram = _symmetric_product(_symmetric_product(factor, gram), factor)
    return _symmetric_product(_factor_for(next_gram, steps - 1), factor)


def _symmetric_product(left: Tensor, right: Tensor, add: Tensor | None = None) -> Tensor:
    """Return the product ``left @ right.mT``, which must be symmetric.

    With ``add``, return ``b * add + c * product`` instead.

    A CPU is limited by arithmetic, so it multiplies out little more than the upper triangle.
    """

    def block(rows: slice, columns: slice) -> Tensor:
        factors = left[..., rows, :], right[..., columns, :].mT
        if add is None:
            return torch.matmul(*factors)
        return _add_product(add[..., rows, columns], *factors, _B, _C)

    size = left.size(-2)
    if not left.is_cpu or size < 3 * _BAND_ROWS:
        return block(slice(None), slice(None))
    height = _BAND_ROWS * math.ceil(size / (_BANDS * _BAND_ROWS))
    product = left.new_empty(*left.shape[:-1], size)
    for start in range(0, size, height):
        end = start + height
        product[..., start:end, start:] = band = block(slice(start, end), slice(start, None))
        product[..., end:, start:end] = band[..., height:].mT
    return product


def _add_product(add: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> Tensor:
    function = torch.addmm if left.ndim == 2 else torch.baddbmm
    return function(add, left, right, beta=beta, alpha=alpha)
