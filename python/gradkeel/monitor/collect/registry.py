"""The list of collectors, and those that are too short for a module of their own."""

from gradkeel.monitor.collect.clearing import Clearing
from gradkeel.monitor.collect.dead_units import DeadUnits
from gradkeel.monitor.collect.forward.activations import Activations
from gradkeel.monitor.collect.gradients import GradientStats
from gradkeel.monitor.collect.layers import Layers
from gradkeel.monitor.collect.sample import Batches, Collector, Sample
from gradkeel.monitor.collect.totals import Totals
from gradkeel.monitor.collect.weights.rates import LearningRates
from gradkeel.monitor.collect.weights.replicas import Replicas
from gradkeel.monitor.collect.weights.updates import Updates


def make_collectors(layers: Layers, frequency: int, activations: bool) -> list[Collector]:
    """Return all collectors. Each may use the columns of those before it."""
    return [
        GradientStats(layers),
        DeadUnits(layers),
        OptimizerMembership(layers),
        Clearing(layers),
        Updates(layers),
        LearningRates(layers),
        Totals(layers),
        Replicas(layers, frequency),
        *([Activations(layers)] if activations else []),
    ]


class OptimizerMembership(Collector):
    def collect(self, sample: Sample, batches: Batches) -> None:
        sample.columns["is_optimized"] = sample.layers.is_optimized
