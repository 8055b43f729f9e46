"""Block lists from a boolean mask that is never written whole, but a strip of queries at a time."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._block_lists import BlockLists
from .bits import packed

BLOCK_SIZE = 128
# A strip has about so many elements, or one block of queries.
_ELEMENTS_AT_A_TIME = 1 << 22


def list_strips(strip: Callable[[slice], Tensor], queries: int, row_elements: int) -> BlockLists:
    """List the blocks of a mask. This waits for the device, to learn how many they are.

    `strip` gives the mask of some queries, as `(batch, heads, queries, keys)`. `row_elements` is
    its size for one query.
    """
    step = max(_ELEMENTS_AT_A_TIME // (row_elements * BLOCK_SIZE), 1) * BLOCK_SIZE
    strips = (strip(slice(n, min(n + step, queries))) for n in range(0, queries, step))
    counts, places, is_partial, bit_masks = zip(*map(_blocks_of, strips), strict=True)
    count, place, partial = torch.cat(counts, -1), torch.cat(places), torch.cat(is_partial)

    # The entries came strip by strip, and must lie sequence by sequence and head by head.
    order = (place[:, 0] * count.shape[1] + place[:, 1]).argsort(stable=True)
    ends = count.flatten().cumsum(0).view_as(count)
    offsets = torch.cat([ends[..., :1] - count[..., :1], ends], -1)
    mask_indices = torch.where(partial, partial.cumsum(0) - 1, -1)
    numbers = (x.int() for x in (offsets, place[order, 3], mask_indices[order]))
    return BlockLists(BLOCK_SIZE, *numbers, torch.cat(bit_masks))  # type: ignore[call-arg]


def _blocks_of(visible: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Give the lists' lengths, the entries' places, which are partial, and those bit masks."""
    queries, keys = visible.shape[-2:]

    def in_blocks(past_the_ends: bool) -> Tensor:
        whole = pad(visible, (0, -keys % BLOCK_SIZE, 0, -queries % BLOCK_SIZE), value=past_the_ends)
        across = whole.shape[3] // BLOCK_SIZE
        return whole.reshape(*whole.shape[:2], -1, BLOCK_SIZE, across, BLOCK_SIZE).transpose(3, 4)

    blocks = in_blocks(False)
    is_listed = blocks.any(-1).any(-1)
    is_partial = is_listed & ~in_blocks(True).all(-1).all(-1)
    return is_listed.sum(-1), is_listed.nonzero(), is_partial[is_listed], packed(blocks[is_partial])
