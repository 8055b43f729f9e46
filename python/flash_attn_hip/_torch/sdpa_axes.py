"""Brings tensors of `(..., heads, seq, dim)` to the four axes that the kernels take."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._arguments import invalid
from .._shapes import check_size
from .expanded import unexpanded

# Attention on a query, a key and a value of `(batch, heads, seq, dim)`, and perhaps a mask.
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def attend_on_any_axes(
    attend: Attend, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> Tensor:
    """Broadcast as PyTorch does, and take the empty axes that the kernels refuse."""
    if value.numel() == 0 or query.shape[-2] == 0:
        # Here PyTorch does not broadcast, and takes the shape from the query alone.
        return _zeros(attend, query, key, value, mask)
    if query.shape[-1] == 0 and key.shape[-1] == 0:
        # Every product of a query and a key is 0, as it is with one more column of zeros.
        check_size("query", query.shape)
        check_size("key", key.shape)
        query, key = (torch.nn.functional.pad(x, (0, 1)) for x in (query, key))
    rank = max(query.ndim, key.ndim, value.ndim)
    query, key, value = _broadcast(query, key, value, enable_gqa)
    if query.shape[-3] == 0:
        out = _zeros(attend, query, key, value, mask)
    elif query.ndim == 4:
        out = attend(query, key, value, mask)
    else:
        out = _attend_folded(attend, query, key, value, _aligned(mask, query))
    return out if rank >= 4 else out.reshape(out.shape[-rank:])


def _zeros(
    attend: Attend, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    """Give the result of a call that has nothing to compute.

    A call on an empty batch checks the dtypes, the devices and the options, follows autocast, and
    ties the result to the inputs, whose gradients are then zeros.
    """

    def emptied(tensor: Tensor) -> Tensor:
        return tensor[None][:0].reshape(0, 1, 1, 1)

    for name, other, axis, what in (("query", query, -1, "head dim"), ("value", value, -2, "seq")):
        check_size(name, other.shape)
        if key.shape[axis] != other.shape[axis]:
            reason = f"its {what} is {key.shape[axis]}, and that of `{name}` {other.shape[axis]}"
            raise ValueError(invalid("key", reason, "make them equal"))
    mask = None if mask is None else emptied(mask)
    nothing = attend(emptied(query), emptied(key), emptied(value), mask)
    return nothing.new_zeros((*query.shape[:-1], value.shape[-1])) + nothing.sum()


def _broadcast(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Give all three the same batch axes, at least one, and `key` and `value` the same heads."""
    query, key, value = (x if x.ndim > 2 else x[None] for x in (query, key, value))
    shapes = [x.shape[:-3] for x in (query, key, value)]
    try:
        batch = torch.broadcast_shapes((1,), *shapes)
    except RuntimeError:
        reason = f"the batch axes of query, key and value are {[list(x) for x in shapes]}"
        raise ValueError(invalid("key", reason, "make them equal, or 1")) from None
    heads, key_heads, value_heads = query.shape[-3], key.shape[-3], value.shape[-3]
    most = max(key_heads, value_heads) if key_heads > 0 else 0
    heads = most if heads == 1 else heads
    for name, own in (("key", key_heads), ("value", value_heads)):
        if own not in (1, heads) and not (enable_gqa and own > 0 and heads % own == 0):
            fix = "use a divisor of that" + ("" if enable_gqa else ", and set `enable_gqa=True`")
            raise ValueError(invalid(name, f"it has {own} heads, and the query {heads}", fix))
    kv_heads = most if most % max(min(key_heads, value_heads), 1) == 0 else heads

    def expand(name: str, tensor: Tensor, wanted: int) -> Tensor:
        shape = (*batch, wanted, *tensor.shape[-2:])
        repeats = tensor.shape[-3] not in (1, wanted)
        if repeats or len(batch) > 1:
            # These may be copied before the kernels see them.
            check_size(name, (math.prod(batch), *shape[-3:]))
        if repeats:
            tensor = tensor.repeat_interleave(wanted // tensor.shape[-3], dim=-3)
        return tensor.expand(shape)

    return (
        expand("query", query, heads),
        expand("key", key, kv_heads),
        expand("value", value, kv_heads),
    )


def _aligned(mask: Tensor | None, query: Tensor) -> Tensor | None:
    """Give a mask as many axes as the query has."""
    if mask is None:
        return None
    shape, outer = (*[1] * query.ndim, *mask.shape)[-query.ndim :], query.shape[:-2]
    fits = all(shape[axis] == 1 or shape[axis] == size for axis, size in enumerate(outer))
    if not fits or math.prod(mask.shape[: -query.ndim]) != 1:
        reason = f"its shape is {list(mask.shape)}, beside batch axes and heads of {list(outer)}"
        raise ValueError(invalid("attn_mask", reason, "make its own equal, or 1"))
    mask = mask.reshape(shape)
    check_size("attn_mask", (math.prod(shape[:-3]), *shape[-3:]))
    # An expanded bias that is learned gets a gradient for each repetition, so it keeps them. The
    # queries and keys stay in any case, for the kernels to check their number.
    if not (mask.requires_grad and torch.is_grad_enabled()):
        mask = unexpanded(mask)
        mask = mask.expand(*mask.shape[:-2], *shape[-2:])
    return mask


def _attend_folded(
    attend: Attend, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    """Fold several batch axes away, without copying a mask that has rows and columns.

    The kernels step through a mask with one stride for the batch and one for the heads. So where
    the batch axes cannot all share a stride, those that can share the heads' are counted as heads.
    """
    batch, heads = list(range(query.ndim - 3)), [query.ndim - 3]
    if mask is not None and not _can_merge(mask, query, batch):
        if mask.shape[-2] == 1 or mask.shape[-1] == 1 or query.numel() == 0:
            # Such a mask is smaller than the inputs, which another order of axes might copy.
            mask = mask.expand(*query.shape[:-3], *mask.shape[-3:])
        else:
            for axis in batch[::-1]:
                if _can_merge(mask, query, [axis, *heads]):
                    heads = [axis, *heads]
            batch = [axis for axis in batch if axis not in heads]
            if not _can_merge(mask, query, batch):
                return _attend_in_turn(attend, query, key, value, mask, batch)

    order = [*batch, *heads, query.ndim - 2, query.ndim - 1]

    def fold(tensor: Tensor) -> Tensor:
        return tensor.permute(order).flatten(len(batch), -3).flatten(0, len(batch) - 1)

    out = attend(fold(query), fold(key), fold(value), None if mask is None else fold(mask))
    out = out.reshape([*[query.shape[axis] for axis in order[:-1]], value.shape[-1]])
    out = out.permute([order.index(axis) for axis in range(query.ndim)])
    return out.contiguous() if query.is_contiguous() else out


def _attend_in_turn(
    attend: Attend, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, batch: Sequence[int]
) -> Tensor:
    """Make a call for each entry of one of the batch axes, for a mask that needs three strides."""
    # It is an axis that the mask has, so no two calls add to the same element of its gradient.
    axis = [axis for axis in batch if mask.shape[axis] > 1][0]  # noqa: RUF015, for older compilers
    parts = [x.unbind(axis) for x in (query, key, value, mask)]
    outs = [_attend_folded(attend, *[x[n] for x in parts]) for n in range(mask.shape[axis])]
    return torch.stack(outs, axis)


def _can_merge(mask: Tensor, query: Tensor, axes: Sequence[int]) -> bool:
    """Whether a view of the mask can have one axis in place of these."""
    axes = [axis for axis in axes if query.shape[axis] != 1]
    broadcast = [axis for axis in axes if mask.shape[axis] == 1]
    if broadcast:
        return broadcast == axes
    steps = [(axes[n - 1], axes[n]) for n in range(1, len(axes))]
    return all(
        mask.stride(outer) == mask.stride(inner) * mask.shape[inner] for outer, inner in steps
    )
