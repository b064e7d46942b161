import gc
import signal

import hypothesis
import pytest
import torch

from gradkeel._backends import cpu
from tests.browser import browse, chromium  # noqa: F401

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    # The fixtures below only select code, so examples may share them.
    suppress_health_check=["function_scoped_fixture", "too_slow"],
)
hypothesis.settings.load_profile("seeded")

INSTRUCTION_SETS = cpu.available_instruction_sets()
# Each builds for minutes. Started late, one would keep the other worker waiting at the end.
SLOW_FILES = {"test_package.py", "test_native.py", "test_emulated.py"}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOW_FILES)


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks all of torch and transformers, for half a second.


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request):
    with cpu.using_instruction_set(request.param):
        yield request.param


@pytest.fixture(params=[*INSTRUCTION_SETS, "torch"])
def backend(request):
    """Every implementation of the step that this machine runs."""
    if request.param == "torch":
        yield "torch"
    else:
        with cpu.using_instruction_set(request.param):
            yield "native"


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _pythons_own_ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(autouse=True)
def _isolated_torch():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
