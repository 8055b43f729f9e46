"""The functions of `flash_attn` 2.8. `flash_attn_func` describes the arguments that they share."""

from __future__ import annotations

from typing import Any, TypeAlias, TypeVar

from ._arguments import Alignment
from ._block_lists import BlockLists
from ._call import make_call
from ._kvcache import flash_attn_with_kvcache
from ._lookalike import attend, attend_packed, inference_for

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

# A PyTorch tensor, a NumPy array, or any array with `__dlpack__`.
Array = TypeVar("Array")
Window: TypeAlias = "tuple[int, int] | Any"


def flash_attn_func(
    q: Array,
    k: Array,
    v: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    bias: Array | None = None,
    mask: Array | None = None,
    block_lists: BlockLists | None = None,
    sinks: Array | None = None,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    alignment: Alignment = "bottom_right",
    return_lse: bool = False,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
) -> Array | Any:
    """Compute `softmax(softmax_scale * q @ k.T) @ v` for each head.

    Tensors are float16, bfloat16 or float32, on the CPU or a GPU, with any strides. A query that
    sees no key gets zeros.

    Args:
        q: `(batch, queries, heads, dim)`, with a head dim up to 512.
        k: `(batch, keys, kv_heads, dim)`, where `kv_heads` divides `heads`.
        v: Like `k`, but it may have another head dim.
        dropout_p: The share of weights to drop. It follows `torch.manual_seed`.
        softmax_scale: By default `dim ** -0.5`.
        causal: Hides the keys after each query's place on the diagonal.
        window_size: How many keys a query sees before and after that place; -1 is no limit.
        softcap: Unless it is 0, a scaled score `x` becomes `softcap * tanh(x / softcap)`.
        alibi_slopes: float32, `(heads,)` or `(batch, heads)`. Adds `-slope` times a key's distance
            from the diagonal.
        deterministic: Both values give the same bits on every run.
        return_attn_probs: Returns `(out, lse, S_dmask)`, as `flash_attn` does on ROCm. The LSE of
            an empty row is +inf. `S_dmask` is uint8, `(batch, heads, queries, keys)`: 0 where a
            weight is kept and 255 where it is dropped. Without dropout it is empty.
        bias: Added to the scaled and capped scores, and differentiable. It has the dtype of `q` or
            float32, and broadcasts to `(batch, heads, queries, keys)`.
        mask: Boolean, and broadcast like a bias. False hides a key.
        block_lists: The blocks of keys that each block of queries sees. Only the CPU takes them.
        sinks: `(heads,)`, float32 or in PyTorch 16 bits. One more logit in each row, which has no
            value. Differentiable.
        seqused_q: int32, `(batch,)`. Each sequence ends after so many queries; the rest get zeros.
        seqused_k: The same for the keys.
        alignment: The diagonal puts the last query on the last key, or the first on the first.
        return_lse: Returns `(out, lse)`. This LSE is differentiable, and -inf for an empty row.
        q_descale: For inputs in fp8: float32, `(batch, kv_heads)`, `(kv_heads,)` or one value. It
            is what a stored 1 stands for. Only gfx942, gfx950 and gfx12 take such inputs, for the
            forward pass, and the output is bfloat16.
        k_descale: The same for `k`.
        v_descale: The same for `v`.

    Returns:
        The output, like `q` with the head dim of `v`. An LSE is float32, `(batch, heads, queries)`.

    Raises:
        TypeError: An argument has a type or a dtype that no call takes.
        ValueError: Shapes, dtypes, devices or values do not fit together.
        RuntimeError: The device cannot run the call.
    """
    inference = inference_for(None, q_descale, k_descale, v_descale)
    call = make_call(
        q,
        k,
        v,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        bias=bias,
        mask=mask,
        block_lists=block_lists,
        sinks=sinks,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        alignment=alignment,
    )
    return attend(call, 3, return_attn_probs, return_lse, inference)


