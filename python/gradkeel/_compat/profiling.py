"""The peak of torch's own allocators, and the formulas of its FLOP counter."""

import itertools
from collections.abc import Callable
from typing import Any

from torch._C._autograd import _profiler_enabled
from torch.autograd.profiler import profile


def measure_peak(run: Callable[[], object]) -> int | None:
    """Return the most bytes that ``run`` holds at once, or None if a profiler is already on."""
    if _profiler_enabled():
        return None
    with profile(profile_memory=True, use_kineto=True) as profiler:
        run()
    assert profiler.kineto_results
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def registered_flop_formula(operator: Any) -> Any:
    """Return a function of the operator's arguments and ``out_val``, or None."""
    from torch.utils.flop_counter import flop_registry

    return flop_registry.get(getattr(operator, "overloadpacket", None))
