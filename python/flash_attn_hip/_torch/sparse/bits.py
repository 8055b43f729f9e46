"""The bit masks of partial blocks."""

from __future__ import annotations

import torch
from torch import Tensor


def packed(visible: Tensor) -> Tensor:
    """Pack each eight booleans along the last axis into a byte, the first in its lowest bit."""
    shifts = torch.arange(8, dtype=torch.uint8, device=visible.device)
    in_eights = visible.reshape(*visible.shape[:-1], visible.shape[-1] // 8, 8)
    return (in_eights.byte() << shifts).sum(-1, dtype=torch.uint8)
