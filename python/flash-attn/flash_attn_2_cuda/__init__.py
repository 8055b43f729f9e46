"""Stands in for the compiled module of `flash_attn`, whose functions take arguments by position.

Results are always deterministic and rows outside all sequences always zero, so `deterministic` and
`zero_tensors` ask for what already holds.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

try:
    import flash_attn_hip
except ModuleNotFoundError as error:
    if error.name != "flash_attn_hip":
        raise
    message = "this `flash_attn` is the stand-in of flash-attn-hip; run `pip install .` in that"
    raise ModuleNotFoundError(f"{message} project's checkout", name=error.name) from None

from ._passes import backward, check_like, fill, forward, forward_paged, invalid


def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    return_softmax: bool,
    generator: None,
) -> tuple[Tensor, ...]:
    """Return the output, the LSE, `S_dmask` and the state of the dropout."""
    _refuse_generator(generator)
    scores = _scores(softmax_scale, causal, window_size_left, window_size_right, softcap)
    options = scores | {"alibi_slopes": alibi_slopes, "dropout_p": dropout_p}
    return forward(q, k, v, out, options, (q.shape[1], k.shape[1]) if return_softmax else None)


def varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_k: Tensor | None,
    leftpad_k: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    zero_tensors: bool,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    return_softmax: bool,
    generator: None,
    num_splits: int = 0,
) -> tuple[Tensor, ...]:
    """The same for packed sequences."""
    _refuse_generator(generator)
    if leftpad_k is not None:
        fix = "add it to `cu_seqlens_k`, and give the lengths in `seqused_k`"
        raise invalid("leftpad_k", "packed sequences cannot have it", fix)
    if num_splits != 0:
        fix = "pass 0; for the same bits in any batch, use `flash_attn_hip.set_batch_invariant`"
        raise invalid("num_splits", f"it is {num_splits}", fix)
    scores = _scores(softmax_scale, causal, window_size_left, window_size_right, softcap)
    packing = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "seqused_k": seqused_k}
    options = scores | packing | {"alibi_slopes": alibi_slopes, "dropout_p": dropout_p}
    if block_table is None:
        mask_size = (max_seqlen_q, max_seqlen_k) if return_softmax else None
        return forward(q, k, v, out, options, mask_size)
    longest = {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
    return forward_paged(q, k, v, out, options | longest | {"block_table": block_table})


def bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    deterministic: bool,
    generator: None,
    rng_state: Tensor | None,
) -> tuple[Tensor, ...]:
    """Return `dq`, `dk`, `dv`, and each row's sum of `dout * out`."""
    _refuse_generator(generator)
    scores = _scores(softmax_scale, causal, window_size_left, window_size_right, softcap)
    options = scores | {"alibi_slopes": alibi_slopes, "dropout_p": dropout_p}
    return backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options, rng_state)


def varlen_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    zero_tensors: bool,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    deterministic: bool,
    generator: None,
    rng_state: Tensor | None,
) -> tuple[Tensor, ...]:
    """The same for packed sequences."""
    _refuse_generator(generator)
    scores = _scores(softmax_scale, causal, window_size_left, window_size_right, softcap)
    packing = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    options = scores | packing | {"alibi_slopes": alibi_slopes, "dropout_p": dropout_p}
    return backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options, rng_state)


def fwd_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache_seqlens: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    out: Tensor | None,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    rotary_interleaved: bool,
    num_splits: int,
) -> tuple[Tensor, ...]:
    """Return the output and the LSE of `flash_attn_with_kvcache`."""
    check_like("out", out, q, (*q.shape[:-1], v_cache.shape[-1]))
    indices = cache_seqlens, cache_batch_idx, cache_leftpad, block_table
    result, lse = flash_attn_hip.flash_attn_with_kvcache(
        *(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, *indices),
        **_scores(softmax_scale, causal, window_size_left, window_size_right, softcap),
        rotary_interleaved=rotary_interleaved,
        alibi_slopes=alibi_slopes,
        num_splits=num_splits,
        return_softmax_lse=True,
    )
    return fill(out, result), lse


def _scores(scale: float, causal: bool, left: int, right: int, softcap: float) -> dict[str, Any]:
    return dict(softmax_scale=scale, causal=causal, window_size=(left, right), softcap=softcap)


def _refuse_generator(generator: torch.Generator | None) -> None:
    if generator is not None:
        raise invalid("generator", "it is not None", "pass None, and use `torch.manual_seed`")
