"""Two emulated GPUs for torch, on which gradkeel's CUDA back end runs unchanged.

Work is done at once, but the host is shown a device that lags: no event has passed, and no copy
to the host has arrived, until the host waits. There is no way back, so this needs a process of
its own.
"""

import contextlib
import ctypes
import importlib.util
import itertools
import os
import weakref
from pathlib import Path

import torch
from torch.utils._python_dispatch import _disable_current_modes

from gradkeel._backends import cuda
from tests.emulator.tensors import CPU, CudaOperators, map_tensors, relabel, tensors_in

# Names the folder that CMakeLists.txt built into. Child processes inherit it.
BUILD_VARIABLE = "GRADKEEL_EMULATOR"
_LaunchHook = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p
)
_FAILURE = 999

runtime = None


class Stream:
    handles = itertools.count(1)

    def __init__(self, device=None):
        self.device = runtime.resolve(device or "cuda")
        self.cuda_stream = next(self.handles)

    def wait_stream(self, other):
        pass


class Event:
    def record(self, stream):
        runtime.forbid_in_capture("an event for the host")
        self.waits = runtime.waits

    def query(self):
        runtime.forbid_in_capture("Event.query()")
        return runtime.waits > self.waits

    def synchronize(self):
        runtime.wait("Event.synchronize()")


class Graph:
    """As with CUDA, capturing does no work, and a replay uses the same memory."""

    def __init__(self):
        self.work = []

    def record_operator(self, func, args, kwargs):
        copies = {}

        def copy(tensor):
            copies[id(clone := tensor.clone())] = tensor
            return clone

        # A dry run on copies gives the outputs' shapes.
        dry_args, dry_kwargs = map_tensors(copy, (args, kwargs))
        dry = func(*dry_args, **dry_kwargs)
        fresh = [x for x in tensors_in(dry) if id(x) not in copies]

        def replay():
            with torch.inference_mode():
                results = list(tensors_in(func(*args, **kwargs)))
                if fresh:
                    torch._foreach_copy_(fresh, results)

        self.work.append(replay)
        return map_tensors(lambda x: copies.get(id(x), x), dry)

    def replay(self):
        with _disable_current_modes():
            for item in self.work:
                item()


class Runtime:
    def __init__(self, library):
        self.library = library
        self.index = 0
        self.streams = {}
        self.graph = None
        self.sync_debug_mode = 0
        self.waits = 0
        self.launches = 0
        self.launched_kernels = set()
        self.fails_launches = False
        self._deliveries = []
        self._pinned = weakref.WeakValueDictionary()

    def resolve(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        is_vague = device.type == "cuda" and device.index is None
        return torch.device("cuda", self.index) if is_vague else device

    def current_stream(self, device="cuda"):
        device = self.resolve(device)
        return self.streams.get(device) or self.streams.setdefault(device, Stream(device))

    def forbid_in_capture(self, what):
        if self.graph:
            raise RuntimeError(f"{what} is not permitted when stream is capturing")

    def wait(self, cause="synchronize()"):
        self.forbid_in_capture(cause)
        if self.sync_debug_mode:
            raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")
        self.waits += 1
        with torch.inference_mode():
            for destination, values in self._deliveries:
                destination.copy_(values)
        self._deliveries.clear()

    def pin(self, tensor):
        self._pinned[id(tensor)] = tensor
        return tensor

    def check_copy(self, source, target, is_async):
        if source.device.type == target.type:
            return
        self.forbid_in_capture("a copy between host and device")
        # From pageable memory, only a small copy is sure not to wait.
        is_staged = source.is_cpu and id(source) not in self._pinned and source.nbytes > 2**16
        if not is_async or is_staged:
            self.wait("a copy between host and device")

    def deliver_later(self, values):
        destination = torch.full_like(values, 777)
        self._deliveries.append((destination, values))
        return destination

    def launch(self, launch, device, stream, address):
        launch = ctypes.c_void_p(launch)
        is_in_place = device == self.index and stream == self.current_stream().cuda_stream
        if self.fails_launches or not is_in_place:
            return _FAILURE
        self.launches += 1
        self.launched_kernels.add(address)
        if self.graph:
            self.graph.work.append(lambda: self.library.emulator_run(launch))
        else:
            self.library.emulator_run(launch)
            self.library.emulator_free(launch)
        return 0

    @contextlib.contextmanager
    def _setting(self, name, value):
        previous = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, previous)

    def torch_cuda(self):
        """Return the stand-ins for the names in torch.cuda."""
        return {
            "CUDAGraph": Graph,
            "Event": Event,
            "Stream": Stream,
            "_lazy_init": lambda: None,
            "_sleep": lambda cycles: None,
            "current_device": lambda: self.index,
            "current_stream": self.current_stream,
            "device": lambda device: self._setting("index", self.resolve(device).index),
            "device_count": lambda: 2,
            "get_device_capability": lambda device: (9, 0),
            "get_device_name": lambda index: "emulator",
            "get_sync_debug_mode": lambda: self.sync_debug_mode,
            "graph": lambda graph: self._setting("graph", graph),
            "is_available": lambda: True,
            "is_current_stream_capturing": lambda: self.graph is not None,
            "is_initialized": lambda: True,
            "manual_seed_all": lambda seed: None,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_debug_mode", mode),
            "stream": lambda s: self._setting("streams", self.streams | {s.device: s}),
            "synchronize": lambda device=None: self.wait(),
        }


def install_if_asked():
    """Give this process the emulated GPUs, if the environment names a build of them."""
    global runtime
    if runtime or BUILD_VARIABLE not in os.environ:
        return
    folder = Path(os.environ[BUILD_VARIABLE])
    (path,) = folder.glob("_cuda.*so")
    spec = importlib.util.spec_from_file_location("_cuda", path)
    cuda._cuda, cuda.WHY_ABSENT = importlib.util.module_from_spec(spec), None
    spec.loader.exec_module(cuda._cuda)
    ctypes.CDLL(str(folder / "libdevice_guard.so"))

    runtime = Runtime(ctypes.CDLL(str(path)))
    runtime.hook = _LaunchHook(runtime.launch)
    runtime.library.emulator_set_launch_hook(runtime.hook)
    for name, stand_in in runtime.torch_cuda().items():
        setattr(torch.cuda, name, stand_in)
    CudaOperators(runtime).__enter__()
    # Printing switches dispatch modes off.
    to_text = torch._tensor_str._str
    torch._tensor_str._str = lambda x, **options: to_text(
        relabel(x, CPU) if x.is_cuda and type(x) is torch.Tensor else x, **options
    )
