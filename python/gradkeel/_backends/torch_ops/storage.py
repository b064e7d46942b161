"""Weights and moments on their way between the stored formats and the type of the arithmetic."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from gradkeel._backends.protocol import LocalParam
from gradkeel._backends.rule import Plan
from gradkeel._backends.state import ELEMENT_KEYS, SCALE_KEYS
from gradkeel._backends.torch_ops.blocks import as_dtype, stack
from gradkeel._backends.torch_ops.codecs import CODECS, random_words, round_moment, round_weights
from gradkeel._backends.torch_ops.residuals import exact_weights, store_weights
from gradkeel._compat.tensors import copy_all
from gradkeel._tensors import arithmetic_dtype


class Storage:
    """The tensors of one parameter, or a stacked copy of those of several.

    What it loads may be the stored tensor itself, and may be changed in place before it is stored.
    """

    def __init__(self, block: Sequence[LocalParam], plan: Plan) -> None:
        self._block, self._plan = block, plan
        self._is_rounded = "seed" in block[0].state
        self._homes = {"values": [local.values for local in block]}
        for key in block[0].state.keys() & {*ELEMENT_KEYS, *SCALE_KEYS.values()}:
            self._homes[key] = [local.state[key] for local in block]
        self._stored = {key: stack(tensors) for key, tensors in self._homes.items()}

    def load_moment(self, key: str, dtype: torch.dtype) -> Tensor:
        moment, rows = self._stored[key], len(self._block)
        if not moment.is_floating_point():
            scales = self._stored[SCALE_KEYS[key]].reshape(rows, -1)
            moment = CODECS[key].decode(moment.reshape(rows, -1), scales).reshape(moment.shape)
        return as_dtype(moment, dtype)

    def store_moment(self, key: str, moment: Tensor) -> None:
        if not self._is_rounded:
            if moment is not self._stored[key]:
                self._stored[key].copy_(moment)
            return
        rows = moment.float().reshape(self._random.shape)
        if self._stored[key].is_floating_point():
            self._write(key, round_moment(rows, self._random))
        else:
            codes, scales = CODECS[key].encode(rows, self._random)
            self._write(key, codes)
            self._write(SCALE_KEYS[key], scales)

    def load_weights(self) -> Tensor:
        values, residual = self._stored["values"], self._stored.get("residual")
        if residual is None:
            return as_dtype(values, arithmetic_dtype(values.dtype))
        return exact_weights(values, residual)

    def store_weights(self, weights: Tensor) -> None:
        values = self._stored["values"]
        if "residual" in self._stored:
            store_weights(weights, values, self._stored["residual"])
        elif values.dtype != weights.dtype:
            rows = weights.reshape(self._random.shape)
            self._write("values", round_weights(rows, self._random, values.dtype))

    def unstack(self) -> None:
        """Copy what has been stored in a stack to the parameters' own tensors."""
        if (rows := len(self._block)) > 1:
            for key, tensors in self._homes.items():
                copy_all(tensors, self._stored[key].view(rows, *tensors[0].shape).unbind())

    def _write(self, key: str, rows: Tensor) -> None:
        self._stored[key].copy_(rows.reshape(self._stored[key].shape))

    @functools.cached_property
    def _random(self) -> Tensor:
        """A row of random words for each parameter."""
        first = self._block[0]
        seeds = torch.stack([local.state["seed"] for local in self._block])
        seeds = seeds[:, None].to(first.values.device)
        high, low = (
            x.int() if isinstance(x, Tensor) else torch.full_like(seeds, x)
            for x in (self._plan.moment_phase, self._plan.weight_phase)
        )
        return random_words(seeds, high << 16 | low, first.first_element, first.values.numel())
