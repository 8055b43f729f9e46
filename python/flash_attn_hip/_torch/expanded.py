"""Keeps expanded tensors, which repeat their elements by a stride of 0, from being copied out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def unexpanded(tensor: Tensor) -> Tensor:
    """Cut each axis that only repeats one entry down to that entry."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis] > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As `tensor.to(dtype)`, which would write out every repetition."""
    is_plain = tensor.dtype == dtype or 0 not in tensor.stride()
    # `torch.func` cannot apply a `Function` from an operator's kernel for autocast.
    is_plain = is_plain or torch._C._are_functorch_transforms_active()
    result: Tensor = tensor.to(dtype) if is_plain else _CastExpanded.apply(tensor, dtype)
    return result


class _CastExpanded(torch.autograd.Function):
    """Left to autograd, these steps would hand the gradients of all repetitions to the first."""

    @staticmethod
    def forward(_: Any, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return unexpanded(tensor).to(dtype).expand(tensor.shape)

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> Any:
        # Autograd converts it to the dtype of the input.
        return gradients[0], None