def flash_attn_qkvpacked_func(
    qkv: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    bias: Array | None = None,
    mask: Array | None = None,
    block_lists: BlockLists | None = None,
    sinks: Array | None = None,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    alignment: Alignment = "bottom_right",
    return_lse: bool = False,
) -> Array | Any:
    """As `flash_attn_func`, with `qkv` of `(batch, seq, 3, heads, dim)`."""
    call = make_call(
        qkv,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        bias=bias,
        mask=mask,
        block_lists=block_lists,
        sinks=sinks,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        alignment=alignment,
    )
    return attend(call, 1, return_attn_probs, return_lse)


def flash_attn_kvpacked_func(
    q: Array,
    kv: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    bias: Array | None = None,
    mask: Array | None = None,
    block_lists: BlockLists | None = None,
    sinks: Array | None = None,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    alignment: Alignment = "bottom_right",
    return_lse: bool = False,
) -> Array | Any:
    """As `flash_attn_func`, with `kv` of `(batch, keys, 2, kv_heads, dim)`."""
    call = make_call(
        q,
        kv,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        bias=bias,
        mask=mask,
        block_lists=block_lists,
        sinks=sinks,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        alignment=alignment,
    )
    return attend(call, 2, return_attn_probs, return_lse)


def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Array | None = None,
    *,
    bias: Array | None = None,
    mask: Array | None = None,
    block_lists: BlockLists | None = None,
    sinks: Array | None = None,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    alignment: Alignment = "bottom_right",
    return_lse: bool = False,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
) -> Array | Any:
    """As `flash_attn_func`, for sequences of different lengths that lie end to end.

    `q` is `(total_q, heads, dim)`, and `k` and `v` likewise. The LSE is `(heads, total_q)`, and
    `S_dmask` is `(heads, total_q, max_seqlen_k)`. A bias or a mask still has an entry per sequence.

    Args:
        cu_seqlens_q: int32, `(sequences + 1,)`. Where each sequence starts, and the last one ends.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: No sequence has more queries. That is checked on the CPU, and no kernel
            relies on it.
        max_seqlen_k: The same for the keys. It is also the width of `S_dmask`.
        block_table: Says that `k` and `v` are paged caches, as in `flash_attn_with_kvcache`.
            `cu_seqlens_k` then gives only their lengths. There is no backward pass.
    """
    inference = inference_for(block_table, q_descale, k_descale, v_descale)
    call = make_call(
        q,
        k,
        v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        bias=bias,
        mask=mask,
        block_lists=block_lists,
        sinks=sinks,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        alignment=alignment,
    )
    return attend_packed(
        call, 3, (max_seqlen_q, max_seqlen_k), return_attn_probs, return_lse, inference
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Array,
    cu_seqlens: Array,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    bias: Array | None = None,
    mask: Array | None = None,
    block_lists: BlockLists | None = None,
    sinks: Array | None = None,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    alignment: Alignment = "bottom_right",
    return_lse: bool = False,
) -> Array | Any:
    """As `flash_attn_varlen_func`, with `qkv` of `(total, 3, heads, dim)`."""
    call = make_call(
        qkv,
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_k=cu_seqlens,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        bias=bias,
        mask=mask,
        block_lists=block_lists,
        sinks=sinks,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        alignment=alignment,
    )
    return attend_packed(call, 1, (max_seqlen, max_seqlen), return_attn_probs, return_lse)


def flash_attn_varlen_kvpacked_func(
    q: Array,
    kv: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    bias: Array | None = None,
    mask: Array | None = None,
    block_lists: BlockLists | None = None,
    sinks: Array | None = None,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    alignment: Alignment = "bottom_right",
    return_lse: bool = False,
) -> Array | Any:
    """As `flash_attn_varlen_func`, with `kv` of `(total_k, 2, kv_heads, dim)`."""
    call = make_call(
        q,
        kv,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        bias=bias,
        mask=mask,
        block_lists=block_lists,
        sinks=sinks,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        alignment=alignment,
    )
    return attend_packed(call, 2, (max_seqlen_q, max_seqlen_k), return_attn_probs, return_lse)
