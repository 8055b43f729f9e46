"""PyTorch's attention function, on our kernels."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, Any

from ._arguments import backend_for, number
from ._call import Call, invalid, reworded

if TYPE_CHECKING:
    from torch import Tensor

_NAMES = {
    "q": "query",
    "k": "key",
    "v": "value",
    "bias": "attn_mask",
    "mask": "attn_mask",
    "softmax_scale": "scale",
}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`, in float16, bfloat16 or float32.

    Tensors are `(..., heads, seq, dim)`, and their leading axes broadcast. A boolean `attn_mask`
    hides a key where it is False; any other is added to the scores, and is differentiable.
    `is_causal` puts the first query on the first key, and may be combined with a mask.
    """
    torch: Any = sys.modules.get("torch")
    given = {"query": query, "key": key, "value": value}
    for name, tensor in (
        *given.items(),
        *([] if attn_mask is None else [("attn_mask", attn_mask)]),
    ):
        if torch is None or not isinstance(tensor, torch.Tensor):
            fix = "pass a PyTorch tensor; `flash_attn_func` also takes other arrays"
            raise TypeError(invalid(name, f"it is a {type(tensor).__name__}", fix))
        if name in given and tensor.ndim < 2:
            fix = "give it the axes (..., heads, seq, dim)"
            raise ValueError(invalid(name, f"its shape is {list(tensor.shape)}", fix))

    top_left = True
    # What `torch.nn.attention.bias.causal_lower_right` and `causal_upper_left` return.
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":
        if is_causal:
            raise ValueError(invalid("is_causal", "`attn_mask` is causal too", "leave one out"))
        top_left = attn_mask.variant.name == "UPPER_LEFT"  # type: ignore[attr-defined]
        attn_mask, is_causal = None, True

    rank = max(query.ndim, key.ndim, value.ndim)
    batch = query.shape[:-3]
    is_plain = query.ndim == 4 and key.shape[:-2] == value.shape[:-2] == query.shape[:-2]
    if not is_plain:
        batch, query, key, value = _broadcast(torch, query, key, value, enable_gqa)
    if attn_mask is not None and len(batch) > 1:
        attn_mask = _fold_mask(attn_mask, batch)

    is_boolean = attn_mask is not None and attn_mask.dtype == torch.bool
    bias, mask = (None, attn_mask) if is_boolean else (attn_mask, None)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    arrays = (q, k, v, bias, None, mask, None, None, None, None, None, None)
    numbers = number("dropout_p", dropout_p), None if scale is None else number("scale", scale), 0.0
    # Like PyTorch's, the output is contiguous if the query is.
    call = Call(*arrays, *numbers, bool(is_causal), -1, -1, top_left, query.is_contiguous())
    backend = backend_for(q)
    try:
        out: Tensor = backend.output(backend.prepare(call)).transpose(1, 2)
    except (TypeError, ValueError) as error:
        raise reworded(error, _NAMES, "with heads and seq swapped") from None
    return out if rank == 4 else out.reshape((*batch, *out.shape[1:])[-rank:])


def _broadcast(
    torch: Any, query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Any, Tensor, Tensor, Tensor]:
    """Return the leading axes, and the tensors as `(batch, heads, seq, dim)`."""
    query, key, value = (x if x.ndim > 2 else x[None] for x in (query, key, value))
    shapes = [x.shape[:-3] for x in (query, key, value)]
    try:
        batch = torch.broadcast_shapes(*shapes)
    except RuntimeError:
        reason = f"the batch axes of query, key and value are {[list(x) for x in shapes]}"
        raise ValueError(invalid("key", reason, "make them equal, or 1")) from None
    heads = query.shape[-3] if query.shape[-3] != 1 else max(key.shape[-3], value.shape[-3])
    for name, own in (("key", key.shape[-3]), ("value", value.shape[-3])):
        if own not in (1, heads) and not (enable_gqa and own > 0 and heads % own == 0):
            fix = "use a divisor of that" + ("" if enable_gqa else ", and set `enable_gqa=True`")
            raise ValueError(invalid(name, f"it has {own} heads, and the query {heads}", fix))
    most = max(key.shape[-3], value.shape[-3])
    kv_heads = most if most % max(min(key.shape[-3], value.shape[-3]), 1) == 0 else heads

    def fold(tensor: Tensor, wanted: int) -> Tensor:
        if tensor.shape[-3] not in (1, wanted):
            tensor = tensor.repeat_interleave(wanted // tensor.shape[-3], dim=-3)
        shape = (wanted, *tensor.shape[-2:])
        return tensor.expand(*batch, *shape).reshape(math.prod(batch), *shape)

    return batch, fold(query, heads), fold(key, kv_heads), fold(value, kv_heads)


def _fold_mask(mask: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Make one axis of several leading ones."""
    last = mask.shape[-3:]
    if math.prod(mask.shape[:-3]) == 1:
        return mask.reshape(last)
    try:
        return mask.expand(*batch, *last).reshape(math.prod(batch), *last)
    except RuntimeError:
        reason = f"its shape is {list(mask.shape)}, beside batch axes of {list(batch)}"
        raise ValueError(invalid("attn_mask", reason, "make its own equal, or 1")) from None
