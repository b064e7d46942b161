"""AnalysisConfig."""

import numbers
from dataclasses import dataclass, fields

from gradkeel._arguments import check_flag


@dataclass(frozen=True, kw_only=True)
class AnalysisConfig:
    """Which analyses to run. The result has None for one that is off.

    Attributes:
        time_threshold: The seconds from which a node counts as slow.
        size_threshold: The bytes from which a tensor counts as large.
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
