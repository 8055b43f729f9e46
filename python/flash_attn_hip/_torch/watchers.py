"""Whether anything in PyTorch would do more with an operator than call it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import DeviceContext

# If a version lacks one of these, every call counts as watched.
_PROBES = [
    getattr(module, name, lambda: True)
    for module, name in (
        (torch._C, "_len_torch_dispatch_stack"),
        (torch._C, "_is_any_autocast_enabled"),
        (torch._C, "_are_functorch_transforms_active"),
        (torch._C, "_get_tracing_state"),
        (torch.autograd, "_profiler_enabled"),
    )
]
_count_function_modes = getattr(torch._C, "_len_torch_function_stack", None)


def is_watched(arrays: Sequence[Any]) -> bool:
    """Look for modes, tracers, autocast, the profiler and special tensors; not for autograd."""
    for array in arrays:
        if array is not None and (
            type(array) is not Tensor or not (array.is_cpu or array.is_cuda) or array.is_neg()
        ):
            return True
    for probe in _PROBES:
        if probe():
            return True
    if _count_function_modes is None:
        return True
    # `with device:` and `torch.set_default_device` are modes too. They only choose the device of
    # tensors that are made from nothing, and a call makes its results from `q`.
    for index in range(_count_function_modes()):
        if type(torch._C._get_function_stack_at(index)) is not DeviceContext:
            return True
    return False
