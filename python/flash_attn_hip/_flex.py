"""PyTorch's FlexAttention, for masks, on our kernels."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from ._arguments import invalid, reworded
from ._block_lists import BlockLists
from ._call import make_call

if TYPE_CHECKING:
    from torch import Tensor

_NAMES = {"q": "query", "k": "key", "v": "value", "softmax_scale": "scale"}


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: None = None,
    *,
    return_aux: Any = None,
    bias: Tensor | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
) -> Any:
    """As `torch.nn.attention.flex_attention.flex_attention`, with gradients and with no compiler.

    Tensors are `(batch, heads, seq, dim)`. `block_mask` is a `BlockMask` whose blocks are multiples
    of 64, or `BlockLists`. Its `mask_mod` is evaluated on the partial blocks at the first call, and
    again only if something that it reads has changed.

    There is no `score_mod`. In its place, `bias`, `softcap` and `alibi_slopes` are those of
    `flash_attn_func`, with the first query on the first key.
    """
    _check_arguments(score_mod, kernel_options, return_lse, return_aux)
    _check_tensors(query, key, value, enable_gqa)
    # Here, since it imports PyTorch.
    import flash_attn_hip._torch.backend as backend

    batch, heads, queries, _ = query.shape
    if block_mask is not None and not isinstance(block_mask, BlockLists):
        block_mask = _lists_of(block_mask, batch, heads, queries, key.shape[2])
    key, value = (x.expand(batch, -1, -1, -1) if x.shape[0] == 1 else x for x in (key, value))
    call = make_call(
        *(x.transpose(1, 2) for x in (query, key, value)),
        bias=bias,
        alibi_slopes=alibi_slopes,
        block_lists=block_mask,
        softmax_scale=scale,
        softcap=softcap,
        alignment="top_left",
        heads_first=query.is_contiguous() or query.stride(1) > query.stride(2),
    )
    try:
        if return_aux is not None and return_aux.max_scores:
            out, lse, state = backend.forward(backend.prepare(call))
        else:
            (out, lse), state = backend.output_and_lse(backend.prepare(call)), None
    except (TypeError, ValueError) as error:
        raise reworded(error, _NAMES, "with heads and seq swapped") from None
    out = out.transpose(1, 2)
    if return_aux is None:
        return (out, lse) if return_lse else out

    from torch.nn.attention.flex_attention import AuxOutput

    # The state has the largest score before its scaling, unless something is added to the scores.
    is_scaled = bias is not None or alibi_slopes is not None or softcap != 0
    unit = 1.0 if is_scaled else abs(query.shape[3] ** -0.5 if scale is None else scale) or 1.0
    largest = None if state is None else state[..., 0] * unit
    return out, AuxOutput(lse=lse if return_aux.lse else None, max_scores=largest)


def _check_arguments(
    score_mod: Any, kernel_options: Any, return_lse: bool, return_aux: Any
) -> None:
    if score_mod is not None:
        fix = "use `bias`, `softcap` or `alibi_slopes`, and hide keys with `block_mask`"
        raise ValueError(invalid("score_mod", "our kernels cannot run a Python function", fix))
    if kernel_options:
        reason = f"it is {kernel_options!r}, which is for PyTorch's kernels"
        raise ValueError(invalid("kernel_options", reason, "leave it out"))
    if return_lse and return_aux is not None:
        fix = "ask for the LSE with only one of them"
        raise ValueError(invalid("return_lse", "there is also a `return_aux`", fix))


def _check_tensors(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    torch: Any = sys.modules.get("torch")
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if torch is None or not isinstance(tensor, torch.Tensor) or tensor.is_nested:
            fix = (
                "pass a dense PyTorch tensor; `flash_attn_func` takes `block_lists` with any array"
            )
            raise TypeError(invalid(name, f"it is a {type(tensor).__name__}", fix))
        if tensor.ndim != 4:
            fix = "give it the axes (batch, heads, seq, dim)"
            raise ValueError(invalid(name, f"its shape is {list(tensor.shape)}", fix))
    if key.shape[1] != query.shape[1] and not enable_gqa:
        reason = f"it has {key.shape[1]} heads, and `query` {query.shape[1]}"
        raise ValueError(invalid("key", reason, "pass `enable_gqa=True` for grouped heads"))


def _lists_of(
    block_mask: Any, batch: int, heads: int, queries: int, keys: int
) -> BlockLists | None:
    import flash_attn_hip._torch.sparse.block_mask as block_masks
    import flash_attn_hip._torch.sparse.cache as cache

    block_masks.check_type(block_mask)
    if block_masks.hides_nothing(block_mask):
        return None
    block_masks.check_lengths(block_mask, queries, keys)
    return cache.lists_of(block_mask, batch, heads)
