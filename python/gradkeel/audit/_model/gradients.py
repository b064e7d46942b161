"""The state of each gradient after a traced pass, and how the ranks' results are combined."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from gradkeel._tracing import Site


class Reason(NamedTuple):
    """Why a gradient is absent or zero. ``kind`` is a key of ``_REASONS`` in audit.py.

    Attributes:
        ranks: The ranks where the reason applies. Empty if it applies on all of them.
        distance: The number of autograd nodes between the parameter and where its gradient stops.
    """

    kind: str
    site: Site | None = None
    phrase: str = ""
    ranks: tuple[int, ...] = ()
    distance: float = math.inf


class Verdicts(NamedTuple):
    """The names of the parameters with each kind of gradient.

    Attributes:
        at_zero: Those that are all zeros themselves, whatever their gradient is.
        nonzero: Those with a finite gradient that is not all zeros.
    """

    absent: dict[str, Reason]
    zero: dict[str, Reason]
    nonfinite: list[str]
    at_zero: set[str]
    nonzero: set[str]


def of_whole_tensors(names: list[str], by_rank: Mapping[int, Verdicts]) -> Verdicts:
    """A gradient is zero only if it is so in every shard and for every rank's batch.

    One that is absent on a single rank is absent, since the ranks then fail to reduce it.
    """
    every = list(by_rank.values())
    whole = Verdicts({}, {}, [], set.intersection(*(x.at_zero for x in every)), set())
    for name in names:
        if lacking := tuple(rank for rank, own in by_rank.items() if name in own.absent):
            reason = by_rank[lacking[0]].absent[name]
            whole.absent[name] = reason._replace(ranks=lacking if len(lacking) < len(every) else ())
        elif any(name in own.nonfinite for own in every):
            whole.nonfinite.append(name)
        elif any(name in own.nonzero for own in every):
            whole.nonzero.add(name)
        elif reasons := [own.zero[name] for own in every if name in own.zero]:
            # Blame the stop nearest the parameter: on that rank, the gradient passed the others.
            whole.zero[name] = min(reasons, key=lambda reason: reason.distance)
    return whole
