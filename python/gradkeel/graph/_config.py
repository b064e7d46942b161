"""AnalysisConfig."""

import numbers
from dataclasses import dataclass, fields

from gradkeel._arguments import check_flag


@dataclass(frozen=True, kw_only=True)
class AnalysisConfig:
    """Which analyses :func:`~gradkeel.analyze_graph` runs, and their thresholds.

    If an analysis is turned off, the result's field of the same name is None.

    Attributes:
        memory: Whether to compute the peak memory and the memory timeline.
        flops: Whether to count FLOPs.
        data_flow: Whether to compute the lifetimes of values, and which could share a buffer.
        bottlenecks: Whether to find the slow nodes, the critical path and the parallel branches.
        opportunities: Whether to search for things to optimize.
        statistics: Whether to compute statistics of the graph's structure.
        time_threshold: A node that takes more than this many seconds is reported as slow.
        size_threshold: A tensor of more than this many bytes is reported as large.
    """

    memory: bool = True
    flops: bool = True
    data_flow: bool = True
    bottlenecks: bool = True
    opportunities: bool = True
    statistics: bool = True
    time_threshold: float = 1e-3
    size_threshold: float = 100e6

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is bool:
                check_flag(field.name, value)
            elif not (isinstance(value, numbers.Real) and float(value) >= 0):
                raise ValueError(f"{field.name} must be a number, 0 or more; got {value!r}")
