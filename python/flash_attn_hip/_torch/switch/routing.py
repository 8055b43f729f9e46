"""Decides whether a call is ours or PyTorch's, and counts it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from ... import _native
from ..._summary import count_passed_on, count_taken
from ..lending import device_name

Result = TypeVar("Result")

# What the compiler traces with. Other classes that handle operators themselves, such as `DTensor`,
# have rules only for PyTorch's.
_TRACERS = FakeTensor, FunctionalTensor
_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)


def route(
    reason: str | None, query: Tensor, ours: Callable[[], Result], theirs: Callable[[], Result]
) -> Result:
    """Return `ours()`, or `theirs()` if there is a reason to or we refuse an argument."""
    if reason is None:
        try:
            result = ours()
        except (TypeError, ValueError) as error:
            # Nothing has been written. PyTorch either takes the call, or raises the error that the
            # program expects. Other errors are failures, which must not be hidden.
            argument = re.match(r"invalid (`\w+`)", str(error))
            if argument is None:
                raise
            reason = f"our kernels do not take this {argument[1]}"
        else:
            count_taken(isinstance(query, _TRACERS) or torch.compiler.is_compiling())
            return result
    count_passed_on(reason)
    return theirs()


def refusal(query: Tensor, head_dim: int, value_dim: int, *others: Tensor | None) -> str | None:
    """Say why a call must go to PyTorch, or return None."""
    if not (torch._C._get_flash_sdp_enabled() or torch._C._get_mem_efficient_sdp_enabled()):
        return "the program has turned fused attention off, as `sdpa_kernel(MATH)` does"
    if forward_ad._current_level >= 0:
        return "the program takes derivatives in forward mode"
    if _is_exporting():
        return "the model is being exported"
    for tensor in (query, *others):
        if tensor is not None and type(tensor) is not Tensor and _handles_operators(tensor):
            return f"a tensor is a {type(tensor).__name__}"
    # Without a dimension there is nothing to compute, which any kernel can do.
    return _device_refusal(query.device, query.dtype, int(head_dim) or 1, int(value_dim) or 1)


def _handles_operators(tensor: Any) -> bool:
    handler: Any = type(tensor).__torch_dispatch__
    return handler is not Tensor.__torch_dispatch__ and not isinstance(tensor, _TRACERS)


@functools.cache
def _device_refusal(
    device: torch.device, dtype: torch.dtype, head_dim: int, value_dim: int
) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return f"the device is {device.type}"
    name = str(dtype).removeprefix("torch.")
    return _native.refusal(device_name(device), name, head_dim, value_dim)
