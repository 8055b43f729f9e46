"""Continuous batching, which `generate_batch` uses.

`transformers` allows it for a list of names, and hands out its block table only to flash attention
on CUDA. It offers no hook, so the two functions that decide are wrapped.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .._arguments import invalid
from ..flash_attn_interface import flash_attn_varlen_func, flash_attn_with_kvcache
from ._models import NAME

# What a step passes to every layer, beyond what other calls may have too.
ARGUMENTS = frozenset(
    {
        *("block_table", "k_cache", "v_cache"),
        # The cache has already used these.
        *("read_index", "write_index", "cache"),
        # These are for sampling.
        *("logits_indices", "logits_processor_args"),
    }
)
# The kernels' pages are a multiple of so many tokens.
_PAGE_GRANULE = 16


@functools.cache
def allow_continuous_batching() -> None:
    """Wrap the functions, once. A version of `transformers` that lacks them keeps refusing us."""
    from transformers.generation import continuous_batching as batching

    manager = batching.ContinuousBatchingManager
    settings = getattr(batching, "initialization", None)
    switch = getattr(manager, "switch_to_cb_friendly_attn", None)
    ensure = getattr(settings, "ensure_block_table_is_available", None)
    if switch is None or settings is None or ensure is None:
        return

    @functools.wraps(switch)
    def keep_ours(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != NAME:
            switch(self, model, *args, **kwargs)

    @functools.wraps(ensure)
    def keep_block_table(config: Any, options: Any, *args: Any, **kwargs: Any) -> None:
        if config._attn_implementation == NAME and options.page_size % _PAGE_GRANULE == 0:
            kinds = settings.group_layers_by_attn_type(config)
            if all(settings.ATTN_TYPE_TO_ALLOCATOR[kind].supports_block_table for kind in kinds):
                return
        ensure(config, options, *args, **kwargs)

    manager.switch_to_cb_friendly_attn = keep_ours
    settings.ensure_block_table_is_available = keep_block_table


def is_step(others: dict[str, Any]) -> bool:
    """Whether a layer's call is a step of continuous batching."""
    return others.get("write_index") is not None


def attend_in_step(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], others: dict[str, Any]
) -> Tensor:
    """Take and return `(1, tokens, heads, dim)`, with the tokens of all requests end to end.

    The model's mask does not know the requests. Eager attention would get one from the batch, which
    is causal and has the window of the layer's cache.
    """
    if options.pop("bias") is not None or options.pop("dropout_p") != 0:
        reason = f"{type(layer).__name__} has a bias or dropout, in continuous batching"
        raise ValueError(invalid("attn_implementation", reason, "use `generate`"))
    if others.get("block_table") is None:
        # A step with prompts in it. The cache has gathered each request's keys and values.
        packing = others["cu_seq_lens_q"], others["cu_seq_lens_k"], q.shape[1], k.shape[1]
        out: Tensor = flash_attn_varlen_func(
            q[0], k[0], v[0], *packing, causal=True, window_size=_window(layer), **options
        )
        return out[None]
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    return _decode(q, k, v, options, others).transpose(0, 1)


def _decode(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], others: dict[str, Any]
) -> Tensor:
    """Append one token of each request to its pages, and attend over them."""
    # The entries that only pad the batch come last, and get -1 here.
    cached = others["cu_seq_lens_k"].diff()[: len(q)] - 1
    # The CPU refuses those. A GPU writes nothing for them, and gives NaN.
    real = slice(int((cached >= 0).sum()) if q.is_cpu else None)
    out: Tensor = flash_attn_with_kvcache(
        *(q[real], others["k_cache"], others["v_cache"], k[real], v[real]),
        cache_seqlens=cached[real],
        block_table=others["block_table"][real],
        **options,
    )
    if q.is_cpu:
        return torch.cat([out, out.new_zeros(len(q) - len(out), *out.shape[1:])])
    return out.masked_fill_((cached < 0)[:, None, None, None], 0)


def _window(layer: Any) -> tuple[int, int]:
    config = layer.config
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    slides = window is not None and (kinds is None or kinds[layer.layer_idx] == "sliding_attention")
    return (window - 1 if window and slides else -1), -1
