"""The operators' formulas for `FlopCounterMode`, which importing this registers.

They count as PyTorch counts its own attention: two products forward and five backward, over every
pair of a query and a key of one sequence, masked or not.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

from .._call import Caches, Call, Inference
from . import operators


def _forward(*fields: Any, **_: Any) -> Any:
    return _count(Call(*fields), head_products=1, value_products=1)


def _backward(*arguments: Any, **_: Any) -> Any:
    call = Call(*arguments[5:][: len(Call._fields)])
    return _count(call, head_products=3, value_products=2)


def _inference(caches: Caches, extras: Inference, call: Call) -> Any:
    if not extras.is_cached:
        return _count(call, head_products=1, value_products=1)
    slots = (caches[0] if caches else call.k).shape[1]
    if extras.block_table is not None:
        slots *= extras.block_table.shape[1]
    queries = _lengths(call.q, call.cu_seqlens_q, call.seqused_q)
    if _has_values(extras.cache_seqlens):
        keys = extras.cache_seqlens.tolist()
    elif _has_values(call.cu_seqlens_k) or _has_values(call.seqused_k):
        keys = _lengths(call.k, call.cu_seqlens_k, call.seqused_k)
    else:
        keys = [slots if extras.length is None else extras.length] * len(queries)
    appended = call.k.shape[1] if caches else 0
    return _count(call, 1, 1, _pairs(queries, [cached + appended for cached in keys]))


def _count(call: Call, head_products: int, value_products: int, pairs: Any = None) -> Any:
    """Count so many products over the head dim of `q`, and over that of `v`."""
    k = call.q if call.k is None else call.k
    v = k if call.v is None else call.v
    if pairs is None and call.cu_seqlens_q is None:
        pairs = call.q.shape[0] * call.q.shape[1] * k.shape[1]
    elif pairs is None:
        queries = _lengths(call.q, call.cu_seqlens_q, call.seqused_q)
        pairs = _pairs(queries, _lengths(k, call.cu_seqlens_k, call.seqused_k))
    heads, head_dim = call.q.shape[-2:]
    return 2 * pairs * heads * (head_products * head_dim + value_products * v.shape[-1])


def _pairs(queries: list[Any], keys: list[Any]) -> Any:
    return sum(own * seen for own, seen in zip(queries, keys, strict=True))


def _lengths(tensor: Tensor, starts: Any, used: Any) -> list[Any]:
    """Give each sequence's length. While tracing, packed sequences count as equally long."""
    if _has_values(used):
        return list(used.tolist())
    if starts is None:
        return [tensor.shape[1]] * tensor.shape[0]
    if _has_values(starts):
        return list(starts.diff().tolist())
    sequences = len(starts) - 1
    return [tensor.shape[0] // sequences for _ in range(sequences)]


def _has_values(indices: Any) -> bool:
    return type(indices) is Tensor and not indices.is_meta


def _regrouped(*arguments: Any, **_: Any) -> Any:
    return operators.regrouped(_inference, *arguments)


# In PyTorch 2.3, `register_flop_formula` files a formula under a key that is never looked up.
for _formula, _names in (
    (_forward, ("forward", "forward_only", "forward_with_residual")),
    (_backward, ("backward",)),
    (_regrouped, ("infer", "append")),
):
    for _name in _names:
        flop_counter.flop_registry[getattr(torch.ops.flash_attn_hip, _name)] = _formula
