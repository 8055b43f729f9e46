"""Overrides the fused operator of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.

In inference they call that, and not `scaled_dot_product_attention`. Turning this fast path off
would reach them too, but then they refuse nested tensors.
"""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...flash_attn_interface import flash_attn_qkvpacked_func, flash_attn_varlen_qkvpacked_func
from .overriding import register
from .routing import refusal, route

_OPERATOR = torch.ops.aten._native_multi_head_attention.default
# A `mask_type`. The other masks broadcast to `(batch, heads, queries, keys)` as they are.
_KEY_PADDING = 1


def override(undo: ExitStack) -> None:
    """Before PyTorch 2.9 a replaced kernel cannot be called, so there it stays."""
    if hasattr(torch.library, "get_kernel"):
        for key in ("CPU", "CUDA", "NestedTensorCPU", "NestedTensorCUDA"):
            # A build for the CPU has no kernels for CUDA.
            if _OPERATOR.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, key)):
                kernel = partial(_kernel, torch.library.get_kernel(_OPERATOR, key))
                register(undo, _OPERATOR, kernel, [key], with_keyset=True)


def _kernel(pytorch: Any, keys: Any, *arguments: Any) -> Any:
    query, key, value, width, heads, *rest = arguments
    # The dispatcher leaves out the last arguments where they have their defaults.
    weights, (mask, need_weights, _, mask_type) = rest[:4], _completed(rest[4:])
    if need_weights:
        reason: str | None = "`nn.MultiheadAttention` has `need_weights=True`, its default"
    elif query is not key or query is not value or (query.is_nested and mask is not None):
        reason = "the fused multi-head operator has other arguments than PyTorch's modules pass"
    else:
        reason = refusal(query, width // heads, width // heads, mask, *weights)
    if mask is not None and mask_type == _KEY_PADDING:
        mask = mask[:, None, None]
    return route(
        reason,
        query,
        lambda: (_self_attention(query, heads, weights, mask), None),
        lambda: pytorch.call_boxed(keys, *arguments),
    )


def _completed(options: list[Any]) -> list[Any]:
    return options + [None, True, True, None][len(options) :]


def _self_attention(x: Tensor, heads: int, weights: list[Tensor], mask: Tensor | None) -> Tensor:
    in_weight, in_bias, out_weight, out_bias = weights
    sequences = x.unbind() if x.is_nested else None
    qkv = linear(x if sequences is None else torch.cat(sequences), in_weight, in_bias)
    qkv = qkv.unflatten(-1, (3, heads, -1))
    if sequences is None:
        # The fused operator hides a key wherever a mask is not zero, whatever its dtype.
        out = flash_attn_qkvpacked_func(qkv, mask=None if mask is None else mask == 0)
        return linear(out.flatten(-2), out_weight, out_bias)
    lengths = [len(sequence) for sequence in sequences]
    starts = torch.tensor([0, *lengths], device=x.device).cumsum(0, dtype=torch.int32)
    out = flash_attn_varlen_qkvpacked_func(qkv, starts, max(lengths))
    out = linear(out.flatten(-2), out_weight, out_bias)
    return torch.nested.as_nested_tensor(list(out.split(lengths)))
