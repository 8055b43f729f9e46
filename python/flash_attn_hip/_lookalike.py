"""What the functions of `flash_attn` share: one call, and their conventions for its results."""

from __future__ import annotations

import math
import operator
from typing import Any

from ._arguments import count, invalid, require, reworded
from ._backend import Backend, backend_for
from ._call import Call, Inference
from ._shapes import MAX_AXIS

_INPUT_NAMES = {1: ("qkv",), 2: ("q", "kv"), 3: ("q", "k", "v")}
_PACKING_NAMES = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
_NAMES_IF_STACKED = {name: name[:-2] for name in _PACKING_NAMES}
_NAMES_IF_PAGED = {"k_cache": "k", "v_cache": "v", "cache_seqlens": "seqused_k"}


def attend(
    call: Call,
    inputs: int,
    return_attn_probs: bool,
    return_lse: bool,
    inference: Inference | None = None,
    max_seqlen_k: Any = None,
) -> Any:
    """Run the forward pass on so many `inputs`: `q`, `k` and `v`; `q` and `kv`; or `qkv`."""
    require(_INPUT_NAMES[inputs], call[:inputs])
    if return_lse and return_attn_probs:
        reason = "it is set together with `return_attn_probs`"
        raise ValueError(invalid("return_lse", reason, "set only one of them"))
    backend = backend_for(call.q)
    if inference is None and not (return_lse or return_attn_probs):
        return backend.output(call)
    call = backend.prepare(call)
    library = backend.namespace(call.q) if return_attn_probs else None

    out, lse = (
        backend.output_and_lse(call) if inference is None else backend.infer((), inference, call)
    )
    if library is None:
        return (out, lse) if return_lse else out
    lse = as_in_flash_attn(library, lse)
    if call.dropout_p == 0:
        return out, lse, library.zeros_like(library.reshape(lse, (-1,))[:0], dtype=library.uint8)
    keys: Any = call[inputs - 1]
    mask_keys = keys.shape[1] if call.cu_seqlens_q is None else _packed_mask_keys(max_seqlen_k)
    # `flash_attn` has 0 for a kept weight and 255 for a dropped one, which is our 1 and 0 less one.
    # In place, since this is by far the largest array of the call.
    random_bytes = backend.dropout_bytes(call, (*lse.shape, mask_keys))
    random_bytes -= 1
    return out, lse, random_bytes


def attend_packed(
    call: Call,
    inputs: int,
    longest: tuple[Any, Any],
    return_attn_probs: bool,
    return_lse: bool,
    inference: Inference | None = None,
) -> Any:
    """Run `attend`, with errors in the words of the functions for packed sequences."""
    try:
        require(_PACKING_NAMES, (call.cu_seqlens_q, call.cu_seqlens_k))
        backend = backend_for(call.q)
        _check_longest(backend, "max_seqlen_q", longest[0], call.cu_seqlens_q, call.seqused_q)
        _check_longest(backend, "max_seqlen_k", longest[1], call.cu_seqlens_k, call.seqused_k)
        return attend(call, inputs, return_attn_probs, return_lse, inference, longest[1])
    except (TypeError, ValueError) as error:
        names = _NAMES_IF_STACKED if inputs == 1 else _NAMES_IF_PAGED
        raise reworded(error, names, "without the batch axis") from None


def as_in_flash_attn(library: Any, lse: Any) -> Any:
    """Give an empty row the LSE +inf."""
    return library.where(lse == -math.inf, math.inf, lse)


def inference_for(
    block_table: Any, q_descale: Any, k_descale: Any, v_descale: Any
) -> Inference | None:
    """Describe a call with any of these arguments, none of which has a backward pass."""
    if block_table is None and q_descale is None and k_descale is None and v_descale is None:
        return None
    return Inference(
        block_table=block_table,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        is_cached=block_table is not None,
    )


def _check_longest(backend: Backend, name: str, claimed: Any, starts: Any, used: Any) -> None:
    indices = starts if used is None else used
    entries = backend.entries(indices)
    # The kernels' own checks name what else may be wrong with the indices.
    if entries is None or claimed is None or indices.ndim != 1:
        return
    claimed = count(name, claimed, "pass an integer")
    longest = max(map(operator.sub, entries[1:], entries) if used is None else entries, default=0)
    if claimed < longest:
        reason = f"it is {claimed}, but a sequence has {longest} tokens"
        raise ValueError(invalid(name, reason, f"pass {longest} or more"))


def _packed_mask_keys(max_seqlen_k: Any) -> int:
    """Read the length of the last axis of a packed `S_dmask`."""
    keys = count("max_seqlen_k", max_seqlen_k, "pass an integer")
    if keys > MAX_AXIS:
        fix = f"pass the most keys that a sequence has, which cannot be over {MAX_AXIS}"
        raise ValueError(invalid("max_seqlen_k", f"it is {keys}", fix))
    return keys
