"""Copying a GPU's results to the host without synchronizing."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def is_capturing() -> bool:
    """Whether work on the current stream is being recorded into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Download:
    """A copy to the host, queued behind the work on the tensor's current stream."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)  # into pinned memory
        self._done = torch.cuda.Event()
        self._done.record(torch.cuda.current_stream(tensor.device))

    def has_arrived(self) -> bool:
        return bool(self._done.query())

    def wait(self) -> NDArray[np.float64]:
        if not self.has_arrived():
            self._done.synchronize()
        return self._copy.numpy()
