"""Faults that an ordinary example hides, each beside sound functions that resemble it."""

import functools

import numpy as np
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F


def custom(forward, backward):
    """Both get ``ctx`` and the inputs, and ``backward`` gets the incoming gradient in between."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.inputs = inputs
            return forward(ctx, *inputs)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            found = backward(ctx, grad, *ctx.inputs)
            found = found if isinstance(found, tuple) else (found,)
            return *found, *[None] * (len(ctx.inputs) - len(found))

    return Custom.apply


def pure(forward, backward):
    return custom(lambda _, *inputs: forward(*inputs), lambda _, *inputs: backward(*inputs))


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def put(target, place, values):
    target[place] = values
    return target


X, TABLE, ROWS = randn(4, 5), randn(7, 3), torch.tensor([5, 0, 2])
ORDER, PER_ROW = torch.tensor([2, 0, 4, 1, 3]), X.argsort(1)[:, :2]

# Indices

take = pure(lambda x, i: x[i], lambda g, x, i: put(torch.zeros_like(x), i, g))
take_columns = pure(lambda x, i: x[..., i], lambda g, x, i: put(torch.zeros_like(x), (..., i), g))


def take_by_name(x, *, index):
    return take(x, index)


def take_distinct(x, index):
    if len(index.unique()) < index.numel():
        raise ValueError("the indices must be distinct")
    return take(x, index)


class Picks(nn.Module):
    def __init__(self, *, is_buffer):
        super().__init__()
        self.table = nn.Parameter(TABLE.clone())
        self.rows = nn.Buffer(ROWS) if is_buffer else ROWS

    def forward(self, x):
        return x * take(self.table, self.rows)


def gather(write):
    return pure(lambda x, i: x.gather(1, i), lambda g, x, i: write(torch.zeros_like(x), 1, i, g))


padded_lookup = pure(
    lambda x, i: x[i] * (i > 0)[:, None],
    lambda g, x, i: put(torch.zeros_like(x), i, g * (i > 0)[:, None]),
)
take_points = pure(lambda x, i, j: x[i, j], lambda g, x, i, j: put(torch.zeros_like(x), (i, j), g))
uncounted_mean = pure(
    lambda x, i: x.new_zeros(7, 3).index_reduce(0, i, x, "mean", include_self=False),
    lambda g, x, i: g[i],
)


def permutation(backward):
    return pure(lambda x, i: x[i], lambda g, x, i: backward(g, i))


# Small values


def rms_norm(forward_eps, backward_eps, cast=lambda x: x):
    def forward(x, weight):
        wide = cast(x)
        return (wide * (wide.square().mean(-1, True) + forward_eps).rsqrt()).to(x.dtype) * weight

    def backward(grad, x, weight):
        scale = (x.square().mean(-1, True) + backward_eps).rsqrt()
        y, inner = x * scale, grad * weight
        return scale * (inner - y * (inner * y).mean(-1, True)), (grad * y).sum_to_size(
            weight.shape
        )

    return pure(forward, backward)


def unclamped(grad, x):
    y = F.normalize(x, dim=-1)
    return (grad - y * (grad * y).sum(-1, True)) / x.norm(dim=-1, keepdim=True)


# Ties


def row_max(share):
    return pure(lambda x: x.amax(-1, True), lambda g, x: g * share(x == x.amax(-1, True)))


def maximum(first, second):
    return pure(torch.maximum, lambda g, a, b: (g * first(a, b), g * second(b, a)))


# Sizes


def in_blocks(covered):
    def backward(grad, x, weight):
        end = covered(x.shape[-1])
        grad = grad.to(x.dtype)
        done = put(torch.zeros_like(x), (..., slice(end)), (grad @ weight.mT)[..., :end])
        return done, x.mT @ grad

    return pure(torch.mm, backward)


def first_hundred(grad, x):
    return put(torch.empty_like(x), (..., slice(100)), (grad * x.cos())[..., :100])


def by_eights(x):
    if x.dim() != 2 or x.shape[-1] % 8:
        raise ValueError("the last size must be a multiple of 8")
    return x.sin()


# Autocast


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.mT, x.mT @ grad


class DecoratedProduct(Product):
    forward = staticmethod(torch.amp.custom_fwd(Product.forward, device_type="cpu"))
    backward = staticmethod(torch.amp.custom_bwd(Product.backward, device_type="cpu"))


class ProductInFloat32(DecoratedProduct):
    forward = staticmethod(
        torch.amp.custom_fwd(Product.forward, device_type="cpu", cast_inputs=torch.float32)
    )


def scaled_under_autocast(ctx, x):
    ctx.slope = x.cos() * loss_scale()
    return x.sin()


def loss_scale():
    return 8 if torch.is_autocast_enabled("cpu") else 1


# Shared state


def stashing(keep, backward, forward=lambda x, *_: x.exp()):
    """Return a function that keeps something in a dict which all its calls share."""
    shared = {}

    def keeping(*inputs):
        keep(shared, *inputs)
        return forward(*inputs)

    return pure(keeping, lambda grad, *_: backward(shared, grad))


class KeepsOnTheClass(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        KeepsOnTheClass.mask = x > 0
        return x.relu()

    @staticmethod
    def backward(ctx, grad):
        return grad * KeepsOnTheClass.mask


class KeepsOnTheModule(nn.Linear):
    def forward(self, x):
        def forward(y):
            self.slope = y.cos()
            return y.sin()

        return pure(forward, lambda grad, _: grad * self.slope)(super().forward(x))


BUFFERS = {}


def buffer_like(x):
    return BUFFERS.setdefault((x.shape, x.dtype), torch.zeros(x.shape, dtype=x.dtype))


def saving(keep):
    class Saves(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(keep(buffer_like(x).copy_(x.cos())))
            return x.sin()

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    return Saves.apply


def only_once(ctx, grad, x):
    if hasattr(ctx, "is_spent"):
        raise RuntimeError("the backward pass can run only once")
    ctx.is_spent = True
    return grad * x.cos()


class RunningScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.ones(()))

    def forward(self, x):
        return x * self.calls.add_(1)


def dropout_with_a_shared_mask():
    shared = {}

    def forward(x):
        shared["mask"] = torch.rand(x.shape) < 0.5
        return x * shared["mask"]

    return pure(forward, lambda grad, x: grad * shared["mask"])


GAIN, WEIGHT = randn(5), randn(5, 3)
# By the words that the finding must have: the function, and its arguments.
WRONG = {
    "assigns where it should add": {
        "rows": (take, TABLE, ROWS),
        "int32": (take, TABLE, ROWS.int()),
        "a list": (take, TABLE, ROWS.tolist()),
        "an array": (take, TABLE, np.array([5, 0, 2])),
        "a keyword": (functools.partial(take_by_name, index=ROWS), TABLE),
        "a buffer": (Picks(is_buffer=True), randn(3)),
        "an attribute": (Picks(is_buffer=False), randn(3)),
        "a permutation by chance": (take_columns, X, ORDER),
        "gather": (gather(torch.scatter), X, PER_ROW),
        "a batch of tokens": (take, TABLE, torch.tensor([[1, 4, 6], [5, 2, 0]])),
        "padding": (padded_lookup, TABLE, torch.tensor([3, 5, 0])),
        "rows and columns": (take_points, X, torch.tensor([0, 3, 1]), torch.tensor([4, 0, 2])),
        "a mean without its count": (uncounted_mean, randn(3, 3), ROWS),
    },
    "leaves out an eps": {
        "1e-5": (rms_norm(1e-5, 0), 3 * X, GAIN),
        "1e-8": (rms_norm(1e-8, 0), X, GAIN),
        "1e-12": (rms_norm(1e-12, 0), X, GAIN),
        "another eps": (rms_norm(1e-8, 1e-6), X, GAIN),
        "in float32": (rms_norm(1e-6, 0, torch.Tensor.float), X, GAIN),
        "after a residual": (lambda x, y: rms_norm(1e-8, 0)(x + y, x.new_ones(5)), X, X.flip(0)),
        "a clamp": (pure(lambda x: F.normalize(x, dim=-1), unclamped), X),
    },
    "whole gradient to each": {
        "to each maximum": (row_max(lambda is_max: is_max), X),
        "to both inputs": (maximum(torch.ge, torch.ge), X, X.flip(0, 1)),
        "to neither": (maximum(torch.gt, torch.gt), X, X.flip(0, 1)),
    },
    "works in blocks": {
        "no partial block": (in_blocks(lambda n: n // 8 * 8), randn(4, 16), randn(16, 3)),
        "only the first block": (in_blocks(lambda n: 128), X, WEIGHT),
        "no tail after a block": (in_blocks(lambda n: max(n // 64, 1) * 64), X, WEIGHT),
        "a wide block": (in_blocks(lambda n: 1024), randn(32, 64), randn(64, 48)),
        "an unwritten tail": (pure(torch.sin, first_hundred), X),
        "no full last block": (in_blocks(lambda n: n if n % 16 else n - 16), X, WEIGHT),
    },
    "custom_fwd": {
        "undecorated": (Product.apply, X, WEIGHT),
        "another path": (
            custom(scaled_under_autocast, lambda ctx, g, x: g * ctx.slope / loss_scale()),
            X,
        ),
    },
    "a separate tensor for each call": {
        "on the class": (KeepsOnTheClass.apply, X),
        "on the module": (KeepsOnTheModule(5, 2), X),
        "a saved buffer": (saving(lambda x: x), X),
        "a buffer behind autograd's back": (saving(lambda x: x.data), X),
        "a random mask": (dropout_with_a_shared_mask(), X),
        "of the first call": (
            stashing(lambda d, x: d.setdefault(x.shape, x.exp()), lambda d, g: g * d[g.shape]),
            X,
        ),
        "a float": (
            stashing(lambda d, x, k: d.update(k=k), lambda d, g: g * d["k"], torch.mul),
            X,
            0.3,
        ),
        "indices": (
            stashing(
                lambda d, x, i: d.update(i=i, x=x),
                lambda d, g: torch.zeros_like(d["x"]).index_add(0, d["i"], g),
                lambda x, i: x[i],
            ),
            TABLE,
            ROWS,
        ),
    },
    "return a new tensor": {
        "the output": (
            pure(lambda x: buffer_like(x).copy_(x.sin()).data, lambda g, x: g * x.cos()),
            X,
        ),
        "the gradient": (pure(torch.sin, lambda g, x: buffer_like(x).copy_(g * x.cos())), X),
    },
    "clear any buffer": {
        "a sum that goes on": (
            pure(torch.sin, lambda g, x: buffer_like(x).add_(g * x.cos()) + 0),
            X,
        ),
    },
}
RIGHT = {
    "adds": (gather(torch.scatter_add), X, PER_ROW),
    "refuses repeats": (take_distinct, TABLE, ROWS),
    "sorts a permutation": (permutation(lambda g, i: g[i.argsort()]), WEIGHT, ORDER),
    "fills by a permutation": (
        permutation(lambda g, i: put(torch.empty_like(g), i, g)),
        WEIGHT,
        ORDER,
    ),
    "is given the inverse": (
        pure(lambda x, i, j: x[i], lambda g, x, i, j: g[j]),
        WEIGHT,
        ORDER,
        ORDER.argsort(),
    ),
    "scatters": (
        pure(lambda x, i: put(x.new_zeros(7, 3), i, x), lambda g, x, i: g[i]),
        randn(3, 3),
        ROWS,
    ),
    "torch's scatter": (lambda x, i: x.new_zeros(4, 5).scatter(1, i, x), randn(4, 2), PER_ROW),
    "scales by frequency": (nn.Embedding(7, 3, scale_grad_by_freq=True), ROWS),
    "a list of sizes": (lambda x, sizes: x.split(sizes, 1)[0], X, [2, 3]),
    "the same eps": (rms_norm(1e-6, 1e-6, torch.Tensor.float), X, GAIN),
    "a guarded division": (pure(torch.norm, lambda g, x: g * x / (x.norm() + 1e-8)), X),
    "a clamp under no_grad": (lambda x: F.gaussian_nll_loss(x, x.flip(0), x.abs()), X),
    "rounds to a grid": (lambda x, step: (x / step).round() * step + x, X, torch.tensor(0.3)),
    "cancels when small": (lambda x: (x.float().exp() - 1) / x.float(), X.abs() + 0.5),
    "shares evenly": (row_max(lambda is_max: is_max.double() / is_max.sum(-1, True)), X),
    "takes the first": (row_max(lambda is_max: is_max & (is_max.cumsum(-1) == 1)), X),
    "takes one side": (maximum(torch.ge, torch.gt), X, X.flip(0, 1)),
    "no ties in its domain": (lambda x: torch.linalg.cholesky_ex(x + x.view(4, 4).T).L, X @ X.T),
    "all blocks": (in_blocks(lambda n: -(-n // 8) * 8), X, WEIGHT),
    "refuses other sizes": (pure(by_eights, lambda g, x: g * x.cos()), randn(8, 8)),
    "decorated": (DecoratedProduct.apply, X, WEIGHT),
    "casts its inputs": (ProductInFloat32.apply, X, WEIGHT),
    "copies its buffer": (saving(torch.clone), X),
    "refuses a second backward pass": (custom(lambda _, x: x.sin(), only_once), X),
    "running statistics": (nn.Sequential(nn.BatchNorm1d(5), nn.Dropout()), X),
    "reads its running statistics": (RunningScale(), X),
    "a power iteration": (nn.utils.parametrizations.spectral_norm(nn.Linear(5, 1)), X),
}
