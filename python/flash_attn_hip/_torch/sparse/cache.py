"""Converts each `BlockMask` once, however many layers use it."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..._block_lists import BlockLists
from .block_mask import convert
from .fingerprint import Fingerprint

_READ = (
    *("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"),
    *("BLOCK_SIZE", "seq_lengths", "mask_mod"),
)
# For each mask, its lists by the batch and the heads of the queries.
_CONVERTED: WeakKeyDictionary[Any, dict[tuple[int, int], tuple[Fingerprint, BlockLists]]]
_CONVERTED = WeakKeyDictionary()


def lists_of(block_mask: Any, batch: int, heads: int) -> BlockLists:
    """Give the lists. A compiled graph pauses for this, or where it may not, converts the mask."""
    if torch.compiler.is_compiling() and _must_be_one_graph():
        return BlockLists(*convert(block_mask, batch, heads))
    lists: BlockLists = _remembered(block_mask, batch, heads)
    return lists


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _remembered(block_mask: Any, batch: int, heads: int) -> BlockLists:
    roots = [getattr(block_mask, name) for name in _READ]
    known = _CONVERTED.setdefault(block_mask, {})
    if (batch, heads) not in known or not known[batch, heads][0].matches(*roots):
        # Training could not save lists that were made in inference mode.
        with torch.inference_mode(False), torch.no_grad():
            lists = BlockLists(*convert(block_mask, batch, heads))
        known[batch, heads] = Fingerprint(*roots), lists
    return known[batch, heads][1]


# The compiler runs this while it traces.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _must_be_one_graph() -> bool:
    if torch.compiler.is_exporting():
        return True
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().one_graph)
