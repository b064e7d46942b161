"""Functions with a wrong, a missing or a right backward pass, by the check that should tell."""

import numpy as np
import torch
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def function(forward, backward):
    """``backward`` gets the incoming gradients and then the inputs."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, *grads):
            return backward(*grads, *ctx.saved_tensors)

    return Custom.apply


def packed(x):
    """Read memory as a kernel that ignores strides does."""
    return x if x.is_contiguous() else x.as_strided(x.shape, torch.empty(x.shape).stride())


def scratching(grad, x):
    result = grad * x.cos()
    x.data.zero_()
    return result


def only_in(dtype, wrong, right):
    return lambda grad, x: grad * (wrong if x.dtype == dtype else right)(x)


def unimplemented(*_):
    raise NotImplementedError("no kernel")


class SavesItsSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope


class DeclaresNoSecondOrder(SavesItsSlope):
    backward = staticmethod(once_differentiable(SavesItsSlope.backward))


class UsesUpItsSlope(SavesItsSlope):
    backward = staticmethod(once_differentiable(lambda ctx, grad: ctx.slope.mul_(grad)))


class Drops(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.keep = torch.from_numpy(np.random.rand(*x.shape, 1) < 0.7)[..., 0]
        return x * ctx.keep

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.keep


class ForgetsWhatIsNeeded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        return a - b

    @staticmethod
    def backward(ctx, grad):
        return grad, -grad if ctx.needs_input_grad[0] else grad


def averaging(grad, a, b):
    return (grad * b).sum_to_size(a.shape), (grad * a).sum_to_size(b.shape) * b.numel() / a.numel()


def softmax_by_second_axis(grad, x):
    y = x.softmax(-1)
    return y * (grad - (grad * y).sum(min(1, x.dim() - 1), keepdim=True))


def sinc_slope(grad, x):
    return grad * ((torch.pi * x).cos() - x.sinc()) / x


def one_sided(grad, a, b):
    return (grad * (a >= b)).sum_to_size(a.shape), (grad * (a < b)).sum_to_size(b.shape)


# The function, its number of inputs, and a check that must fail.
WRONG = {
    "slightly off": (function(torch.sin, lambda g, x: 1.002 * g * x.cos()), 1, "values"),
    "averages a broadcast": (function(torch.mul, averaging), 2, "values"),
    "assumes two axes": (function(lambda x: x.softmax(-1), softmax_by_second_axis), 1, "values"),
    "clips when large": (function(torch.square, lambda g, x: 2 * g * x.clamp(-9, 9)), 1, "values"),
    "ignores an output": (
        function(lambda x: (x.sin(), x.cos()), lambda g, _, x: g * x.cos()),
        1,
        "values",
    ),
    "mixes up what is needed": (ForgetsWhatIsNeeded.apply, 2, "values"),
    "packed input": (function(torch.sin, lambda g, x: g * packed(x).cos()), 1, "layout"),
    "packed gradient": (function(torch.sin, lambda g, x: packed(g) * x.cos()), 1, "layout"),
    "views the gradient": (function(torch.neg, lambda g, x: -g.view(-1).view_as(x)), 1, "layout"),
    "bfloat16": (function(torch.sin, only_in(torch.bfloat16, torch.sin, torch.cos)), 1, "dtype"),
    "float32": (
        function(torch.exp, only_in(torch.float32, lambda x: 1.02 * x.exp(), torch.exp)),
        1,
        "dtype",
    ),
    "ignores the gradient": (function(torch.sin, lambda g, x: x.cos()), 1, "incoming_gradient"),
    "overwrites the input": (function(torch.sin, scratching), 1, "overwrite"),
    "overwrites the gradient": (function(torch.sin, lambda g, x: g.mul_(x.cos())), 1, "overwrite"),
    "overwrites what it saved": (UsesUpItsSlope.apply, 1, "overwrite"),
    "overflows": (function(F.softplus, lambda g, x: g * x.exp() / (1 + x.exp())), 1, "finite"),
    "NaN behind a where": (lambda x: torch.where(x > 0, x.sqrt(), x), 1, "finite"),
    "NaN at zero": (function(torch.sinc, sinc_slope), 1, "finite"),
    "clips the gradient": (
        function(torch.neg, lambda g, x: -g.clamp(-5, 5)),
        1,
        "incoming_gradient",
    ),
    "misreads a sum's": (
        function(torch.neg, lambda g, x: -g * any(g.stride() or [1])),
        1,
        "layout",
    ),
    "skips a scalar": (
        function(torch.add, lambda g, a, b: (g, g * (b.dim() >= a.dim() - 1))),
        2,
        "values",
    ),
    "large in float32": (
        function(
            torch.square, only_in(torch.float32, lambda x: 2 * x.clamp(-9, 9), lambda x: 2 * x)
        ),
        1,
        "dtype",
    ),
    "behind an offset": (
        function(
            lambda x: x.sin() + 100, only_in(torch.bfloat16, lambda x: 2 * x.cos(), torch.cos)
        ),
        1,
        "dtype",
    ),
    "flat second order": (SavesItsSlope.apply, 1, "second_order"),
}
RIGHT = {
    "a kink": (function(torch.maximum, one_sided), 2),
    "float32 inside": (lambda x: x.float().tanh().to(x.dtype), 1),
    "a 16-bit result": (lambda x: x.sin().bfloat16(), 1),
    "torch's randomness": (F.dropout, 1),
    "numpy's randomness": (Drops.apply, 1),
    "no second order": (DeclaresNoSecondOrder.apply, 1),
    "edges of the domain": (torch.acos, 1),
    "steps": (lambda x: x * x.floor(), 1),
    "in place": (lambda x: x.mul_(2).tanh_(), 1),
    "two rows to normalize": (lambda x: F.batch_norm(x, None, None, training=True), 1),
    "saturation": (lambda x: (x.softmax(-1) * x.log_softmax(-1)).sum(), 1),
    "bfloat16 inside": (lambda x: x * x.bfloat16().sigmoid().to(x.dtype), 1),
    "a reentrant checkpoint": (lambda x: checkpoint(torch.sin, x, use_reentrant=True), 1),
    "a cube inside": (lambda x: x * (1 + (0.8 * (x + 0.04 * x**3)).tanh()), 1),
    "a detached extra": (lambda x: (x.sin(), x.mean().detach()), 1),
    "attention": (lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3), 1),
    "ties": (lambda x: x.sort().values.cumsum(-1), 1),
    "cancellation": (lambda x: F.layer_norm(x, x.shape[-1:]), 1),
}
