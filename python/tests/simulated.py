"""A tiny array library on the simulator, whose device memory the host can address."""

import ctypes
import os

import pytest
import torch
from torch.utils.dlpack import to_dlpack

CPU, CUDA, ROCM = 1, 2, 10
FUNCTIONS = {
    "allocate": ("hipMalloc", "cuMemAlloc_v2"),
    "create_stream": ("hipStreamCreateWithFlags", "cuStreamCreate"),
    "create_event": ("hipEventCreateWithFlags", "cuEventCreate"),
    "record": ("hipEventRecord", "cuEventRecord"),
    "wait": ("hipStreamWaitEvent", "cuStreamWaitEvent"),
    "synchronize": ("hipStreamSynchronize", "cuStreamSynchronize"),
    "fill": ("hipMemsetD8Async", "cuMemsetD8Async"),
}


class Gpu:
    """A simulated GPU, made current, with a stream of its own."""

    def __init__(self, arch):
        archs = os.environ.get("FLASH_SIM_ARCHS", "").split(",")
        if arch not in archs:
            pytest.skip(f"run it with `scripts/sim {arch}`")
        self.runtime = ctypes.CDLL(os.environ["FLASH_ATTN_HIP_RUNTIME"])
        self.kind = CUDA if arch.startswith("sm_") else ROCM
        self.index = [other for other in archs if other[:2] == arch[:2]].index(arch)
        self.name = f"{'cuda' if self.kind == CUDA else 'hip'}:{self.index}"
        if self.kind == CUDA:
            context = ctypes.c_size_t()
            assert self.runtime.cuDevicePrimaryCtxRetain(ctypes.byref(context), self.index) == 0
            assert self.runtime.cuCtxPushCurrent_v2(context) == 0
        else:
            assert self.runtime.hipSetDevice(self.index) == 0
        self.stream = self.make("create_stream", 1)

    def call(self, function, *arguments):
        arguments = [ctypes.c_size_t(argument) for argument in arguments]
        assert getattr(self.runtime, FUNCTIONS[function][self.kind == CUDA])(*arguments) == 0

    def make(self, function, argument):
        handle = ctypes.c_size_t()
        self.call(function, ctypes.addressof(handle), argument)
        return handle.value


class Array:
    """Has the two methods of DLPack, and nothing else that an array usually has."""

    def __init__(self, gpu, tensor):
        size = max(tensor.nbytes, tensor.itemsize)
        memory = (ctypes.c_char * size).from_address(gpu.make("allocate", size))
        elements = torch.frombuffer(memory, dtype=tensor.dtype)
        self.gpu, self.host = gpu, elements[: tensor.numel()].view(tensor.shape)
        self.host.copy_(tensor.detach())

    def __dlpack_device__(self):
        return self.gpu.kind, self.gpu.index

    def __dlpack__(self, *, stream=None, **_):
        if stream is not None:
            event = self.gpu.make("create_event", 2)
            self.gpu.call("record", event, self.gpu.stream)
            self.gpu.call("wait", stream, event, 0)
        return relabel(to_dlpack(self.host), self.__dlpack_device__())


def relabel(capsule, device):
    pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    (ctypes.c_int * 2).from_address(pointer(capsule, b"dltensor") + 8)[:] = device
    return capsule


def peek(array):
    """View a result without waiting for anything."""
    return torch.from_dlpack(relabel(array.__dlpack__(), (CPU, 0)))
