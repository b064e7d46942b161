"""A whole audit of one function, beside torch's check of a single case."""

import pytest
import torch
from torch.autograd import gradcheck

from gradkeel import audit_function


@pytest.mark.parametrize("shape", [(4, 5), (32, 64)], ids=str)
def test_audit_function(race, shape):
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    peers = {"one `gradcheck`": lambda: gradcheck(torch.tanh, x)}
    race("`audit_function` of tanh", str(shape), lambda: audit_function(torch.tanh, x), peers, 10)
