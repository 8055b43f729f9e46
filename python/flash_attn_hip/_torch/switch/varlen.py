"""Overrides the operators of `torch.nn.attention.varlen`.

They lie above PyTorch's choice of a backend and above its autograd, so a call gets our own backward
pass, which saves more than the LSE.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._arguments import invalid, require
from ..._call import Inference, make_call
from ..._lookalike import as_in_flash_attn, attend
from .overriding import register, with_module
from .routing import refusal, route

_KNOWN = {
    *("out", "query", "key", "value", "cu_seq_q", "cu_seq_k", "is_causal", "scale", "window_size"),
    *("seqused_k", "block_table", "num_splits"),
    # These follow from the tensors, or only say how PyTorch would go about it.
    *("max_q", "max_k", "enable_gqa", "backend", "return_lse"),
}
# PyTorch's kernel for autograd calls the device's, which is ours again.
_passing_on = threading.local()


def override(undo: ExitStack) -> None:
    """The operators exist only once their module is loaded."""
    with_module(undo, "torch.nn.attention.varlen", _override_operators)


def _override_operators(undo: ExitStack, _: Any) -> None:
    """Older versions of PyTorch lack the second operator."""
    for name, ours in (("_varlen_attn", _returning), ("_varlen_attn_out", _in_place)):
        if hasattr(torch.ops.torch_attn, name):
            operator = getattr(torch.ops.torch_attn, name).default
            keys = "CPU", "CUDA", "AutogradCPU", "AutogradCUDA"
            for key, pytorch in [(key, torch.library.get_kernel(operator, key)) for key in keys]:
                kernel = partial(_kernel, operator._schema, ours, pytorch)
                register(undo, operator, kernel, [key], with_keyset=True)


def _kernel(schema: Any, ours: Callable[..., Any], pytorch: Any, keys: Any, *arguments: Any) -> Any:
    def theirs() -> Any:
        was_passing_on, _passing_on.now = getattr(_passing_on, "now", False), True
        try:
            return pytorch.call_boxed(keys, *arguments)
        finally:
            _passing_on.now = was_passing_on

    if getattr(_passing_on, "now", False):
        return theirs()
    pairs = zip(schema.arguments, arguments, strict=False)
    given = {
        x.name: value for x, value in pairs if isinstance(value, Tensor) or value != x.default_value
    }
    query, key, value = given["query"], given["key"], given["value"]
    reason = refusal(query, query.shape[-1], value.shape[-1], key, value)
    for name in given.keys() - _KNOWN:
        reason = f"`varlen_attn` has the argument `{name}`, which is new to us"
    return route(reason, query, lambda: ours(**given), theirs)


def _returning(query: Tensor, **given: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The third result is the state of a dropout that these operators do not have."""
    return *_attend(query, **given), query.new_zeros(2, dtype=torch.uint64)


def _in_place(out: Tensor, **given: Any) -> Tensor:
    result, lse = _attend(**given)
    out.copy_(result)
    return lse


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    window_size: list[int] | None = None,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    if cu_seq_k is None and block_table is not None and seqused_k is not None:
        cu_seq_k = torch.nn.functional.pad(seqused_k.cumsum(0, dtype=torch.int32), (1, 0))
    call = make_call(
        query,
        key,
        value,
        cu_seqlens_q=cu_seq_q,
        cu_seqlens_k=cu_seq_k,
        seqused_k=seqused_k,
        softmax_scale=scale,
        causal=is_causal,
        window_size=window_size or (-1, -1),
    )
    inference = None
    if block_table is not None:
        inference = Inference(block_table=block_table, is_cached=True, num_splits=num_splits or 0)
    # Programs pass 1 to get the same bits in any batch. A call that saves a state is split by the
    # device's load, which only `set_batch_invariant` can prevent.
    elif num_splits:
        raise ValueError(invalid("num_splits", "there is no cache", "call `set_batch_invariant`"))
    require(("cu_seq_k",), (cu_seq_k,))
    out, lse = attend(call, 3, False, True, inference)
    return out, as_in_flash_attn(torch, lse)
