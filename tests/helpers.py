import copy
import json
import os
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from tests.oracle import to_numpy

TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-11}
ROOT = Path(__file__).parents[1]


def scripted(model):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this version of torch has removed torch.jit.script")
    return torch.jit.script(model)


def run(*command, cwd=None, **variables):
    """Return the output of a command that must succeed. It finds this environment's tools."""
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    env = os.environ | {"PATH": path} | variables
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def changed_somewhere(data, saved):
    """Return the JSON of plain data, with one field or item at any depth replaced by junk."""
    holder, key = saved, data.draw(st.sampled_from(sorted(saved)))
    while isinstance(inner := holder[key], dict | list) and inner and data.draw(st.integers(0, 5)):
        keys = sorted(inner) if isinstance(inner, dict) else range(len(inner))
        holder, key = inner, data.draw(st.sampled_from(keys))
    junk = [None, 0, 7, -1, 1e300, 10**400, "", "view", [], [0], ["view"], {}]
    holder[key] = data.draw(st.sampled_from(junk))
    return json.dumps(saved)


def make_params(*shapes, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.nn.Parameter(torch.randn(s, dtype=dtype, generator=generator)) for s in shapes]


def set_grads(params, seed, scale=1.0):
    """Give random gradients, whose entropy varies with the seed."""
    generator = torch.Generator().manual_seed(1000 + seed)
    for param in params:
        grad = torch.randn(param.shape, dtype=torch.float64, generator=generator)
        param.grad = (grad * grad.abs() ** (seed % 3) * scale).to(param.dtype)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, seeds):
    for seed in seeds:
        set_grads(params_of(optimizer), seed)
        optimizer.step()


def snapshot(optimizer):
    """Return a copy of everything that a step may write."""
    params = params_of(optimizer)
    return copy.deepcopy([{"param": p.detach(), **optimizer.state.get(p, {})} for p in params])


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_matches(optimizer, param, oracle):
    """Compare weights, moments and step count, each relative to its largest element."""
    state = optimizer.state[param]
    assert state["step"] == oracle.t
    pairs = (param, oracle.p), (state["exp_avg"], oracle.m), (state["exp_avg_sq"], oracle.v)
    for actual, expected in pairs:
        tolerance = TOLERANCE[actual.dtype] * np.abs(expected).max(initial=0)
        np.testing.assert_allclose(to_numpy(actual), expected, rtol=0, atol=tolerance)


def _embedded(values, pick, shape):
    view = pick(torch.full(shape, 7, dtype=values.dtype))
    return view.copy_(values)


# Each gives a tensor of at least two dimensions the same values in other memory.
LAYOUTS = {
    "contiguous": lambda x: x.clone(),
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "gaps": lambda x: _embedded(x, lambda b: b[..., ::2], (*x.shape[:-1], 2 * x.shape[-1])),
    "unaligned": lambda x: _embedded(x, lambda b: b[1:].view(x.shape), (x.numel() + 1,)),
    "negated": lambda x: torch._neg_view(-x),
}


class Wrapper(torch.Tensor):
    """A wrapper subclass: like DTensor, it has a null data pointer."""

    @staticmethod
    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        unwrapped = torch.utils._pytree.tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        result = func(*unwrapped[0], **unwrapped[1])
        return torch.utils._pytree.tree_map_only(torch.Tensor, cls, result)
