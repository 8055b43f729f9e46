"""FlashMLA's functions for PyTorch: decoding from a latent cache, and top-k attention.

They have FlashMLA's arguments and results, so only the import changes:

    from flash_attn_hip.flash_mla import flash_mla_with_kvcache, get_mla_metadata

They also take float16 and float32, any number of heads, and narrower keys and values.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ._arguments import count, invalid, number, reworded
from ._call import Latent
from ._torch import backend

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]


class FlashMLASchedMeta:
    """What `get_mla_metadata` returns. It holds nothing, so one serves calls of any shapes."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """Return the `tile_scheduler_metadata` and the `num_splits` of `flash_mla_with_kvcache`.

    Each call plans its own splits. So as in FlashMLA, the arguments are only for older callers.
    """
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attend over a paged cache of keys whose first `head_dim_v` entries are also the values.

    The cache is only read, and the results have no gradient. Indices are int32.

    Args:
        q: `(batch, queries, heads, dim)`, where `dim` is up to 576.
        k_cache: `(pages, page_size, kv_heads, dim)`, in the dtype of `q`. Without `indices`, the
            page size is a multiple of 16.
        block_table: `(batch, most_pages)`. Each sequence's pages, in order.
        cache_seqlens: `(batch,)`. Each sequence's tokens, those of the queries included.
        head_dim_v: Up to 512.
        tile_scheduler_metadata: From `get_mla_metadata`.
        num_splits: Likewise.
        softmax_scale: By default `1 / sqrt(dim)`.
        causal: Puts the last query on the last token, and hides the tokens after each query.
        is_fp8_kvcache: Says that a token is 656 bytes: 512 values in `float8_e4m3fn`, a float32
            scale for each 128 of them, and 64 more entries in bfloat16. So is `q` then.
        indices: `(batch, queries, k)`. The slots that each query sees, as `page * page_size + slot
            in the page`, in place of `block_table` and `cache_seqlens`. One outside the cache, such
            as -1, is none.
        attn_sink: `(heads,)`, in float32. One more logit in each row, which has no value. It scales
            the output, and leaves the LSE alone.
        extra_k_cache: Refused.
        extra_indices_in_kvcache: Refused.
        topk_length: `(batch,)`. How many of each list's entries count.
        extra_topk_length: Refused.

    Returns:
        The output, `(batch, queries, heads, head_dim_v)`, and the LSE, `(batch, heads, queries)`.
        A query that sees nothing has an output of 0 and an LSE of +inf.
    """
    _refuse_extras(extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
    _check_metadata(tile_scheduler_metadata, num_splits)
    batch, queries, heads, _ = _shape("q", q, batch=None, queries=None, heads=None, dim=None)
    _shape("k_cache", k_cache, pages=None, page_size=None, kv_heads=None, dim=None)
    if (k_cache.element_size() == 1) != bool(is_fp8_kvcache):
        reason = f"it is {is_fp8_kvcache}, and `k_cache` is {k_cache.dtype}"
        raise ValueError(invalid("is_fp8_kvcache", reason, f"pass {not is_fp8_kvcache}"))
    value_dim = count("head_dim_v", head_dim_v, "pass the head dim of the values")
    scale = None if softmax_scale is None else number("softmax_scale", softmax_scale)
    settings, names = (value_dim, scale, bool(causal)), {"value_dim": "head_dim_v"}

    with torch.no_grad():
        if indices is None:
            if topk_length is not None:
                raise ValueError(invalid("topk_length", "there are no `indices`", "leave it out"))
            _shape("block_table", block_table, batch=batch, most_pages=None)
            _shape("cache_seqlens", cache_seqlens, batch=batch)
            tensors = q, k_cache, block_table, cache_seqlens, None
            return _attend(tensors, settings, attn_sink, names)[:2]

        # Each query has a list of its own, and so becomes a sequence.
        _shape("indices", indices, batch=batch, queries=queries, k=None)
        if topk_length is not None:
            _shape("topk_length", topk_length, batch=batch)
            topk_length = topk_length[:, None].expand(batch, queries).flatten()
        listed = q.flatten(0, 1)[:, None], k_cache, None, topk_length, indices.flatten(0, 1)
        names = {**names, "cache_seqlens": "topk_length"}
        out, lse, _ = _attend(listed, settings, attn_sink, names)
        out, lse = out.view(batch, queries, heads, value_dim), lse.view(batch, queries, heads)
        return out, lse.transpose(1, 2)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Top-k attention for a prompt: each query sees the tokens that it lists. It has no gradient.

    Args:
        q: `(queries, heads, dim)`, where `dim` is up to 576.
        kv: `(tokens, 1, dim)`. The keys, whose first `d_v` entries are also the values.
        indices: `(queries, 1, k)`, in int32. One outside `kv`, such as -1, is none.
        sm_scale: The softmax scale.
        d_v: Up to 512.
        attn_sink: As in `flash_mla_with_kvcache`. It leaves the largest logits alone too.
        topk_length: `(queries,)`, in int32. How many of each list's entries count.

    Returns:
        The output, `(queries, heads, d_v)`; each row's largest logit, `(queries, heads)`; and its
        LSE, likewise and in base e. A query that sees nothing has 0, -inf and +inf.
    """
    queries, _, _ = _shape("q", q, queries=None, heads=None, dim=None)
    _shape("kv", kv, tokens=None, kv_heads=1, dim=None)
    _shape("indices", indices, queries=queries, kv_heads=1, k=None)
    if topk_length is not None:
        _shape("topk_length", topk_length, queries=queries)
    scale = number("sm_scale", sm_scale)
    settings = count("d_v", d_v, "pass the head dim of the values"), scale, False
    names = {
        "k_cache": "kv",
        "value_dim": "d_v",
        "softmax_scale": "sm_scale",
        "cache_seqlens": "topk_length",
    }
    tensors = q[:, None], kv[None], None, topk_length, indices[:, 0]
    out, lse, state = _attend(tensors, settings, attn_sink, names)
    # The state has the largest score, which is a logit without the magnitude of the scale.
    return out[:, 0], state[:, :, 0, 0] * (abs(scale) or 1.0), lse[:, :, 0]


def _attend(
    tensors: tuple[Any, ...],
    settings: tuple[int, float | None, bool],
    sink: Tensor | None,
    names: dict[str, str],
) -> tuple[Tensor, Tensor, Tensor]:
    """Take the first fields of a `Latent`. Errors call them by `names`."""
    q, cache, block_table, lengths, indices = tensors
    if sink is not None:
        _shape("attn_sink", sink, heads=q.shape[2])
        if sink.device != q.device:
            reason = f"it is on {sink.device} and `q` on {q.device}"
            raise ValueError(invalid("attn_sink", reason, "put them on one device"))
    if cache.dtype == torch.int8:
        cache = cache.view(torch.uint8)
    call = Latent(q, cache, block_table, lengths, indices, *settings, sink is not None)
    try:
        out, lse, state = backend.latent(call)
    except (ValueError, TypeError) as error:
        raise reworded(error, names) from None
    is_empty = lse == -math.inf
    if sink is not None:
        # The keys keep the share of the weight that their LSE wins against the sink.
        share = torch.sigmoid(lse - sink.float()[:, None]).masked_fill(is_empty, 0)
        out = (out * share.transpose(1, 2)[..., None]).to(q.dtype)
    return out, lse.masked_fill(is_empty, math.inf), state


def _shape(name: str, tensor: Any, **axes: Any) -> Any:
    """Check a tensor's axes, where a size of None is any."""
    if not isinstance(tensor, Tensor):
        raise TypeError(invalid(name, f"it is a {type(tensor).__name__}", "pass a tensor"))
    sizes = list(axes.values())
    if tensor.ndim != len(sizes) or any(
        size is not None and size != tensor.shape[axis] for axis, size in enumerate(sizes)
    ):
        wanted = ", ".join(x if size is None else f"{x} = {size}" for x, size in axes.items())
        reason = f"its shape is {list(tensor.shape)}"
        raise ValueError(invalid(name, reason, f"give it the axes ({wanted})"))
    return tensor.shape


def _check_metadata(metadata: object, num_splits: object) -> None:
    fix = "pass what `flash_attn_hip.flash_mla.get_mla_metadata` returns"
    if not isinstance(metadata, FlashMLASchedMeta):
        reason = f"it is a {type(metadata).__name__}"
        raise TypeError(invalid("tile_scheduler_metadata", reason, fix))
    if num_splits is not None:
        raise ValueError(invalid("num_splits", f"it is {num_splits!r}", fix))


def _refuse_extras(cache: object, indices: object, length: object) -> None:
    named = ("extra_k_cache", cache), ("extra_indices_in_kvcache", indices)
    for name, value in (*named, ("extra_topk_length", length)):
        if value is not None:
            fix = "keep all tokens in `k_cache`, and list them all in `indices`"
            raise NotImplementedError(invalid(name, "a second cache is not implemented", fix))
