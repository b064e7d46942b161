"""The tools that undo a run, on a model under FSDP2."""

import pytest
import torch

from gradkeel import audit_model, capture_graph
from tests.distributed.setups import make_model, spread, train, weights
from tests.helpers import assert_identical


def a_capture_changes_nothing(steps):
    run, reference = (spread("fsdp2", make_model()) for _ in range(2))
    (model, optimizer, _), x = run, torch.ones(2, 4, 7)

    def function():
        loss = model(x).sum()
        if steps:
            loss.backward()
            optimizer.step()

    for each in run, reference:
        train(each, [0])
    with torch.no_grad():
        model(x)  # This leaves the parameters gathered.
    assert audit_model(model, lambda: model(x.cumsum(-1)).sum(), optimizer).ok
    capture_graph(function)
    for each in run, reference:
        train(each, [1, 2])
    assert_identical(weights(run), weights(reference))


@pytest.mark.parametrize("steps", [False, True])
def test_a_capture_changes_nothing(ranks, steps):
    ranks.run(2, a_capture_changes_nothing, steps)
