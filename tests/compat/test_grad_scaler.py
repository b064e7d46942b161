"""What the monitor assumes of a GradScaler's private state."""

import torch
from torch import nn

from gradkeel._compat.optimizers import scale_in_gradients, scaling_left_to


def test_the_scale_is_known_until_it_is_undone_or_left_to_a_fused_optimizer():
    param, scaler, seen = nn.Parameter(torch.ones(1)), torch.GradScaler("cpu", init_scale=8), []
    optimizer = torch.optim.AdamW([param], fused=True)
    optimizer.register_step_pre_hook(lambda *_: seen.append(scaling_left_to(optimizer)))
    for is_unscaled_first in (False, True):
        scaler.scale(param.sum()).backward()
        assert scale_in_gradients(scaler, optimizer) == 8
        if is_unscaled_first:
            scaler.unscale_(optimizer)
            assert scale_in_gradients(scaler, optimizer) is None
        scaler.step(optimizer)
        scaler.update()
    assert seen == [(True, 8), (True, None)]
    assert scaling_left_to(optimizer) == (False, None)
