"""Block lists from a boolean tensor of blocks."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._arguments import invalid
from ..._native import MAX_AXIS


def list_blocks(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Give the offsets and the indices. No size depends on a value, so nothing waits."""
    if not isinstance(blocks, Tensor) or blocks.dtype != torch.bool:
        kind = blocks.dtype if isinstance(blocks, Tensor) else f"a {type(blocks).__name__}"
        raise TypeError(invalid("blocks", f"it is {kind}", "pass a boolean PyTorch tensor"))
    if not 2 <= blocks.ndim <= 4 or blocks.numel() >= MAX_AXIS:
        fix = f"make it (batch, heads, query blocks, key blocks), with under {MAX_AXIS} in all"
        raise ValueError(invalid("blocks", f"its shape is {list(blocks.shape)}", fix))
    blocks = blocks[(None,) * (4 - blocks.ndim)]

    ends = pad(blocks.sum(-1).cumsum(-1), (1, 0))
    totals = ends[..., -1:]
    offsets = ends + totals.flatten().cumsum(0).view_as(totals) - totals
    # Every hidden block goes to one more entry at the end, which is in no list.
    is_listed, spare = blocks.flatten(), blocks.numel()
    entries = torch.where(is_listed, is_listed.cumsum(0) - 1, spare)
    columns = torch.arange(blocks.shape[-1], dtype=torch.int32, device=blocks.device)
    indices = columns.new_zeros(spare + 1).scatter_(0, entries, columns.expand_as(blocks).flatten())
    return offsets.int(), indices
