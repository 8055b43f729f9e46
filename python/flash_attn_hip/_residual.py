"""The residual, which is saved so that a GPU's backward pass can take five products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import _native
from ._call import Call, Shape


class Outline(NamedTuple):
    """What the choice of the backward pass depends on, in a call that has no general option."""

    device: str
    is_bf16: bool
    # Of q, k and v apart, each with a batch axis.
    shapes: list[Shape]
    # The length of `cu_seqlens_q`, if there is one.
    packed_starts: int | None
    causal: bool
    window: tuple[int, int]
    top_left: bool


def wants_residual(
    call: Call,
    dtype: str,
    device: str,
    shape_of: Callable[[Any], Sequence[Any]],
    size: Callable[[Any], int] = int,
) -> bool:
    """Whether the backward pass would use one. `size` turns a compiler's symbol into a number."""
    is_general = call.softcap != 0 or call.dropout_p != 0
    arrays = call.bias, call.mask, call.alibi_slopes, call.block_offsets
    if is_general or any(x is not None for x in arrays):
        return False
    if dtype not in ("float16", "bfloat16") or device == "cpu":
        return False
    k = call.q if call.k is None else call.k
    v = k if call.v is None else call.v
    starts = None if call.cu_seqlens_q is None else shape_of(call.cu_seqlens_q)
    rows = 2 if starts is None else 1
    shapes = [shape_of(x) for x in (call.q, k, v)]
    if any(len(shape) < rows + 2 for shape in shapes) or (starts is not None and len(starts) != 1):
        return False
    # A stack has one more axis, between the rows and the heads.
    apart = [(1,) * (2 - rows) + tuple(map(size, (*x[:rows], *x[-2:]))) for x in shapes]
    entries = None if starts is None else size(starts[0])
    window = size(call.window_left), size(call.window_right)
    return _native.wants_residual(
        Outline(device, dtype == "bfloat16", apart, entries, call.causal, window, call.top_left)
    )


def residual_shape(out: Sequence[Any]) -> Shape:
    """Give its shape in bytes."""
    return (*out[:-1], 2 * out[-1])
