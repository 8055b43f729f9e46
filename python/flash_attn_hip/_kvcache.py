"""`flash_attn`'s function for decoding."""

from __future__ import annotations

from typing import Any, TypeVar

from ._arguments import count, invalid, require
from ._backend import backend_for
from ._call import Inference, make_call
from ._lookalike import as_in_flash_attn

Array = TypeVar("Array")


def flash_attn_with_kvcache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array | None = None,
    v: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    cache_seqlens: int | Array | None = None,
    cache_batch_idx: Array | None = None,
    cache_leftpad: Array | None = None,
    block_table: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | Any = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Array | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
) -> Array | Any:
    """Write `k` and `v` into a cache in place, and attend over it. The result has no gradient.

    Arguments that are not listed here are those of `flash_attn_func`. Indices are int32. One that
    is out of range is an error on the CPU, before anything is written. On a GPU, the tokens that
    have no place are not written, and the results that would have read them are NaN.

    Args:
        q: `(batch, queries, heads, dim)`.
        k_cache: `(cache_batch, slots, kv_heads, dim)`, or with a block table
            `(pages, page_size, kv_heads, dim)`, where the page size is a multiple of 16. It has the
            dtype of `q`, `float8_e4m3fn` or `float8_e4m3fnuz`. Unused slots may hold anything.
            With `k` and `v` it must be writable, which JAX's arrays are not.
        v_cache: Like `k_cache`, but it may have another head dim.
        k: `(batch, tokens, kv_heads, dim)`, in the dtype of `q`. Written from `cache_seqlens` on.
        v: Likewise.
        rotary_cos: `(positions, rotary_dim / 2)`. Rotates `k` by its slots, and `q` likewise under
            a causal mask or a window. Otherwise all queries have the position `cache_seqlens`.
        rotary_sin: Likewise.
        cache_seqlens: The slots that are filled before this call, left padding included: one
            integer, or `(batch,)`. It is not changed. By default, all of them.
        cache_batch_idx: `(batch,)`. Each sequence's entry of the cache.
        cache_leftpad: `(batch,)`. The unused slots before each sequence's first token.
        block_table: `(batch, most_pages)`. Each sequence's pages, in order.
        rotary_interleaved: Rotates neighbouring elements together, or else one from each half.
        num_splits: The most parts that the keys are cut into, up to 256; 0 suits the device.
        return_softmax_lse: Returns `(out, lse)`. The LSE of an empty row is +inf.
        k_descale: For a cache in fp8: float32, `(batch, kv_heads)`, `(kv_heads,)` or one value. It
            is what a stored 1 stands for. New keys are divided by it, and saturate.
        v_descale: The same for the values.
    """
    require(("q", "k_cache", "v_cache"), (q, k_cache, v_cache))
    appends = k is not None or v is not None
    if appends:
        require(("k", "v"), (k, v))
    if rotary_cos is not None or rotary_sin is not None:
        require(("rotary_cos", "rotary_sin"), (rotary_cos, rotary_sin))
    length = None
    # Older compilers cannot ask a tensor for an attribute.
    is_array = isinstance(cache_seqlens, type(q)) or (
        not isinstance(cache_seqlens, int) and hasattr(cache_seqlens, "__dlpack__")
    )
    if cache_seqlens is not None and not is_array:
        length = count("cache_seqlens", cache_seqlens, "pass a length, or an array of them")
    splits = count("num_splits", num_splits, "pass a count, or 0")
    if appends and cache_seqlens is None:
        raise ValueError(invalid("cache_seqlens", "it is None", "say where `k` and `v` go"))

    extras = Inference(
        cache_seqlens=cache_seqlens if length is None else None,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        block_table=block_table,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        k_descale=k_descale,
        v_descale=v_descale,
        is_cached=True,
        length=length,
        rotary_interleaved=bool(rotary_interleaved),
        num_splits=splits,
    )
    call = make_call(
        q=q,
        k=k if appends else k_cache,
        v=v if appends else v_cache,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
    )
    backend, caches = backend_for(q), (k_cache, v_cache) if appends else ()
    if not return_softmax_lse:
        return backend.infer_output(caches, extras, call)
    # Before anything is written, since an array may have none.
    library = backend.namespace(q)
    out, lse = backend.infer(caches, extras, backend.prepare(call))
    return out, as_in_flash_attn(library, lse)
