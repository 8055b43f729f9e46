"""The shapes of a call's results, and the checks that must come before they are allocated."""

from __future__ import annotations

import math
from collections.abc import Sequence

from . import _native
from ._arguments import invalid
from ._call import Shape

# The limits of the Rust library. It checks them too, but is called with results that already exist,
# and an expanded input of one element can ask for more than any allocator has.
MAX_AXIS, MAX_ROWS, MAX_HEAD_DIM = _native.MAX_AXIS, _native.MAX_ROWS, _native.MAX_HEAD_DIM
# Any allocator has room for so many elements. Calls that are short enough to feel the time of the
# check have fewer, and leave it to Rust.
_SMALL = _native.SMALL
_STACKS = "kv", "qkv"


def check_size(name: str, shape: Sequence[int]) -> None:
    """Refuse a shape that is past the limits. All of its axes but the last count as rows."""
    # Comparing a tracer's symbolic size would tie its graph to the answer.
    if not all(isinstance(size, int) for size in shape):
        return
    rows = math.prod([size or 1 for size in shape[:-1]]) // (len(name) if name in _STACKS else 1)
    if max(shape) > MAX_AXIS:
        fix = f"keep each axis to {MAX_AXIS}"
    elif rows > MAX_ROWS:
        fix = f"keep batch × tokens × heads to {MAX_ROWS}, by splitting it over several calls"  # noqa: RUF001
    else:
        return
    raise ValueError(invalid(name, f"its shape is {list(shape)}", fix))


def result_shapes(
    names: Sequence[str], shapes: Sequence[Shape], is_packed: bool, reads_cache: bool = False
) -> tuple[Shape, Shape]:
    """Check the ranks and sizes of the inputs, and give the shapes of the output and the LSE.

    With `reads_cache`, the last two inputs are caches.
    """
    rows = 1 if is_packed else 2
    for name, shape in zip(names, shapes):  # noqa: B905, as older compilers cannot trace `strict`
        stack = name in _STACKS
        if reads_cache and name != "q":
            if len(shape) != 4:
                fix = "give it the axes (batch or pages, slots, heads, dim)"
                raise ValueError(invalid(name, f"its shape is {list(shape)}", fix))
        elif len(shape) != rows + stack + 2 or (stack and shape[rows] != len(name)):
            axes = ("total, " if is_packed else "batch, seq, ") + f"{len(name)}, " * stack
            fix = f"give it the axes ({axes}heads, dim)"
            raise ValueError(invalid(name, f"its shape is {list(shape)}", fix))
    q, value_dim = shapes[0], shapes[-1][-1]
    out: Shape
    lse: Shape
    if is_packed:
        out, lse = (q[0], q[-2], value_dim), (q[-2], q[0])
    else:
        out, lse = (q[0], q[1], q[-2], value_dim), (q[0], q[-2], q[1])
    elements = math.prod(out)
    if isinstance(elements, int) and not 0 < elements <= _SMALL:
        _check_limits(names, shapes)
    return out, lse


def _check_limits(names: Sequence[str], shapes: Sequence[Shape]) -> None:
    for name, shape in zip(names, shapes, strict=True):
        check_size(name, shape)
    _check_head_dim(shapes[0][-1], MAX_HEAD_DIM)
    _check_value_dim(shapes[-1][-1])


def latent_shapes(q: Shape, value_dim: int) -> tuple[Shape, Shape]:
    """Do as `result_shapes` for a call over a latent cache. `q` has four axes."""
    check_size("q", q)
    _check_head_dim(q[3], _native.MAX_LATENT_DIM)
    _check_value_dim(value_dim)
    return (q[0], q[1], q[2], value_dim), (q[0], q[2], q[1])


def _check_head_dim(dim: int, limit: int) -> None:
    if isinstance(dim, int) and not 1 <= dim <= limit:
        fits_latent = dim <= _native.MAX_LATENT_DIM
        instead = (
            "unfused attention, or for MLA a latent cache"
            if fits_latent
            else "or unfused attention"
        )
        _refuse_dim("the head dim", dim, limit, instead)


def _check_value_dim(dim: int) -> None:
    if isinstance(dim, int) and not 1 <= dim <= MAX_HEAD_DIM:
        instead = "or make a call for each part of the columns of v"
        _refuse_dim("the head dim of v", dim, MAX_HEAD_DIM, instead)


def _refuse_dim(what: str, dim: int, limit: int, instead: str) -> None:
    """Raise in the words of the Rust library, which checks the smaller calls."""
    fix = f"use a head dim from 1 to {limit}" + (f", {instead}" if dim > limit else "")
    raise RuntimeError(f"{what} is {dim}; {fix}")
