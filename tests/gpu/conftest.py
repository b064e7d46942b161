"""These tests run on a GPU if there is one. tests/emulator runs them on an emulated one."""

import pytest
import torch

from tests.emulator import device as emulator

emulator.install_if_asked()


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["native", "torch"])
def backend(request):
    """The kernels, and the torch operations that stand in for them."""
    return request.param


@pytest.fixture
def emulated():
    return emulator.runtime or pytest.skip("needs the emulator's view of launches")


def pytest_terminal_summary(terminalreporter):
    if emulator.runtime:
        terminalreporter.line(f"{len(emulator.runtime.launched_kernels)} kernels were launched")
