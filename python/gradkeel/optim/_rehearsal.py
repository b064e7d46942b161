"""What a step of BGEAdam allocates, for the graph analyzer, which may have only fake tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradkeel._backends import MuonParam, Table, new_state, workspace_of_torch_backend
from gradkeel._compat.tensors import has_values
from gradkeel._distributed import local
from gradkeel.optim._driver import run_step
from gradkeel.optim._muon.rounds import step_matrices
from gradkeel.optim._router import route
from gradkeel.optim._settings import Group, read_policy, read_rule


def rehearse_step(optimizer: Optimizer) -> None:
    """Step a throwaway BGEAdam on its usual back end, without counting the step.

    No back end can read fake tensors, so for those this only allocates the state and the
    temporaries that a step would.
    """
    groups, policy = optimizer.param_groups, read_policy(optimizer.param_groups)
    params = [
        (read_rule(group), param)
        for group in groups
        for param in group["params"]
        if param.grad is not None
    ]
    if all(has_values(local(param)) for _, param in params):
        run_step(route(groups, optimizer.state, policy.backend), policy, None)
        return
    route(groups, optimizer.state, "torch")
    if policy.backend == "torch":
        size = max(workspace_of_torch_backend(param, rule) for rule, param in params)
        torch.empty(size, dtype=torch.uint8)
    matrices = [
        MuonParam(row, rule, param, optimizer.state[param]["exp_avg"])
        for row, (rule, param) in enumerate(params)
        if rule.is_muon
    ]
    step_matrices([_WithoutKernels(matrices)], [None])


class _WithoutKernels:
    def __init__(self, matrices: list[MuonParam]) -> None:
        self._matrices = matrices

    def muon_params(self) -> list[MuonParam]:
        return self._matrices

    def write_directions(self, rows: list[int], directions: list[Tensor]) -> None:
        pass

    def follow_directions(
        self, rows: list[int], directions: list[Tensor], applied: Table | None
    ) -> None:
        pass


def state_bytes(groups: Sequence[Group], state_bits: int | None) -> int:
    """Return the size of BGEAdam's state for these groups, which may be AdamW's, at this width."""
    total = 0
    for group in groups:
        rule = read_rule(group | {"state_bits": state_bits} if state_bits else group)
        for param in group["params"]:
            shape = torch.empty(local(param).shape, dtype=param.dtype, device="meta")
            total += sum(value.nbytes for value in new_state(shape, rule).values())
    return total
