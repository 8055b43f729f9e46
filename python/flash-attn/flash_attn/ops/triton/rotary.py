"""The rotary embedding (Su et al., 2021), in plain PyTorch."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Turn pairs of each head's first elements by the angles of the token's position.

    Args:
        x: `(batch, seq, heads, dim)`, or with `cu_seqlens` `(total, heads, dim)`.
        cos: `(positions, pairs)`. A position past its end is an error, or NaN where only a wait for
            the GPU could tell.
        sin: Likewise.
        seqlen_offsets: The position of each sequence's first token: one integer, or `(batch,)`.
        cu_seqlens: Where each packed sequence starts, and the last one ends.
        max_seqlen: No packed sequence is longer.
        interleaved: A pair is two neighbours, or else one element from each half.
        inplace: Writes the result into `x`.
        conjugate: Turns the other way.
    """
    if x.ndim != (4 if cu_seqlens is None else 3):
        axes = "(batch, seq, heads, dim), or with `cu_seqlens` (total, heads, dim)"
        raise ValueError(f"invalid `x`: its shape is {list(x.shape)}; give it the axes {axes}")
    if cos.ndim != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[-1]:
        reason = f"its shape is {list(cos.shape)}, and that of `sin` {list(sin.shape)}"
        fix = f"make both (positions, pairs), with up to {x.shape[-1] // 2} pairs"
        raise ValueError(f"invalid `cos`: {reason}; {fix}")
    if cu_seqlens is None and isinstance(seqlen_offsets, int):
        _check_positions(seqlen_offsets, seqlen_offsets + x.shape[1], len(cos))
        cos, sin = (table[seqlen_offsets:][: x.shape[1]] for table in (cos, sin))
    else:
        cos, sin = _look_up(cos, sin, _positions(x, seqlen_offsets, cu_seqlens))
    turned = turn(x, cos, -sin if conjugate else sin, interleaved)
    return overwrite(x, turned) if inplace else turned


def turn(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Here `cos` and `sin` have a row for each token. The result is rounded once."""
    pairs, wide = cos.shape[-1], torch.promote_types(x.dtype, torch.float32)
    cos, sin = cos.unsqueeze(-2).to(wide), sin.unsqueeze(-2).to(wide)
    axis, shape = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    real, imaginary = x[..., : 2 * pairs].unflatten(-1, shape).to(wide).unbind(axis)
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * pairs :]], -1)


def overwrite(x: Tensor, turned: Tensor) -> Tensor:
    """Write `turned` into `x`, and return the one of them that has the right gradient."""
    if not turned.requires_grad:
        return x.copy_(turned)
    # Programs turn leaves, and views that autograd does not let them change. No gradient of a
    # rotation needs the old values.
    x.data.copy_(turned.detach())
    return turned


def _positions(x: Tensor, offsets: int | Tensor, starts: Tensor | None) -> Tensor:
    sequences = len(x) if starts is None else len(starts) - 1
    if isinstance(offsets, Tensor) and offsets.shape != (sequences,):
        reason = f"its shape is {list(offsets.shape)}"
        raise ValueError(f"invalid `seqlen_offsets`: {reason}; make it ({sequences},)")
    rows = torch.arange(x.shape[-3], device=x.device)
    if starts is None:
        return rows + (offsets[:, None] if isinstance(offsets, Tensor) else offsets)
    sequence = torch.bucketize(rows, starts[1:-1], right=True)
    first = offsets[sequence] if isinstance(offsets, Tensor) else offsets
    # Rows outside all sequences get position 0.
    return (rows - starts[sequence] + first) * ((starts[0] <= rows) & (rows < starts[-1]))


def _look_up(cos: Tensor, sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    if positions.is_cpu and positions.numel() > 0 and not torch.compiler.is_compiling():
        _check_positions(int(positions.min()), int(positions.max()) + 1, len(cos))
    known = positions.clamp(0, len(cos) - 1)
    return cos[known].masked_fill((known != positions).unsqueeze(-1), math.nan), sin[known]


def _check_positions(first: int, end: int, rows: int) -> None:
    if first < 0:
        raise ValueError(f"invalid `seqlen_offsets`: a position is {first}; count from 0")
    if end > rows:
        raise ValueError(f"invalid `cos`: it has {rows} positions; give it {end} or more")
