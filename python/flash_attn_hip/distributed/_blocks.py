"""Cuts the scores of one rank's queries and another's keys into calls that the kernels take."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from .._call import Call
from ._layout import Span, spans


class Block(NamedTuple):
    """A call over some rows of the two shards."""

    call: Call
    queries: slice
    keys: slice


def blocks(call: Call, query_rank: int, key_rank: int, ranks: int) -> Iterator[Block]:
    """Yield what the mask leaves visible of a call on two shards. The blocks have no sinks."""
    queries, keys = call.q.shape[1], call.k.shape[1]
    if call.causal or max(call.window_left, call.window_right) >= 0:
        pairs = list(product(spans(query_rank, ranks, queries), spans(key_rank, ranks, keys)))
    else:
        pairs = [(Span(queries, 0, 0), Span(keys, 0, 0))]
    for index, pair in enumerate(pairs):
        # The kernels count positions from a block's corner, so one seed would repeat one mask.
        number = 4 * (query_rank * ranks + key_rank) + index
        seed = None if call.seed is None else call.seed + number
        block = _visible(call._replace(sinks=None, seed=seed), *pair, ranks * (keys - queries))
        if block is not None:
            yield block


def _visible(call: Call, queries: Span, keys: Span, diagonal: int) -> Block | None:
    left, right = (math.inf if side < 0 else side for side in (call.window_left, call.window_right))
    # Query `i` of its span sees key `j` of the other if `lowest <= j - i <= highest`.
    shift = queries.start_in_sequence + diagonal - keys.start_in_sequence
    lowest = int(max(shift - left, -queries.length))
    highest = int(min(shift + (0 if call.causal else right), keys.length))
    # A window of the kernels includes its diagonal. It does, once what is wholly hidden is cut off.
    first_query, first_key = max(-highest, 0), max(lowest, 0)
    if first_query >= queries.length or first_key >= keys.length:
        return None
    query_rows = slice(
        queries.start_in_shard + first_query, queries.start_in_shard + queries.length
    )
    key_rows = slice(keys.start_in_shard + first_key, keys.start_in_shard + keys.length)
    corner = first_key - first_query
    narrowed = call._replace(
        q=call.q[:, query_rows],
        k=call.k[:, key_rows],
        v=call.v[:, key_rows],
        causal=False,
        window_left=corner - lowest,
        window_right=highest - corner,
        top_left=True,
    )
    return Block(narrowed, query_rows, key_rows)
