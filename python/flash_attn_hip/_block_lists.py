"""The lists of block-sparse attention."""

from __future__ import annotations

from typing import Any, NamedTuple


class BlockLists(NamedTuple):
    """For each block of queries, the blocks of keys that it sees.

    The lists lie end to end, as the rows of a sparse matrix do in CSR form. Blocks count from the
    start of each sequence, and a sequence may end within one.

    Attributes:
        block_size: 64 or 128 queries, by as many keys.
        offsets: int32, `(batch, heads, blocks + 1)`. Block `b` of the queries sees the blocks of
            keys `indices[offsets[..., b] : offsets[..., b + 1]]`. It may have 1 for the batch, and
            1 or `kv_heads` for the heads, which then share their lists.
        indices: int32, `(entries,)`. Each list must rise.
        mask_indices: int32, `(entries,)`: each entry's bit mask, or -1 for a whole block. None if
            all are whole.
        bit_masks: uint8, `(masks, block_size, block_size // 8)`, as `numpy.packbits` gives them
            with `bitorder="little"`. A set bit shows a key.
    """

    block_size: int
    offsets: Any
    indices: Any
    mask_indices: Any = None
    bit_masks: Any = None

    @staticmethod
    def from_blocks(blocks: Any, block_size: int = 128) -> BlockLists:
        """List the blocks that are true in a PyTorch tensor, on its device and without waiting.

        `blocks` is boolean, `(batch, heads, query blocks, key blocks)`. The first two axes may be 1
        or left out. The lists take 4 bytes for each of its elements.
        """
        # Here, since it imports PyTorch.
        import flash_attn_hip._torch.sparse.blocks as tensors

        return BlockLists(block_size, *tensors.list_blocks(blocks))

    @staticmethod
    def from_block_mask(block_mask: Any, batch: int, heads: int) -> BlockLists:
        """Convert a `BlockMask` of FlexAttention, for queries of this batch and number of heads.

        `flex_attention` does so by itself. This evaluates `mask_mod` on the partial blocks, and
        waits for the device to learn how many they are.
        """
        # Here, since it imports PyTorch.
        import flash_attn_hip._torch.sparse.block_mask as block_masks

        return BlockLists(*block_masks.convert(block_mask, batch, heads))
