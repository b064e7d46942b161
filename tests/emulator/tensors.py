"""Operators for tensors that say they are on a GPU, and lie in host memory."""

import ctypes

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
CPU = torch.device("cpu")
_COPIES = aten._to_copy.default, aten.copy_.default
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_capsule_pointer = ctypes.pythonapi.PyCapsule_GetPointer
_capsule_pointer.restype = ctypes.c_void_p
_capsule_pointer.argtypes = ctypes.py_object, ctypes.c_char_p


# Torch's pytree functions would take most of the time of a test.
def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def map_tensors(function, value):
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)([map_tensors(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def relabel(tensor, device):
    """Return a tensor of the same memory that claims to be on ``device``."""
    capsule = torch._C._to_dlpack(tensor.detach())  # which `tensor.data = ...` cannot move
    label = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)
    label[:] = (2, device.index) if device.type == "cuda" else (1, 0)
    # This runs a million times, and entering the mode is slow.
    if tensor.is_inference() == torch.is_inference_mode_enabled():
        alias = torch._C._from_dlpack(capsule)
    else:
        with torch.inference_mode(tensor.is_inference()):
            alias = torch._C._from_dlpack(capsule)
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


class CudaOperators(TorchDispatchMode):
    """Runs CUDA operators on the CPU, by CUDA's rules for mixing devices and for waiting."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled here, and the guard is slow.

    def __init__(self, runtime):
        super().__init__()
        self.runtime = runtime

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not {torch.Tensor, torch.nn.Parameter}.issuperset(types):
            return NotImplemented  # A subclass unwraps itself, and comes back.
        kwargs = dict(kwargs or {})
        if torch.is_inference_mode_enabled() and func.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:  # In other modes, autograd has taken such operators apart.
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        is_pinned = kwargs.pop("pin_memory", False)
        inputs = list(tensors_in((*args, *kwargs.values())))
        gpus = {x.device for x in inputs if x.is_cuda}
        target = kwargs.get("device") or (args[0].device if func in _COPIES else None)
        target = self.runtime.resolve(target or next(iter(gpus), CPU))
        if not gpus and target.type != "cuda":
            result = func(*args, **kwargs)
            return self.runtime.pin(result) if is_pinned else result

        if func in _COPIES:
            is_async = kwargs.get("non_blocking") or args[2:] == (True,)
            self.runtime.check_copy(inputs[-1], target, is_async)
        elif len(gpus) > 1 or any(x.is_cpu and x.ndim for x in inputs if gpus):
            raise RuntimeError(f"Expected all tensors to be on the same device in {func}")
        elif _WAITING_TAGS.intersection(func.tags):
            self.runtime.wait(func)

        result = self._run(func, args, kwargs, inputs, target)
        if func is aten._to_copy.default and target == CPU and kwargs.get("non_blocking"):
            return self.runtime.deliver_later(result)
        return result

    def _run(self, func, args, kwargs, inputs, target):
        aliases = {id(x): relabel(x, CPU) if x.is_cuda else x for x in inputs}
        originals = {id(aliases[id(x)]): x for x in inputs}
        if "device" in kwargs:
            kwargs["device"] = CPU
        args, kwargs = map_tensors(lambda x: aliases[id(x)], (args, kwargs))

        graph = self.runtime.graph
        if graph and not func.is_view:
            result = graph.record_operator(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        return map_tensors(
            lambda x: originals[id(x)] if id(x) in originals else relabel(x, target), result
        )
