"""Checkpoints under FSDP1, which gathers the state of all ranks' slices of a parameter.

FSDP1 assumes that every state tensor with a dimension is a shard, with one dtype, and requires the
same step count on all ranks. State that breaks those rules moves to a top-level key, which
``FSDP.optim_state_dict`` leaves out and a rank's own ``state_dict()`` keeps.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradkeel._backends import EXTRA_KEYS, MOMENTS
from gradkeel._compat.wrappers import is_flattened_by_fsdp1
from gradkeel._errors import warn

_RANK_STATE = "rank_state"


def attach(optimizer: Optimizer) -> None:
    """Warn of FSDP1's limits, and give the optimizer the hooks that its checkpoints need."""
    warn(
        "FSDP1 flattens and shards parameters, so BGEAdam cannot see whole tensors. Entropy, "
        "max_grad_norm and NaN skipping will use only each rank's own slices. FSDP1 checkpoints "
        "(FSDP.optim_state_dict) keep the moments, but cannot carry BGEAdam's entropy state or the "
        "rounding residuals of 16-bit weights, so resuming is like loading an AdamW checkpoint and "
        "is not bit-identical. Use FSDP2 (torch.distributed.fsdp.fully_shard)"
    )
    hooks = _Hooks()
    optimizer.register_step_pre_hook(hooks.notice_reset)
    optimizer.register_step_post_hook(hooks.count_step)
    optimizer.register_state_dict_post_hook(hooks.set_rank_state_aside)
    optimizer.register_load_state_dict_pre_hook(hooks.put_rank_state_back)
    optimizer.register_load_state_dict_post_hook(hooks.restart_counts)


class _Hooks:
    def __init__(self) -> None:
        # A slice whose gradient is zero or NaN is skipped on its own rank only. These counts
        # include such steps, as AdamW's do, so all ranks agree on them.
        self._steps: Counter[Tensor] = Counter()
        self._loaded_steps: list[Any] = []

    def notice_reset(self, optimizer: Optimizer, *_: object) -> None:
        if not optimizer.state:
            self._steps.clear()

    def count_step(self, optimizer: Optimizer, *_: object) -> None:
        self._steps.update(param for param in _params_of(optimizer) if param.grad is not None)

    def set_rank_state_aside(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        saved[_RANK_STATE] = {}
        has_8_bits = any(group.get("state_bits") == 8 for group in optimizer.param_groups)
        for key, param in zip(_keys_of(saved), _params_of(optimizer), strict=True):
            if is_flattened_by_fsdp1(param) and "step" in saved["state"].get(key, {}):
                state = saved["state"][key] = dict(saved["state"][key])
                moved = state.keys() & {"step", *EXTRA_KEYS}
                saved[_RANK_STATE][key] = {name: state.pop(name) for name in moved}
                if has_8_bits:  # Small slices have wider moments, and all ranks need one type.
                    state |= {
                        name: state[name].float() for name in MOMENTS if state[name].itemsize == 2
                    }
                state["step"] = torch.tensor(self._steps[param], dtype=torch.float64, device="cpu")

    def put_rank_state_back(self, _: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        if not saved.keys() >= {"state", "param_groups"}:
            return saved  # The loader says what is wrong.
        own = saved.get(_RANK_STATE, {})
        self._loaded_steps = [saved["state"].get(key, {}).get("step", 0) for key in _keys_of(saved)]
        # FSDP has matched the parameters, and has left their names in the saved order.
        groups = [
            {name: value for name, value in group.items() if name != "param_names"}
            for group in saved["param_groups"]
        ]
        state = {key: state | own.get(key, {}) for key, state in saved["state"].items()}
        return {"state": state, "param_groups": groups}

    def restart_counts(self, optimizer: Optimizer) -> None:
        steps = zip(_params_of(optimizer), map(int, self._loaded_steps), strict=True)
        self._steps = Counter(dict(steps))


def _params_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _keys_of(saved: dict[str, Any]) -> list[Any]:
    return [key for group in saved["param_groups"] for key in group["params"]]
