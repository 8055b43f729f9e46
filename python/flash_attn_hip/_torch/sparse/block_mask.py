"""Block lists from FlexAttention's `BlockMask`.

It has one table of partial blocks, in which `mask_mod` decides each element, and may have one of
whole blocks. Each has a count and a row of indices for every block of queries, in any order.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask, noop_mask
from torch.nn.functional import pad

from ..._arguments import invalid
from .bits import packed

# `mask_mod` gets so many elements at a time, since its intermediate results may take 8 bytes each.
_ELEMENTS_AT_A_TIME = 1 << 21
# The side of the blocks of a `BlockMask` that covers any lengths.
_ENDLESS = 1 << 30


class _Entries(NamedTuple):
    """Blocks in no order. Each field has an element for each."""

    batch: Tensor
    head: Tensor
    row: Tensor
    column: Tensor
    is_partial: Tensor


def convert(block_mask: Any, batch: int, heads: int) -> tuple[int, Tensor, Tensor, Any, Any]:
    """Give the fields of `BlockLists`."""
    check_type(block_mask)
    size, lengths = _block_size(block_mask), block_mask.seq_lengths
    rows, columns = (-(-length // size) for length in lengths)
    shape = _shape_of_lists(block_mask, batch, heads)
    entries = _subdivided(_entries(block_mask, shape), block_mask, size)

    lists = (entries.batch * shape[1] + entries.head) * rows + entries.row
    # A wrong column stays in its list, where the library refuses it.
    order = (lists * columns + entries.column.clamp(0, columns - 1)).argsort()
    entries, device = _Entries(*(x[order] for x in entries)), order.device
    firsts = torch.arange(shape[0] * shape[1], device=device).view(*shape, 1) * rows
    offsets = torch.searchsorted(lists[order], firsts + torch.arange(rows + 1, device=device))
    is_traced = torch.compiler.is_compiling()
    if block_mask.mask_mod is noop_mask or not (is_traced or entries.is_partial.any()):
        return size, offsets.int(), entries.column.int(), None, None

    mask_indices = torch.where(entries.is_partial, entries.is_partial.cumsum(0) - 1, -1)
    places = entries.is_partial.nonzero().flatten()
    partial = [x[places] for x in entries]
    if is_traced:
        # A compiler fuses `mask_mod`, and cannot loop over a size that depends on values. It must
        # also know that this size is not 0 or 1, so there are two masks that no entry names.
        chunks = [[pad(x, (0, 2)) for x in partial]]
    else:
        step = _ELEMENTS_AT_A_TIME // size**2
        chunks = [[x[n : n + step] for x in partial] for n in range(0, len(places), step)]
    masks = [_bit_masks(block_mask, _Entries(*chunk), size) for chunk in chunks]
    return size, offsets.int(), entries.column.int(), mask_indices.int(), torch.cat(masks)


def check_type(block_mask: Any) -> None:
    """Refuse a dense mask in particular."""
    if not isinstance(block_mask, BlockMask):
        reason = f"it is a {type(block_mask).__name__}"
        raise TypeError(invalid("block_mask", reason, "make one with `create_block_mask`"))


def check_lengths(block_mask: BlockMask, queries: int, keys: int) -> None:
    """Refuse a mask for other lengths, as PyTorch does."""
    lengths = block_mask.seq_lengths
    if tuple(lengths) != (queries, keys):
        reason = f"it is for {lengths[0]} queries and {lengths[1]} keys"
        fix = f"create it for {queries} and {keys}"
        raise ValueError(invalid("block_mask", reason, fix))


def hides_nothing(block_mask: BlockMask) -> bool:
    """Whether it is what PyTorch passes around in place of None."""
    return min(block_mask.BLOCK_SIZE) == _ENDLESS and block_mask.mask_mod is noop_mask


def _block_size(block_mask: BlockMask) -> int:
    for size in (128, 64):
        if all(side % size == 0 for side in block_mask.BLOCK_SIZE):
            return size
    reason = f"its BLOCK_SIZE is {block_mask.BLOCK_SIZE}"
    raise ValueError(invalid("block_mask", reason, "create it with multiples of 64"))


def _shape_of_lists(block_mask: BlockMask, batch: int, heads: int) -> tuple[int, int]:
    """The batch and the heads that need lists of their own.

    PyTorch gives `mask_mod` the true sequence and head even where the tables are shared.
    """
    own = (1, 1, *block_mask.kv_num_blocks.shape[:-1])[-2:]
    if block_mask.kv_num_blocks.ndim > 3 or own[0] not in (1, batch) or own[1] not in (1, heads):
        reason = f"its shape is {list(block_mask.shape)}"
        raise ValueError(invalid("block_mask", reason, f"create it with B={batch} and H={heads}"))
    if own == (batch, heads) or block_mask.mask_mod is noop_mask or batch * heads == 0:
        return own[0], own[1]

    def first_element(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Any:
        return block_mask.mask_mod(b, h, q, kv)

    # `vmap` broadcasts its result along an argument that the function has not used.
    probe = create_mask(first_element, batch, heads, 1, 1, block_mask.kv_num_blocks.device)
    return batch if probe.stride(0) else own[0], heads if probe.stride(1) else own[1]


def _entries(block_mask: BlockMask, shape: tuple[int, int]) -> _Entries:
    tables: list[Any] = [(block_mask.kv_num_blocks, block_mask.kv_indices)]
    if block_mask.full_kv_num_blocks is not None:
        tables.append((block_mask.full_kv_num_blocks, block_mask.full_kv_indices))
    # Side by side, so that a compiler has to follow only one size that depends on values.
    listed = [torch.arange(x.shape[-1], device=x.device) < n[..., None] for n, x in tables]
    is_listed, indices = (torch.cat(parts, -1) for parts in (listed, [x for _, x in tables]))
    batch, head, row, place = is_listed.expand(*shape, *indices.shape[-2:]).nonzero().unbind(1)
    column = indices.expand(*shape, *indices.shape[-2:])[batch, head, row, place]
    return _Entries(batch, head, row, column.long(), place < block_mask.kv_indices.shape[-1])


def _subdivided(entries: _Entries, block_mask: BlockMask, size: int) -> _Entries:
    """Cut larger blocks into those of `size`, and leave out the pieces past the lengths."""
    counts = [-(-length // size) for length in block_mask.seq_lengths]
    factors = [side // size for side in block_mask.BLOCK_SIZE]
    if factors == [1, 1]:
        return entries
    down, across = (
        torch.arange(min(factor, count), device=entries.row.device)
        for factor, count in zip(factors, counts, strict=True)
    )
    batch, head, row, column, is_partial = (x[:, None, None] for x in entries)
    row, column = row * factors[0] + down[:, None], column * factors[1] + across
    # The first piece of a block that is itself past the keys stays, to be refused.
    is_inside = (row < counts[0]) & ((column < counts[1]) | (across == 0))
    places = is_inside.nonzero().unbind(1)
    return _Entries(
        *(x.expand_as(is_inside)[places] for x in (batch, head, row, column, is_partial))
    )


def _bit_masks(block_mask: BlockMask, entries: _Entries, size: int) -> Tensor:
    queries, keys = block_mask.seq_lengths
    first_query, first_key = entries.row * size, entries.column * size

    def in_block(entry: Tensor, _: Tensor, i: Tensor, j: Tensor) -> Any:
        # `mask_mod` may index tensors that end with the sequence.
        query = (first_query[entry] + i).clamp(0, queries - 1)
        key = (first_key[entry] + j).clamp(0, keys - 1)
        return block_mask.mask_mod(entries.batch[entry], entries.head[entry], query, key)

    count, device = entries.row.shape[0], entries.row.device
    visible = create_mask(in_block, count, 1, size, size, device)
    if visible.dtype != torch.bool:
        reason = f"its mask_mod returns {visible.dtype}"
        raise TypeError(invalid("block_mask", reason, "return a boolean"))
    return packed(visible.reshape(count, size, size))
