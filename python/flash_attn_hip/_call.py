"""The one declaration of a call's arguments.

The schemas of PyTorch's operators follow from it, and the native module reads its fields by name.
"""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple, get_type_hints

from ._arguments import count, invalid, is_top_left, number, require, window_sides
from ._block_lists import BlockLists

Shape = tuple[int, ...]

# An annotation gives the type in an operator's schema, where that is not Python's own name for it.
_Required = Annotated[Any, "Tensor", "has a gradient"]
_Differentiable = Annotated[Any, "Tensor?", "has a gradient"]
_Array = Annotated[Any, "Tensor?"]
_OptionalFloat = Annotated[float | None, "float?"]
# A compiler may keep these symbolic.
_Size = Annotated[int, "SymInt"]
_OptionalSize = Annotated[int | None, "SymInt?"]


class Call(NamedTuple):
    """The arguments of both passes: arrays with gradients, then other arrays, then settings.

    Without `v`, `k` is a stack of keys and values. Without `k` too, `q` is a stack of all three.
    """

    q: _Required
    k: _Differentiable = None
    v: _Differentiable = None
    bias: _Differentiable = None
    sinks: _Differentiable = None
    mask: _Array = None
    alibi_slopes: _Array = None
    cu_seqlens_q: _Array = None
    cu_seqlens_k: _Array = None
    seqused_q: _Array = None
    seqused_k: _Array = None
    seed: _Array = None
    block_offsets: _Array = None
    block_indices: _Array = None
    mask_indices: _Array = None
    bit_masks: _Array = None
    block_size: _Size = 0
    dropout_p: float = 0.0
    scale: _OptionalFloat = None
    softcap: float = 0.0
    causal: bool = False
    window_left: _Size = -1
    window_right: _Size = -1
    top_left: bool = False
    # Whether results lie in memory as (batch, heads, seq, dim).
    heads_first: bool = False


def make_call(
    q: Any,
    k: Any = None,
    v: Any = None,
    *,
    bias: Any = None,
    sinks: Any = None,
    mask: Any = None,
    alibi_slopes: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    seqused_q: Any = None,
    seqused_k: Any = None,
    seed: Any = None,
    block_lists: BlockLists | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    softcap: float = 0.0,
    causal: bool = False,
    window_size: Any = (-1, -1),
    alignment: str = "bottom_right",
    heads_first: bool = False,
) -> Call:
    """Check and convert the settings as the public functions take them. Arrays pass through."""
    window_left, window_right = window_sides(window_size)
    lists = _NO_LISTS if block_lists is None else _fields_of(block_lists)
    # By position: with keywords, this would be the slowest step of a small call.
    return Call(
        q,
        k,
        v,
        bias,
        sinks,
        mask,
        alibi_slopes,
        cu_seqlens_q,
        cu_seqlens_k,
        seqused_q,
        seqused_k,
        seed,
        *lists,
        number("dropout_p", dropout_p),
        None if softmax_scale is None else number("softmax_scale", softmax_scale),
        number("softcap", softcap),
        bool(causal),
        window_left,
        window_right,
        is_top_left(alignment),
        heads_first,
    )


_ListFields = tuple[Any, Any, Any, Any, int]
_NO_LISTS: _ListFields = None, None, None, None, 0


def _fields_of(lists: BlockLists) -> _ListFields:
    if not isinstance(lists, BlockLists):
        fix = "pass `BlockLists`, such as from `BlockLists.from_blocks`"
        raise TypeError(invalid("block_lists", f"it is a {type(lists).__name__}", fix))
    require(("block_offsets", "block_indices"), (lists.offsets, lists.indices))
    size = count("block_size", lists.block_size, "use 64 or 128")
    return lists.offsets, lists.indices, lists.mask_indices, lists.bit_masks, size


class Inference(NamedTuple):
    """What a call without gradients adds to a `Call`: arrays, and then settings."""

    cache_seqlens: _Array = None
    cache_batch_idx: _Array = None
    cache_leftpad: _Array = None
    block_table: _Array = None
    rotary_cos: _Array = None
    rotary_sin: _Array = None
    q_descale: _Array = None
    k_descale: _Array = None
    v_descale: _Array = None
    # Whether there is a cache: the one that is appended to, or else `k` and `v` themselves.
    is_cached: bool = False
    # In place of `cache_seqlens`.
    length: _OptionalSize = None
    rotary_interleaved: bool = True
    num_splits: int = 0


class Latent(NamedTuple):
    """The arguments of a call over a latent cache: arrays, and then settings."""

    q: Annotated[Any, "Tensor"]
    k_cache: Annotated[Any, "Tensor"]
    block_table: _Array
    cache_seqlens: _Array
    indices: _Array
    value_dim: int
    scale: _OptionalFloat
    causal: bool
    # Whether the output is float32, so that it can still be scaled before it is rounded.
    is_precise: bool


def _annotations(declaration: type) -> dict[str, tuple[str, ...]]:
    hints = get_type_hints(declaration, include_extras=True)
    return {name: getattr(x, "__metadata__", None) or (x.__name__,) for name, x in hints.items()}


def schema(declaration: type) -> str:
    """List the fields of `Call`, `Inference` or `Latent` as the arguments of an operator."""
    return ", ".join(f"{notes[0]} {name}" for name, notes in _annotations(declaration).items())


def _count(declaration: type, *notes: str) -> int:
    return sum(not set(notes).isdisjoint(own) for own in _annotations(declaration).values())


# How many of the first fields have gradients, and how many are arrays.
DIFFERENTIABLE = _count(Call, "has a gradient")
ARRAYS, INFERENCE_ARRAYS = (_count(x, "Tensor", "Tensor?") for x in (Call, Inference))
LATENT_ARRAYS = _count(Latent, "Tensor", "Tensor?")
BIAS = Call._fields.index("bias")

CACHED_NAMES = "q", "k_cache", "v_cache"
# The caches of the keys and the values, if a call appends to them.
Caches = tuple[Any, ...]


def input_names(call: Call) -> tuple[str, ...]:
    """Name those of `q`, `k` and `v` that a call has."""
    return ("qkv",) if call.k is None else ("q", "kv") if call.v is None else ("q", "k", "v")
