"""Ulysses attention: the ranks trade their shards of the sequence for shards of the heads."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._arguments import invalid
from .._call import Call
from .._torch import operators
from . import _passes
from ._function import restore, save, spread
from ._group import Group
from ._layout import join_shards, take_shard


def check_heads(group: Group, call: Call) -> None:
    """Refuse query heads that cannot be shared. All ranks have as many, so all of them do."""
    heads = call.q.shape[2]
    if heads % group.size:
        reason = f"{group.size} ranks cannot share its {heads} heads evenly"
        raise ValueError(invalid("q", reason, "use `ring_attention`, or another number of ranks"))


class Ulysses(torch.autograd.Function):
    """Takes a `Group` and the fields of a `Call`, and returns the output and the LSE."""

    @staticmethod
    def forward(context: Any, group: Group, *fields: Any) -> tuple[Tensor, Tensor]:
        """Trade, attend and trade back."""
        call = Call(*fields)
        heads, kv_heads = call.q.shape[2], call.k.shape[2]
        # A key head whose queries are on several ranks is needed on each of them.
        group_size = heads // kv_heads
        copies = context.copies = group_size // math.gcd(group_size, heads // group.size)
        k, v = (x if copies == 1 else x.repeat_interleave(copies, 2) for x in (call.k, call.v))

        def own_heads(per_head: Tensor | None) -> Tensor | None:
            return None if per_head is None else per_head.chunk(group.size, -1)[group.rank]

        call = call._replace(
            q=_by_heads(group, call.q),
            k=_by_heads(group, k),
            v=_by_heads(group, v),
            sinks=own_heads(call.sinks),
            alibi_slopes=own_heads(call.alibi_slopes),
            # Each rank counts its heads from 0, so one seed would repeat one mask.
            seed=None if call.seed is None else call.seed + group.rank,
        )
        out, lse, state = operators.forward(*call)
        save(context, group, call, out, state)
        return _by_tokens(group, out), _by_tokens(group, lse.mT).mT.contiguous()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        """The same, with the gradients of a key head's copies summed in fp32."""
        (group, call, out, state), copies = restore(context), context.copies
        dout, dlse = _by_heads(group, gradients[0]), _by_heads(group, gradients[1].mT).mT
        key_dtype = out.dtype if copies == 1 else torch.float32
        dq, dk, dv, _, dsinks = _passes.backward(call, (out, state, dout, dlse), key_dtype)
        dq, dk, dv = (_by_tokens(group, x) for x in (dq, dk, dv))
        if copies > 1:
            dk, dv = (x.unflatten(2, (-1, copies)).sum(3).to(out.dtype) for x in (dk, dv))
        if dsinks is not None:
            before, after = group.rank * len(dsinks), (group.size - 1 - group.rank) * len(dsinks)
            dsinks = torch.nn.functional.pad(dsinks, (before, after))
        return spread(dq, dk, dv, dsinks)


def _by_heads(group: Group, x: Tensor) -> Tensor:
    """From `(batch, seq / ranks, heads, ...)` to `(batch, seq, heads / ranks, ...)`."""
    return join_shards(group.exchange(torch.stack(x.chunk(group.size, 2))), 1)


def _by_tokens(group: Group, x: Tensor) -> Tensor:
    """Undo `_by_heads`."""
    stacked = torch.stack([take_shard(x, rank, group.size, 1) for rank in range(group.size)])
    return torch.cat(group.exchange(stacked).unbind(), 2)
