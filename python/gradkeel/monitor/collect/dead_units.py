"""Output units whose gradient stays zero."""

import itertools

import numpy as np
import torch
from torch import Tensor, nn

from gradkeel._distributed import local
from gradkeel.monitor._arrays import has_any
from gradkeel.monitor.collect.layers import Layers
from gradkeel.monitor.collect.sample import Batches, Collector, Sample

# The shares of dead units at which the condition starts and ends. Healthy ReLU layers reach 0.4.
START_SHARE, _END_SHARE = 0.5, 0.35
_STEPS_BETWEEN_SAMPLES = 5
_SAMPLES_TO_BE_DEAD = 6
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


class DeadUnits(Collector):
    """Looks at a layer's units only while enough of its gradient is zero for an alert.

    Only then are there the columns ``dead_share``, which is 0 where too few are dead, and
    ``feeds_relu``.
    """

    def __init__(self, layers: Layers) -> None:
        params, dimensions = layers.params, _unit_dimensions(layers.model)
        self._dimensions = [dimensions.get(id(param)) for param in params]
        self._has_units = np.array([dimension is not None for dimension in self._dimensions])
        before_relus = _weights_before_relus(layers.model)
        self._feeds_relu = np.array([id(param) in before_relus for param in params])
        self._is_suspect = np.zeros(len(params), dtype=bool)
        self._steps = 0
        # For each suspect: how many samples were taken, and for how many each unit has been zero.
        self._streaks: dict[int, tuple[int, Tensor]] = {}
        self._seen_early: dict[int, Tensor | None] = {}
        self.memory = {"dead_share": np.zeros(len(params))}

    def see_gradient(self, layer: int, param: Tensor) -> None:
        if self._is_suspect[layer] and not (self._steps + 1) % _STEPS_BETWEEN_SAMPLES:
            self._seen_early[layer] = self._zero_units(layer, param.grad)

    def _zero_units(self, layer: int, grad: Tensor | None) -> Tensor | None:
        dimension = self._dimensions[layer]
        if grad is None or dimension is None or grad.layout != torch.strided:
            return None
        # A rank's own shard is as good a sample as any, and takes no collective.
        values = local(grad).detach()
        others = [d for d in range(values.ndim) if d != dimension]
        return ~values.any(dim=others) if values.numel() else None

    def collect(self, sample: Sample, batches: Batches) -> None:
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_SAMPLES:
            return
        earlier, self._streaks = self._streaks, {}
        seen, self._seen_early = self._seen_early, {}
        for layer in np.flatnonzero(self._is_suspect & sample.has_gradient).tolist():
            if layer not in seen:
                seen[layer] = self._zero_units(layer, sample.params[layer].grad)
            if (is_zero := seen[layer]) is None:
                continue
            samples, streak = earlier.get(layer, (0, torch.zeros_like(is_zero, dtype=torch.int32)))
            if streak.shape != is_zero.shape or streak.device != is_zero.device:
                continue  # The model was changed, so this starts afresh.
            self._streaks[layer] = samples + 1, (streak := (streak + 1) * is_zero)
            if samples + 1 >= _SAMPLES_TO_BE_DEAD:
                share = (streak >= _SAMPLES_TO_BE_DEAD).float().mean()
                sample.receive(share, sample.table("dead_fraction"), layer)

    def finish(self, sample: Sample) -> None:
        zero_fraction, share = sample.columns["zero_fraction"], self.memory["dead_share"]
        if not (
            has_any(zero_fraction >= _END_SHARE) or has_any(self._is_suspect) or has_any(share)
        ):
            return
        limit = np.where(share > 0, _END_SHARE, START_SHARE)
        # A gradient that is all zeros is for the rule about no flow.
        is_suspect = self._has_units & (zero_fraction >= limit) & (zero_fraction < 1)
        np.copyto(self._is_suspect, is_suspect, where=~np.isnan(zero_fraction))
        found = sample.table("dead_fraction")[:-1, 0]
        np.copyto(share, found * (found >= limit), where=~np.isnan(found))
        share *= self._is_suspect
        sample.columns.update(dead_share=share, feeds_relu=self._feeds_relu)


def _weights_before_relus(model: nn.Module) -> set[int]:
    """Return the ids of the weights that are known to feed a ReLU: only a Sequential shows that."""
    found: set[int] = set()
    for sequence in (module for module in model.modules() if isinstance(module, nn.Sequential)):
        # Normalization and dropout may stand between the two.
        steps = [x for x in sequence if not any(s in type(x).__name__ for s in ("Norm", "Dropout"))]
        for layer, following in itertools.pairwise(steps):
            if isinstance(following, nn.ReLU | nn.ReLU6):
                found.update(map(id, layer.parameters(recurse=False)))
    return found


def _unit_dimensions(model: nn.Module) -> dict[int, int]:
    """Return the dimension of the output units, by the id of each weight that has them."""
    dimensions, embeddings = {}, set()
    for module in model.modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            embeddings.add(id(weight))  # Unused rows are normal, even if a Linear shares them.
        elif isinstance(module, _TRANSPOSED) or type(module).__name__ == "Conv1D":  # transformers'
            dimensions[id(weight)] = 1
        elif isinstance(module, nn.Linear | nn.Bilinear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            dimensions[id(weight)] = 0
    return {key: dimension for key, dimension in dimensions.items() if key not in embeddings}
