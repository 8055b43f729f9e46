"""Block lists in place of a square mask, where the kernels have no options for a pattern."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._block_lists import BlockLists
from .._torch.sparse.strips import BLOCK_SIZE, list_strips
from . import _masks, _packing
from ._masks import LazyMask
from ._packing import Packing
from ._patterns import real_keys_of


class Selection(NamedTuple):
    """What a layer that selects blocks of keys gets from its indexer, as its `block_indices`."""

    # `(batch, kv_heads, queries, n)`: the keys of those blocks that a query may see, or -1.
    keys: Tensor


def suit(q: Tensor) -> bool:
    """Whether lists are worth it for `(batch, seq, ...)`, and their size may depend on values."""
    return q.shape[1] > BLOCK_SIZE and q.numel() > 0 and not _packing.is_in_a_graph(q)


def of_mask(mask: LazyMask, packing: Packing | None, q: Tensor, k: Tensor) -> BlockLists | None:
    """List a mask once for all layers, or give None if lists cannot stand for it."""
    for known_packing, lists in mask.listed:
        if _are_equal(known_packing, packing):
            return None if lists is None else _moved(lists, q.device)
    request = (
        mask.request if packing is None else _packing.with_own_chunks(packing, mask.request, q)
    )
    real, has_blind_token = real_keys_of(request), False

    def strip(rows: slice) -> Tensor:
        nonlocal has_blind_token
        visible = _masks.rows_of(request, rows)
        sees_none = ~visible.any(-1)[:, 0]
        if real is not None and q.shape[1] <= k.shape[1]:
            own = request["q_offset"] - request["kv_offset"] + _numbers(rows, real)
            # Keys that are all padding may be another sequence's, which real queries attend to.
            sees_none &= real[:, own.clamp(0, k.shape[1] - 1)] | ~real.any(-1, keepdim=True)
        has_blind_token |= bool(sees_none.any())
        return visible.to(q.device)

    found = _listed(strip, 1, packing, q, k)
    # Eager's finite mask gives a query that sees no key the mean of all values, and lists give it
    # zeros. Only padding may differ so.
    mask.listed.append((packing, None if has_blind_token else found))
    return None if has_blind_token else found


def of_selection(selection: Selection, packing: Packing | None, q: Tensor, k: Tensor) -> BlockLists:
    """List the blocks that any query of a block has selected."""

    def strip(rows: slice) -> Tensor:
        keys = selection.keys[:, :, rows]
        # The first column takes every -1.
        visible = keys.new_zeros((*keys.shape[:3], 1 + k.shape[1]), dtype=torch.bool)
        return visible.scatter_(-1, keys + 1, True)[..., 1:]

    return _listed(strip, selection.keys.shape[1], packing, q, k)


def _listed(
    strip: Callable[[slice], Tensor], heads: int, packing: Packing | None, q: Tensor, k: Tensor
) -> BlockLists:
    def within_sequences(rows: slice) -> Tensor:
        visible = strip(rows)
        return visible if packing is None else visible & _packing.same_sequence(packing, q, k, rows)

    return list_strips(within_sequences, q.shape[1], q.shape[0] * heads * max(k.shape[1], 1))


def _numbers(rows: slice, like: Tensor) -> Tensor:
    return torch.arange(rows.start, rows.stop, device=like.device)


def _are_equal(a: Packing | None, b: Packing | None) -> bool:
    if a is None or b is None:
        return a is b
    return all(torch.equal(x.to(y.device), y) for x, y in zip(a, b, strict=True))


def _moved(lists: BlockLists, device: torch.device) -> BlockLists:
    tensors: list[Any] = [x.to(device) for x in lists[1:]]
    return BlockLists(lists.block_size, *tensors)
