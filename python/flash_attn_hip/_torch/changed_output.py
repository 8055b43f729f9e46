"""Lets a program change the output in place before the backward pass, which then computes it again.

Autograd refuses that for any saved tensor. PyTorch's unfused attention saves no output, so programs
that have only ever run on it may do so, and the switch turns this on.
"""

from __future__ import annotations

import torch
from torch import Tensor

is_on = False


def hide_changes(out: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the tensor to save, and perhaps a witness whose `_version` counts the changes."""
    if not is_on or type(out) is not Tensor or torch._C._are_functorch_transforms_active():
        return out, None
    # It shares the output's count but not its memory, which a checkpoint must be able to free.
    witness = out.detach()
    witness.data = out.new_empty(0)
    return out.data, witness
