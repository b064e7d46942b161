import contextlib

import numpy as np
import torch

from gradkeel._backends.torch_ops.residuals import exact_weights
from tests import helpers
from tests.helpers import TOLERANCE, params_of
from tests.oracle import Oracle, to_numpy

GPU = torch.device("cuda", 0)
DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.float16
# Empty, scalar, shorter than a pack, ragged, and several blocks.
SHAPES = 0, (), 3, (33, 5), 8193, 30_001


def make_params(*shapes, device=GPU, **options):
    params = helpers.make_params(*shapes, **options)
    return [torch.nn.Parameter(param.detach().to(device)) for param in params]


def set_grads(params, seed, scale=1.0):
    """As the CPU tests do. A gradient that is there keeps its memory, as a graph needs."""
    twins = [torch.empty(param.shape, dtype=param.dtype) for param in params]
    helpers.set_grads(twins, seed, scale)
    for param, twin in zip(params, twins, strict=True):
        if param.grad is None:
            param.grad = torch.empty_like(param)
        param.grad.copy_(twin.grad)


def poison(param, value=torch.nan, at=-1):
    param.grad.view(-1)[at].fill_(value)


def train(optimizer, seeds):
    for seed in seeds:
        set_grads(params_of(optimizer), seed)
        optimizer.step()


def snapshot(optimizer):
    """Return a copy on the host of everything that a step may write."""
    return [
        {
            key: value.detach().to("cpu", copy=True)
            for key, value in {"param": param, **optimizer.state.get(param, {})}.items()
        }
        for param in params_of(optimizer)
    ]


class Oracles:
    """Follows an optimizer's parameters on the gradients that they have now."""

    def __init__(self, params, max_grad_norm=None, **settings):
        self.params, self.max_grad_norm = params, max_grad_norm or np.inf
        self.each = [Oracle(param.cpu(), **settings) for param in params]

    def step(self):
        grads = [param.grad.cpu() for param in self.params]
        self.norm = np.linalg.norm(np.concatenate([to_numpy(grad).ravel() for grad in grads]))
        for oracle, grad in zip(self.each, grads, strict=True):
            oracle.step(grad, min(1, self.max_grad_norm / (self.norm + 1e-6)))

    def check(self, optimizer):
        for state, oracle in zip(snapshot(optimizer), self.each, strict=True):
            assert state["step"] == oracle.t
            weights = state["param"]
            if "residual" in state:
                weights = exact_weights(weights, state["residual"])
            pairs = (
                (weights, oracle.p),
                (state["exp_avg"], oracle.m),
                (state["exp_avg_sq"], oracle.v),
            )
            for actual, expected in pairs:
                tolerance = TOLERANCE[actual.dtype] * np.abs(expected).max(initial=0)
                np.testing.assert_allclose(to_numpy(actual), expected, rtol=0, atol=tolerance)


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode(2)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(0)


def keep_busy():
    """Queue some tenths of a second of work, so that what follows stays behind the host."""
    torch.cuda._sleep(500_000_000)
