"""The list of collectors, and those that are too short for a module of their own."""

from gradkeel.monitor.collect.dead_units import DeadUnits
from gradkeel.monitor.collect.gradients import GradientStats
from gradkeel.monitor.collect.layers import Layers
from gradkeel.monitor.collect.sample import Batches, Collector, Sample


def make_collectors(layers: Layers) -> list[Collector]:
    """Return all collectors. Each may use the columns of those before it."""
    return [GradientStats(layers), DeadUnits(layers), OptimizerMembership(layers)]


class OptimizerMembership(Collector):
    def collect(self, sample: Sample, batches: Batches) -> None:
        sample.columns["is_optimized"] = sample.layers.is_optimized
