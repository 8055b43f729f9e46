"""What the two autograd functions share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._call import ARRAYS, Call
from ._group import Group


def save(context: Any, group: Group, call: Call, out: Tensor, state: Tensor) -> None:
    """Keep what the backward pass needs, where checkpointing and offloading can see it."""
    context.save_for_backward(out, state, *call[:ARRAYS])
    context.group, context.settings = group, call[ARRAYS:]


def restore(context: Any) -> tuple[Group, Call, Tensor, Tensor]:
    """Return what `save` was given."""
    # PyTorch records a backward pass only under `create_graph`.
    if torch.is_grad_enabled():
        raise RuntimeError("flash_attn_hip has no second derivative; leave out `create_graph`")
    out, state, *arrays = context.saved_tensors
    return context.group, Call(*arrays, *context.settings), out, state


def spread(dq: Tensor, dk: Tensor, dv: Tensor, dsinks: Tensor | None) -> tuple[Tensor | None, ...]:
    """Put the gradients in the places of the arguments, which are a group and a `Call`."""
    gradients = {"q": dq, "k": dk, "v": dv, "sinks": dsinks}
    return None, *map(gradients.get, Call._fields)
