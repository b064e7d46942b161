"""Stepping one of DeepSpeed's flat partitions as the shards of parameters that it consists of.

The moments stay flat, where DeepSpeed's own tools look for them. Each parameter's other state is in
a list beside them. 8-bit moments are in that list too, because a block must not span two
parameters.
"""

from collections.abc import MutableMapping
from typing import Any

from torch import Tensor

from gradkeel._backends import EXTRA_KEYS, MOMENTS, STATE, Rule, State, moment_values
from gradkeel._compat.deepspeed import Partition
from gradkeel._distributed import local
from gradkeel._errors import UnusableError
from gradkeel.optim._in_parts.open_step import OpenStep
from gradkeel.optim._router import route
from gradkeel.optim._settings import Group, Policy, read_rule
from gradkeel.optim._state import PIECES_KEY, fit_state, misfits


def step_partitions(
    step: OpenStep,
    partitions: list[tuple[Group, Partition]],
    state: MutableMapping[Tensor, Any],
    policy: Policy,
    whole_norm: Tensor | None,
) -> None:
    """Take the partitions that DeepSpeed has handed over as a part of the step."""
    stand_ins = [_StandIns(group, part, state[part.flat]) for group, part in partitions]
    states = {shard: own for each in stand_ins for shard, own in each.states.items()}
    batches = route([each.group for each in stand_ins], states, policy.backend)
    for each in stand_ins:
        each.keep_state()
    originals = {key: param for each in stand_ins for key, param in each.originals.items()}
    step.take(batches, policy, whole_norm, originals)


class _StandIns:
    """A DTensor for each parameter of a partition, with its gradient and its state.

    They serve for one step, because DeepSpeed may move the flat tensors between steps.
    """

    def __init__(self, group: Group, partition: Partition, flat_state: dict[str, Any]) -> None:
        flat, pieces, rule = partition.flat, partition.pieces, read_rule(group)
        if rule.is_muon:
            raise UnusableError(
                "Muon needs whole matrices, and DeepSpeed's ZeRO flattens them. Use "
                "update='adam', or shard the model with FSDP2 (torch.distributed.fsdp.fully_shard)"
            )
        assert flat.grad is not None
        saved: list[State] = flat_state.get(PIECES_KEY) or [{} for _ in pieces]
        if len(saved) != len(pieces):
            raise UnusableError(
                f"the loaded optimizer state is for a DeepSpeed partition of {len(saved)} "
                f"parameters, but this partition has {len(pieces)}: resume with the same model and "
                "parameter groups as the run that saved it"
            )
        self._flat_state = flat_state
        self._is_flat = rule.state_bits != 8 and not any(MOMENTS[0] in own for own in saved)
        if self._is_flat:
            _fit_flat_moments(flat, flat_state, rule)
        moments = {key: moment_values(flat_state, key) for key in MOMENTS if key in flat_state}

        self.states: dict[Tensor, State] = {}
        self.originals: dict[int, Tensor] = {}
        weights = flat.detach()
        for piece, own in zip(pieces, saved, strict=True):
            shard = piece.as_shard(weights[piece.span])
            shard.grad = piece.as_shard(flat.grad[piece.span])
            state = {key: moment[piece.span] for key, moment in moments.items()} | own
            if moments and "step" not in own:  # It is new, or AdamW has trained it so far.
                state["step"] = flat_state["step"].clone()
            state |= {key: piece.as_shard(state[key]) for key in MOMENTS if key in state}
            self.states[shard], self.originals[id(shard)] = state, piece.param
        self.group = group | {
            "params": list(self.states),
            "param_names": [piece.name for piece in pieces],
        }

    def keep_state(self) -> None:
        """Store the state that ``route`` created or converted where ``state_dict()`` finds it."""
        views = MOMENTS if self._is_flat else ()
        self._flat_state[PIECES_KEY] = [
            {key: local(value) for key, value in state.items() if key not in views}
            for state in self.states.values()
        ]
        for key in EXTRA_KEYS if self._is_flat else STATE:
            self._flat_state.pop(key, None)
        if self._is_flat:
            self._flat_state["step"] += 1


def _fit_flat_moments(flat: Tensor, state: State, rule: Rule) -> None:
    if not set(misfits(flat, state, rule)).issubset(EXTRA_KEYS):
        fit_state(flat, state, rule, lambda: 0)
