"""Attention over a sequence that is spread over the ranks of `torch.distributed`.

    q, k, v = shard(q), shard(k), shard(v)  # (batch, seq / ranks, heads, dim)
    out = ring_attention(q, k, v, causal=True)

Every rank of the group must make the same calls in the same order, backward passes included. Before
a call moves any data, the ranks compare its shapes, dtypes and options. If they differ, or one rank
cannot run its part, all of them raise an error and the group stays usable.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ._agreement import agree_on_call
from ._group import Group
from ._layout import shard, unshard
from ._ring import Ring
from ._ulysses import Ulysses, check_heads

__all__ = ["ring_attention", "shard", "ulysses_attention", "unshard"]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    group: ProcessGroup | None = None,
    softmax_scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Tensor | Any:
    """Attend over the whole sequence, while the shards of `k` and `v` travel round the ranks.

    The result is this rank's shard of what `flash_attn_func` gives for the whole sequence, and the
    arguments that are not listed here are those of that function. Any number of heads works.

    Args:
        q: This rank's `shard` of the queries: `(batch, queries / ranks, heads, dim)`.
        k: Its shard of the keys, `(batch, keys / ranks, kv_heads, dim)`.
        v: Its shard of the values.
        group: The ranks that share the sequence; by default all.
        sinks: `(heads,)`, the same on every rank. As with any weight that all ranks hold, its
            gradient is the sum of those on the ranks.
        dropout_p: The mask follows `torch.manual_seed` and the number of ranks.
        return_lse: Returns `(out, lse)`, both differentiable. The LSE is
            `(batch, heads, queries / ranks)`.
    """
    ranks = Group(group, q)
    call = agree_on_call(
        ranks,
        "ring_attention",
        {"q": q, "k": k, "v": v, "sinks": sinks, "alibi_slopes": None},
        causal=causal,
        softmax_scale=softmax_scale,
        window_size=window_size,
        softcap=softcap,
        dropout_p=dropout_p,
    )
    out, lse = Ring.apply(ranks, *call)
    return (out, lse) if return_lse else out


@torch.compiler.disable  # type: ignore[untyped-decorator]
def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    group: ProcessGroup | None = None,
    softmax_scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Tensor | Any:
    """As `ring_attention`, but each rank attends over the whole sequence for some of the heads.

    The number of ranks must divide the query heads. There may be any number of key heads.
    `alibi_slopes` are those of all heads, and the same on every rank.
    """
    ranks = Group(group, q)
    call = agree_on_call(
        ranks,
        "ulysses_attention",
        {"q": q, "k": k, "v": v, "sinks": sinks, "alibi_slopes": alibi_slopes},
        causal=causal,
        softmax_scale=softmax_scale,
        window_size=window_size,
        softcap=softcap,
        dropout_p=dropout_p,
    )
    check_heads(ranks, call)
    out, lse = Ulysses.apply(ranks, *call)
    return (out, lse) if return_lse else out
