"""Running a DDP wrapper so that nothing is sent or awaited."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from gradkeel._compat.sharding.overrides import override


@contextlib.contextmanager
def without_communication(
    wrapper: DistributedDataParallel, prepare: Callable[..., Any]
) -> Iterator[None]:
    """Make the DDP wrapper call its module directly, inside the block.

    ``prepare`` gets the arguments of each call, and returns the module's ``(args, kwargs)``.
    """

    def forward(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = prepare(*args, **kwargs)
        return wrapper.module(*args, **kwargs)

    with contextlib.ExitStack() as undo:
        override(wrapper, "forward", forward, undo)
        # Code that kept a reference to the original forward still calls these two.
        override(wrapper, "_pre_forward", prepare, undo)
        override(wrapper, "_post_forward", lambda output: output, undo)
        yield
