"""PyTorch's attention function, on our kernels."""

from __future__ import annotations

import sys
from functools import partial
from typing import TYPE_CHECKING, Any

from ._arguments import invalid, number, reworded
from ._call import Call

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
    `is_causal` puts the first query on the first key, and may be combined with a mask. The masks of
    `torch.nn.attention.bias` are taken too, and so are jagged nested tensors, without a mask.
    """
    torch: Any = sys.modules.get("torch")
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if torch is None or not isinstance(tensor, torch.Tensor):
            raise _not_a_tensor(name, tensor)
        if tensor.ndim < 2:
            fix = "give it the axes (..., heads, seq, dim)"
            raise ValueError(invalid(name, f"its shape is {list(tensor.shape)}", fix))
    if attn_mask is not None and not isinstance(attn_mask, torch.Tensor):
        raise _not_a_tensor("attn_mask", attn_mask)

    top_left = True
    # What `torch.nn.attention.bias.causal_lower_right` and `causal_upper_left` return.
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":
        if is_causal:
            raise ValueError(invalid("is_causal", "`attn_mask` is causal too", "leave one out"))
        attn_mask, top_left = _read_causal_bias(torch, attn_mask, query, key)
        is_causal = attn_mask is None

    scale = None if scale is None else number("scale", scale)
    settings = number("dropout_p", dropout_p), scale, bool(is_causal), top_left
    if query.is_nested or key.is_nested or value.is_nested:
        return _attend_nested(settings, query, key, value, attn_mask, enable_gqa)
    q, k, v = query.shape, key.shape, value.shape
    if len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]:
        is_empty = q[1] == 0 or k[1] == 0 or q[3] == 0 or v[3] == 0
        if not is_empty and (q[1] == k[1] or (enable_gqa and q[1] % k[1] == 0)):
            return _attend(settings, query, key, value, attn_mask)
    # Here, since it imports PyTorch.
    import flash_attn_hip._torch.sdpa_axes as axes

    attend = partial(_attend, settings)
    return axes.attend_on_any_axes(attend, query, key, value, attn_mask, enable_gqa)


def _not_a_tensor(name: str, value: object) -> TypeError:
    fix = "pass a PyTorch tensor; `flash_attn_func` also takes other arrays"
    return TypeError(invalid(name, f"it is a {type(value).__name__}", fix))


def _read_causal_bias(
    torch: Any, bias: Any, query: Tensor, key: Tensor
) -> tuple[Tensor | None, bool]:
    """Return the mask if `bias` is not simply causal, and whether its diagonal starts top left."""
    sizes, wanted = (bias.seq_len_q, bias.seq_len_kv), (query.shape[-2], key.shape[-2])
    # PyTorch takes these two for `is_causal`, whatever the sizes of the tensors.
    if bias.variant.name == "UPPER_LEFT" or sizes[0] == sizes[1]:
        return None, True
    if sizes == wanted:
        return None, False
    if sizes not in ((1, wanted[1]), (wanted[0], 1)):
        reason = f"it is for {sizes[0]} queries and {sizes[1]} keys"
        raise ValueError(invalid("attn_mask", reason, f"pass `causal_lower_right{wanted}`"))
    # A single row or column broadcasts, like that of any other mask.
    line = torch.ones(sizes, dtype=torch.bool, device=query.device)
    return line.tril(sizes[1] - sizes[0]), False


def _attend(
    settings: tuple[float, float | None, bool, bool],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
) -> Tensor:
    """Attend on `(batch, heads, seq, dim)`."""
    is_boolean = attn_mask is not None and attn_mask.dtype == sys.modules["torch"].bool
    bias, mask = (None, attn_mask) if is_boolean else (attn_mask, None)
    dropout_p, scale, causal, top_left = settings
    call = Call(
        query,
        key,
        value,
        bias,
        mask=mask,
        dropout_p=dropout_p,
        scale=scale,
        causal=causal,
        top_left=top_left,
        # Like PyTorch's, the output has its heads outermost if the query has.
        heads_first=query.is_contiguous() or query.stride(1) > query.stride(2),
    )
    return _output(call, by_heads=True)


def _attend_nested(
    settings: tuple[float, float | None, bool, bool],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    enable_gqa: bool,
) -> Tensor:
    if attn_mask is not None or not settings[3]:
        fix = "leave it out; each sequence already sees only its own keys"
        raise ValueError(invalid("attn_mask", "it is given with nested tensors", fix))
    dropout_p, scale, causal, _ = settings

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scaled_dot_product_attention(q, k, v, None, dropout_p, causal, scale, enable_gqa)

    def attend_packed(call: Call) -> Tensor:
        return _output(
            call._replace(dropout_p=dropout_p, scale=scale, causal=causal, top_left=True)
        )

    # Here, since it imports PyTorch.
    import flash_attn_hip._torch.jagged as jagged

    return jagged.attend_jagged(attend, attend_packed, query, key, value, enable_gqa)


def _output(call: Call, by_heads: bool = False) -> Tensor:
    # Here, since it imports PyTorch.
    import flash_attn_hip._torch.backend as backend

    try:
        out: Tensor = backend.output(call, by_heads)
    except (TypeError, ValueError) as error:
        raise reworded(error, _NAMES, "with heads and seq swapped") from None
    return out
