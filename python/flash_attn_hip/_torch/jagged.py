"""Takes PyTorch's jagged nested tensors as packed sequences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

from .._arguments import invalid
from .._call import Call
from .operators import shared_indices


def attend_jagged(
    attend: Callable[..., Tensor],
    attend_packed: Callable[[Call], Tensor],
    query: Any,
    key: Any,
    value: Any,
    enable_gqa: bool,
) -> Tensor:
    """Attend on `(batch, heads, jagged, dim)` or `(batch, jagged, dim)`, without a copy.

    With another jagged axis, each of its entries is a dense problem, which `attend` gets.
    """
    _check_layouts(query, key, value)
    axis = query._ragged_idx
    if axis < query.ndim - 2:
        return _nested(attend(query.values(), key.values(), value.values()), query, axis)

    # The values are `(heads, total, dim)` or `(total, dim)`.
    q, k, v = (
        x.values().transpose(0, 1) if x.ndim == 4 else x.values()[:, None]
        for x in (query, key, value)
    )
    if k.shape[1] not in (1, q.shape[1]) and not enable_gqa:
        reason = f"it has {k.shape[1]} heads, and the query {q.shape[1]}"
        raise ValueError(invalid("key", reason, "make them equal, or set `enable_gqa=True`"))
    starts, lengths = key.offsets(), key.lengths()
    # Nested tensors that were built apart have offsets of their own, whose values only a wait for
    # the GPU can compare.
    if value.offsets() is not starts:
        starts = shared_indices(starts, value.offsets())
    if value.lengths() is not lengths:
        lengths = shared_indices(_lengths_of(key), _lengths_of(value))
    call = Call(
        q,
        k,
        v,
        cu_seqlens_q=query.offsets().int(),
        cu_seqlens_k=starts.int(),
        seqused_q=None if query.lengths() is None else query.lengths().int(),
        seqused_k=None if lengths is None else lengths.int(),
    )
    out = attend_packed(call)
    return _nested(out, query, 1).transpose(1, 2) if axis == 2 else _nested(out[:, 0], query, 1)


def _check_layouts(query: Any, key: Any, value: Any) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.layout != torch.jagged:
            reason = f"its layout is {tensor.layout}, in a call with nested tensors"
            fix = "make all three nested, with `layout=torch.jagged`"
            raise ValueError(invalid(name, reason, fix))
        axis, rank = tensor._ragged_idx, tensor.ndim
        is_known = axis < rank - 2 or (axis == rank - 2 and rank <= 4)
        if not is_known or (axis, rank) != (query._ragged_idx, query.ndim):
            fix = "give all three the axes (batch, heads, jagged, dim)"
            raise ValueError(invalid(name, f"its shape is {list(tensor.shape)}", fix))


def _lengths_of(nested: Any) -> Tensor:
    lengths: Tensor = nested.offsets().diff() if nested.lengths() is None else nested.lengths()
    return lengths


def _nested(values: Tensor, like: Any, axis: int) -> Tensor:
    """With the very offsets of `like`, so that the two can be added."""
    # The public function for this refuses to be traced.
    nested: Tensor = nested_view_from_values_offsets_lengths(
        values,
        like.offsets(),
        like.lengths(),
        ragged_idx=axis,
        min_seqlen=like._maybe_min_seqlen,
        max_seqlen=like._maybe_max_seqlen,
    )
    return nested
