"""The operators' formulas for `FlopCounterMode`, which importing this registers.

They count as PyTorch counts its own attention: two products forward and five backward, over every
pair of a query and a key of one sequence, masked or not.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

from .._call import Caches, Call, Inference, Latent
from . import operators


def _forward(*fields: Any, **_: Any) -> Any:
    return _count(Call(*fields), head_products=1, value_products=1)


def _backward(*arguments: Any, **_: Any) -> Any:
    call = Call(*arguments[5:][: len(Call._fields)])
    return _count(call, head_products=3, value_products=2)


def _inference(caches: Caches, extras: Inference, call: Call) -> Any:
    if not extras.is_cached:
        return _count(call, head_products=1, value_products=1)
    queries, appended = _lengths(call.q, call.cu_seqlens_q), call.k.shape[1] if caches else 0
    lengths = extras.cache_seqlens if call.seqused_k is None else call.seqused_k
    if lengths is None and _has_values(call.cu_seqlens_k):
        lengths = call.cu_seqlens_k.diff()
    if not _has_values(lengths):
        pages = 1 if extras.block_table is None else extras.block_table.shape[1]
        slots = pages * (caches[0] if caches else call.k).shape[1]
        lengths = slots - appended if extras.length is None else extras.length
    return _count(call, 1, 1, _pairs(call, queries, lengths + appended))


def _latent(*fields: Any, **_: Any) -> Any:
    """Count the gaps in a list as keys."""
    call = Latent(*fields)
    batch, queries, heads, head_dim = call.q.shape
    if _has_values(call.cache_seqlens):
        keys = int(call.cache_seqlens.sum())
    elif call.indices is not None:
        keys = batch * call.indices.shape[1]
    else:
        keys = batch * call.block_table.shape[1] * call.k_cache.shape[1]
    return 2 * queries * keys * heads * (head_dim + call.value_dim)


def _count(call: Call, head_products: int, value_products: int, pairs: Any = None) -> Any:
    """Count so many products over the head dim of `q`, and over that of `v`."""
    k = call.q if call.k is None else call.k
    v = k if call.v is None else call.v
    if pairs is None:
        pairs = _pairs(call, _lengths(call.q, call.cu_seqlens_q), _lengths(k, call.cu_seqlens_k))
    heads, head_dim = call.q.shape[-2:]
    return 2 * pairs * heads * (head_products * head_dim + value_products * v.shape[-1])


def _pairs(call: Call, queries: Any, keys: Any) -> Any:
    """Each length is a tensor, or one size for all sequences, which may be symbolic."""
    if isinstance(queries, Tensor) or isinstance(keys, Tensor):
        return int((torch.as_tensor(queries).cpu().long() * torch.as_tensor(keys).cpu()).sum())
    starts = call.cu_seqlens_q
    return (call.q.shape[0] if starts is None else starts.shape[0] - 1) * queries * keys


def _lengths(tensor: Tensor, starts: Any) -> Any:
    """While tracing, packed sequences count as equally long."""
    if starts is None:
        return tensor.shape[1]
    return starts.diff() if _has_values(starts) else tensor.shape[0] // (starts.shape[0] - 1)


def _has_values(indices: Any) -> bool:
    return type(indices) is Tensor and not indices.is_meta


def _regrouped(*arguments: Any, **_: Any) -> Any:
    return operators.regrouped(_inference, *arguments)


# In PyTorch 2.3, `register_flop_formula` files a formula under a key that is never looked up.
for _formula, _names in (
    (_forward, ("forward", "forward_only", "forward_with_residual")),
    (_backward, ("backward",)),
    (_regrouped, ("infer", "append")),
    (_latent, ("latent",)),
):
    for _name in _names:
        flop_counter.flop_registry[getattr(torch.ops.flash_attn_hip, _name)] = _formula
