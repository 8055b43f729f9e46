"""Overrides `scaled_dot_product_attention`.

The operator itself is overridden, and not the flash operators below it: on a chip that AOTriton
does not know, PyTorch would never call those.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from ..._sdpa import scaled_dot_product_attention
from .overriding import register, replace, with_module
from .routing import refusal, route

_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
_COMPOSITE = DispatchKey.CompositeImplicitAutograd
# Inference mode skips autograd's keys, and `vmap` would otherwise go straight to PyTorch's code.
_KEYS = "CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "FuncTorchVmapMode"
_STRIDED_NESTED_KEYS = "NestedTensorCPU", "NestedTensorCUDA", "AutogradNestedTensor"

# PyTorch's own code, whatever is registered for a device.
_pytorch = partial(_OPERATOR._op_dk, _COMPOSITE)


def override(undo: ExitStack) -> None:
    """Catch the call on each of the paths that it can take."""
    register(undo, _OPERATOR, _dense, (*_KEYS, *_STRIDED_NESTED_KEYS))
    # In inference mode, modes such as the compiler's get the operator whole, and call this.
    if _COMPOSITE not in _OPERATOR.py_kernels:
        undo.callback(_OPERATOR.py_kernels.pop, _COMPOSITE)
        _OPERATOR.py_impl(_COMPOSITE)(_dense)
    # Jagged tensors never reach the dispatcher.
    with_module(undo, "torch.nested._internal.ops", _override_jagged)


def _override_jagged(undo: ExitStack, nested: Any) -> None:
    name = "jagged_scaled_dot_product_attention"
    replace(undo, nested, name, partial(_jagged, getattr(nested, name)))


def _dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *rest: Any,
    **keywords: Any,
) -> Tensor:
    arguments: Any = query, key, value, attn_mask, *rest
    if query.is_meta:
        # PyTorch makes such calls to find shapes. Nothing is computed, so nothing is counted.
        shaped: Tensor = _pytorch(*arguments, **keywords)
        return shaped
    if query.is_nested or key.is_nested or value.is_nested:
        reason: str | None = "the nested tensors are strided, and not jagged"
    elif query.ndim < 2 or value.ndim < 2:
        reason = "a tensor has fewer than two axes"
    else:
        reason = refusal(query, query.shape[-1], value.shape[-1], key, value, attn_mask)
    return route(
        reason,
        query,
        lambda: _laid_out_like(query, scaled_dot_product_attention(*arguments, **keywords)),
        lambda: _pytorch(*arguments, **keywords),
    )


def _laid_out_like(query: Tensor, out: Tensor) -> Tensor:
    """Order the axes in memory as PyTorch does, since programs take views of its result.

    Our result already has that order, but for a query with the sequence as its outermost axis.
    """
    if out.ndim != 4 or query.ndim != 4:
        return out.contiguous()
    batch, _, seq, _ = query.stride()
    if 0 < batch < seq and query.shape[0] > 1:
        return out.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)
    return out


def _jagged(
    pytorch: Callable[..., Tensor], query: Any, key: Any, value: Any, *rest: Any, **keywords: Any
) -> Tensor:
    arguments = query, key, value, *rest
    if all(x.layout == torch.jagged for x in arguments[:3]):
        q, k, v = (x._values for x in arguments[:3])
        reason = refusal(q, q.shape[-1], v.shape[-1], k, v)
    else:
        reason = "only some of the tensors are jagged"
    return route(
        reason,
        query,
        lambda: scaled_dot_product_attention(*arguments, **keywords),
        lambda: pytorch(*arguments, **keywords),
    )
