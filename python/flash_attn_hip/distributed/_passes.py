"""The native passes with results in fp32, to be added up before they are rounded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._call import Call
from .._torch.lending import lend, lend_call, queue

# The output, the state, `dout`, and perhaps `dlse`.
Saved = Sequence[Tensor | None]
# Among the row terms, as `QueryPhase` in the Rust crate lays them out. The others add up.
SAME_IN_EVERY_PART, ROUNDED_ROW_SUM = slice(0, 4, 3), slice(2, 3)


def forward(call: Call) -> list[Tensor]:
    """Return the output, the LSE and the state."""
    return _run(_native.forward, call, (), _like_forward(call))


def merge(call: Call, *parts: Sequence[Tensor]) -> list[Tensor]:
    """Merge results of `forward` for the queries of `call`."""
    lent = [lend((out, state)) for out, _, state in parts]
    return _run(_native.merge, call, (lent,), _like_forward(call))


def query_phase(call: Call, saved: Saved) -> list[Tensor]:
    """Return these keys' share of `dq`, of the row terms and of the mean key."""
    results = [_fp32(call, x) for x in (call.q.shape, (*_rows(call), 4), call.q.shape)]
    return _run(_native.query_phase, call, (lend(saved),), results)


def key_value_phase(call: Call, state: Tensor, dout: Tensor, row_terms: Tensor) -> list[Any]:
    """Return these queries' share of `dk` and `dv`, and of `dsinks` if there are sinks."""
    results = [x if x is None else _fp32(call, x.shape) for x in (call.k, call.v, call.sinks)]
    return _run(_native.key_value_phase, call, (lend((state, dout, row_terms)),), results)


def backward(call: Call, saved: Saved, key_dtype: torch.dtype) -> list[Any]:
    """Return `dq` like `q`, `dk` and `dv` in `key_dtype`, no `dbias`, and perhaps `dsinks`."""
    dk, dv = (x.new_empty(x.shape, dtype=key_dtype) for x in (call.k, call.v))
    dsinks = None if call.sinks is None else _fp32(call, call.sinks.shape)
    results = [call.q.new_empty(call.q.shape), dk, dv, None, dsinks]
    return _run(_native.backward, call, (lend(saved),), results)


def _run(
    native: Callable[..., None], call: Call, more: Sequence[Any], results: list[Any]
) -> list[Any]:
    native(lend_call(call), *more, lend(results), queue(call.q))
    return results


def _rows(call: Call) -> tuple[int, int, int]:
    batch, queries, heads, _ = call.q.shape
    return batch, heads, queries


def _like_forward(call: Call) -> list[Tensor]:
    out = (*call.q.shape[:3], call.v.shape[3])
    return [_fp32(call, shape) for shape in (out, _rows(call), (*_rows(call), 2))]


def _fp32(call: Call, shape: Sequence[int]) -> Tensor:
    result: Tensor = call.q.new_empty(shape, dtype=torch.float32)
    return result
