"""Which tokens a rank holds.

Half of a shard comes from the front of the sequence, and half from the back. With four ranks:

    rank   0 1 2 3 3 2 1 0

Under a causal mask early queries see few keys and late ones many, so all ranks get the same work.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._arguments import invalid
from ._agreement import agreement, check_tensor, describe, with_own_memory
from ._group import Group


class Span(NamedTuple):
    """Neighbouring tokens."""

    length: int
    start_in_shard: int
    start_in_sequence: int


def spans(rank: int, ranks: int, shard_length: int) -> tuple[Span, Span]:
    """Give the two halves of a rank's shard."""
    front, back = shard_length // 2, shard_length - shard_length // 2
    return Span(front, 0, rank * front), Span(back, front, ranks * shard_length - (rank + 1) * back)


def take_shard(whole: Tensor, rank: int, ranks: int, dim: int) -> Tensor:
    """Copy out a rank's tokens."""
    halves = spans(rank, ranks, whole.shape[dim] // ranks)
    return torch.cat([whole.narrow(dim, x.start_in_sequence, x.length) for x in halves], dim)


def join_shards(stacked: Tensor, dim: int) -> Tensor:
    """Undo `take_shard` for all ranks, which lie along the first axis. `dim` is a shard's."""
    shards, halves = stacked.unbind(), spans(0, 1, stacked[0].shape[dim])
    fronts, backs = ([x.narrow(dim, y.start_in_shard, y.length) for x in shards] for y in halves)
    return torch.cat(fronts + backs[::-1], dim)


def shard(x: Tensor, group: ProcessGroup | None = None, *, dim: int = 1) -> Tensor:
    """Return this rank's share of a sequence that every rank holds whole. Nothing is sent.

    The tokens of a shard are not neighbours, so shard the positions and the labels too.

    Args:
        x: Of any dtype. Its gradient is zero at the tokens of the other ranks.
        group: The ranks that share the sequence; by default all.
        dim: The axis of the sequence, whose length the number of ranks must divide.
    """
    ranks = Group(group, x)
    length = _length(x, dim)
    if length % ranks.size:
        reason = f"{ranks.size} ranks cannot share the {length} tokens of its axis {dim} evenly"
        raise ValueError(invalid("x", reason, f"pad it to a multiple of {ranks.size}"))
    return take_shard(x, ranks.rank, ranks.size, dim)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def unshard(x: Tensor, group: ProcessGroup | None = None, *, dim: int = 1) -> Tensor:
    """Undo `shard`: gather the whole sequence, in its order, on every rank.

    The gradient of `x` is this rank's shard of the result's gradient. That is right if all ranks go
    on to compute the same loss, and sum the gradients of the weights that came before.
    """
    ranks = Group(group, x)
    with agreement(ranks, "unshard") as described:
        _length(x, dim)
        x = with_own_memory("x", x)
        ranks.check_carries("x", x)
        described |= {"x": describe(x), "dim": str(dim % x.ndim)}
    whole: Tensor = _Unshard.apply(x, ranks, dim)
    return whole


def _length(x: Tensor, dim: int) -> int:
    check_tensor("x", x)
    if not (isinstance(dim, int) and -x.ndim <= dim < x.ndim):
        reason = f"it is {dim!r}, and the shape of `x` is {list(x.shape)}"
        raise ValueError(invalid("dim", reason, "name the axis of the sequence"))
    return x.shape[dim]


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, group: Group, dim: int) -> Tensor:
        context.place = group.rank, group.size, dim
        return join_shards(group.gather(x), dim)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return take_shard(gradients[0], *context.place), None, None
