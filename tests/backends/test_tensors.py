"""These fail if torch changes the private interfaces that _backends/tensors.py uses."""

import torch
from torch._subclasses import FakeTensorMode

from gradkeel._compat.tensors import has_values, is_plain
from tests.helpers import Wrapper


def test_is_plain():
    assert is_plain(torch.ones(2))
    assert is_plain(torch.nn.Parameter(torch.ones(2)))
    assert not is_plain(Wrapper(torch.ones(2)))
    for transform in torch.func.functionalize, torch.func.vmap:
        seen = []
        transform(lambda x, seen=seen: seen.append(is_plain(x)) or x)(torch.ones(2))
        assert seen == [False]


def test_has_values():
    assert has_values(Wrapper(torch.ones(2)))
    assert not has_values(torch.ones(2, device="meta"))
    assert not has_values(FakeTensorMode().from_tensor(torch.ones(2)))
