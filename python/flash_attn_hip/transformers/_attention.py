"""The function that a model's layers call in place of their eager attention."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from .._arguments import invalid
from .._shapes import MAX_HEAD_DIM
from ..flash_attn_interface import flash_attn_func, flash_attn_varlen_func
from . import _batching
from ._layers import extends_transformers, only_passes_through
from ._masks import LazyMask
from ._models import NAME
from ._sparse import Selection
from ._visibility import Visibility, visibility

_UNDERSTOOD = frozenset(
    {
        # `visibility` reads these.
        *("cu_seq_lens_q", "cu_seq_lens_k", "position_ids", "is_causal", "sliding_window"),
        # These repeat what the mask and the tensors say, or ask for what always holds.
        *("max_length_q", "max_length_k", "cache_position", "seq_idx", "deterministic"),
        # These are about what the model returns.
        *("output_attentions", "output_hidden_states", "return_dict", "use_cache"),
    }
)


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Take `(batch, heads, seq, dim)`, and return `(batch, seq, heads, dim)`."""
    _check_arguments(module, attention_mask, others)
    head_dim = max(query.shape[-1], value.shape[-1])
    if head_dim > MAX_HEAD_DIM:
        reason = f"{type(module).__name__} has a head dim of {head_dim}"
        fix = f'{NAME} takes up to {MAX_HEAD_DIM}, so load this model with "eager"'
        raise ValueError(invalid("attn_implementation", reason, fix))

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.dtype != v.dtype or k.dtype != v.dtype:
        # A norm or a rotary embedding in fp32 may have widened them.
        q, k = q.to(v.dtype), k.to(v.dtype)
    if q.shape[0] != k.shape[0]:
        # Learned queries, or keys, that the whole batch shares.
        batch = k.shape[0] if q.shape[0] == 1 else q.shape[0]
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))

    sinks = sinks if s_aux is None else s_aux
    options: dict[str, Any] = {
        # Some layers leave it to their attention to turn dropout off.
        "dropout_p": dropout if module.training else 0.0,
        "softmax_scale": scaling,
        "softcap": softcap or 0.0,
    }
    if _batching.is_step(others):
        options |= {"bias": position_bias, "sinks": sinks}
        return _batching.attend_in_step(module, q, k, v, options, others), None

    seen = visibility(module, attention_mask, q, k, others | {"position_bias": position_bias})
    bias = seen.added
    if position_bias is not None:
        bias = position_bias if bias is None else position_bias + bias
    options["bias"] = bias if bias is None or bias.dtype == q.dtype else bias.float()
    if sinks is None or sinks.ndim == 1:
        return _attend(q, k, v, seen, options | {"sinks": sinks})[0], None
    # The kernels take a sink for each head. One for each query, `(batch, heads, queries, 1)`, keeps
    # the share of the weight that its logit wins against the LSE of the keys.
    out, lse = _attend(q, k, v, seen, options | {"return_lse": True})
    share = torch.sigmoid(lse.unsqueeze(-1) - sinks).transpose(1, 2)
    return (out * share).to(out.dtype), None


def _check_arguments(layer: torch.nn.Module, mask: Tensor | None, others: dict[str, Any]) -> None:
    """Refuse any argument that could change the result, and that we would drop."""
    if others.get("output_attentions"):
        message = f'{NAME} never forms the weights; use attn_implementation="eager" for them'
        warnings.warn(message, stacklevel=3)
    for name, value in others.items():
        if value is None or name in _UNDERSTOOD or isinstance(value, Selection):
            continue
        if name in _batching.ARGUMENTS and _batching.is_step(others):
            continue
        if name in ("indices", "block_indices"):
            # The library's sparse layers have also written their selection into the mask.
            is_written = mask is not None and not isinstance(mask, LazyMask)
            if is_written and extends_transformers(type(layer)):
                continue
        elif only_passes_through(type(layer), name):
            continue
        reason = f"{type(layer).__name__} passes it to its attention, and {NAME} does not know it"
        raise ValueError(invalid(name, reason, 'load this model with attn_implementation="eager"'))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, seen: Visibility, options: dict[str, Any]
) -> tuple[Tensor, Any]:
    """Return the output, and the LSE as `(batch, heads, queries)` if the options ask for it."""
    pattern, has_lse = seen.pattern, "return_lse" in options
    options = options | {
        "causal": pattern.causal,
        "window_size": (pattern.left, pattern.right),
        "alignment": "top_left" if pattern.top_left else "bottom_right",
    }
    if seen.packing is None:
        options |= {"mask": seen.allowed, "block_lists": seen.lists}
        result = flash_attn_func(q, k, v, seqused_k=pattern.used_keys, **options)
        return result if has_lse else (result, None)  # type: ignore[return-value]
    rows = q.shape[:2]
    q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    result = flash_attn_varlen_func(q, k, v, *seen.packing, q.shape[0], k.shape[0], **options)
    if not has_lse:
        return result.unflatten(0, rows), None
    return result[0].unflatten(0, rows), result[1].unflatten(1, rows).transpose(0, 1)
