"""Lends PyTorch's tensors, stream, threads and allocator to the native module."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _to_dlpack as to_dlpack

from .._call import ARRAYS, INFERENCE_ARRAYS, Call, Inference

__all__ = ["device_name", "lend", "lend_call", "lend_inference", "queue", "to_dlpack"]


def lend(tensors: Sequence[Tensor | None]) -> tuple[object, ...]:
    """Export each as a capsule, which the native module can take once."""
    try:
        return tuple([None if tensor is None else to_dlpack(tensor) for tensor in tensors])
    except (RuntimeError, BufferError):
        return tuple(None if tensor is None else _lend_as_bytes(tensor) for tensor in tensors)


def lend_call(call: Call) -> Call:
    """Replace the tensors by their capsules."""
    arrays: Any = call[:ARRAYS]
    return Call._make(lend(arrays) + call[ARRAYS:])


def lend_inference(extras: Inference) -> Inference:
    """Replace the tensors by their capsules."""
    arrays: Any = extras[:INFERENCE_ARRAYS]
    return Inference._make(lend(arrays) + extras[INFERENCE_ARRAYS:])


def _lend_as_bytes(tensor: Tensor) -> object:
    """Older versions of PyTorch do not export fp8, so its name travels beside its bytes."""
    if tensor.element_size() > 1:
        return to_dlpack(tensor)
    return to_dlpack(tensor.view(torch.uint8)), str(tensor.dtype).removeprefix("torch.")


def device_name(device: torch.device) -> str:
    """Name the CPU or a GPU as the native module does. PyTorch for ROCm calls its GPUs `cuda`."""
    if device.type == "cpu":
        return "cpu"
    return f"{'hip' if torch.version.hip else 'cuda'}:{device.index}"


def queue(like: Tensor) -> tuple[int | None, int | None, Callable[[int], object]]:
    """Give the `Queue` of `python/src/queue.rs` for a call on the device of `like`."""

    def workspace(size: int) -> object:
        return to_dlpack(like.new_empty(size, dtype=torch.uint8))

    if like.is_cuda:
        return None, torch._C._cuda_getCurrentRawStream(like.get_device()), workspace
    return torch.get_num_threads(), None, workspace
