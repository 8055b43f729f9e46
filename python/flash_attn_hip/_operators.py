"""The PyTorch operators of the namespace `flash_attn_hip`, which importing this registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._call import (
    ARRAYS,
    BIAS,
    CACHED_NAMES,
    DIFFERENTIABLE,
    INFERENCE_ARRAYS,
    NATIVE,
    Call,
    Inference,
    Shape,
    input_names,
    invalid,
)
from ._lending import lend, queue, to_dlpack
from ._shapes import result_shapes

_CALL = (
    "Tensor q, Tensor? k, Tensor? v, Tensor? bias, Tensor? sinks, Tensor? mask, "
    "Tensor? alibi_slopes, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqused_q, "
    "Tensor? seqused_k, Tensor? seed, float dropout_p, float? scale, float softcap, bool causal, "
    "SymInt window_left, SymInt window_right, bool top_left, bool heads_first"
)
_INFERENCE = (
    "Tensor? cache_seqlens, Tensor? cache_batch_idx, Tensor? cache_leftpad, Tensor? block_table, "
    "Tensor? rotary_cos, Tensor? rotary_sin, Tensor? q_descale, Tensor? k_descale, "
    "Tensor? v_descale, bool is_cached, SymInt? length, bool rotary_interleaved, int num_splits"
)
_EXTRAS, _IS_CACHED = len(Inference._fields), Inference._fields.index("is_cached")
_CU_SEQLENS, _HEADS_FIRST = map(Call._fields.index, ("cu_seqlens_q", "heads_first"))

# `torch.library.custom_op` would do the same, but costs more per call and needs PyTorch 2.4.
library = torch.library.Library("flash_attn_hip", "DEF")


def _define(schema: str, allocate: Callable[..., Any], compute: Callable[..., Any]) -> Any:
    """`compute` starts with `allocate`, so that a compiler is told the true shapes and strides."""
    tags = [getattr(torch.Tag, "pt2_compliant_tag", None)]
    name = library.define(schema, **({"tags": tags} if tags[0] else {}))
    library.impl(name, partial(_only_allocate, name, allocate), "Meta")
    for device in ("CPU", "CUDA"):
        library.impl(name, compute, device)
    return getattr(torch.ops.flash_attn_hip, name).default


def _only_allocate(name: str, allocate: Callable[..., Any], *arguments: Any) -> Any:
    """One meta tensor brings a call here, which must not pass for having computed anything."""
    tensors = [(index, x) for index, x in enumerate(arguments) if isinstance(x, Tensor)]
    real = [x.device for _, x in tensors if not x.is_meta]
    for index, tensor in tensors:
        if tensor.is_meta and real:
            argument = getattr(torch.ops.flash_attn_hip, name).default._schema.arguments[index].name
            reason = f"it is on meta, and another tensor on {real[0]}"
            raise ValueError(invalid(argument, reason, "put them on one device"))
    return allocate(*arguments)


def _new(like: Tensor, shape: Sequence[int], heads_first: bool, dtype: Any = None) -> Tensor:
    if not heads_first or len(shape) != 4:
        return like.new_empty(shape, dtype=dtype)
    _, seq, heads, dim = shape
    return like.new_empty_strided(shape, (heads * seq * dim, dim, seq * dim, 1), dtype=dtype)


def _result_shapes(call: Sequence[Any]) -> tuple[Shape, Shape]:
    names = input_names(call)
    shapes = [tensor.shape for tensor in call[: len(names)]]
    return result_shapes(names, shapes, call[_CU_SEQLENS] is not None)


def _allocate_forward(*call: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, (out, rows) = call[0], _result_shapes(call)
    lse = q.new_empty(rows, dtype=torch.float32)
    return _new(q, out, call[_HEADS_FIRST]), lse, lse.new_empty((*rows, 2))


def _compute_forward(*call: Any) -> tuple[Tensor, Tensor, Tensor]:
    results = _allocate_forward(*call)
    _native.forward(lend(call[:ARRAYS]), call[ARRAYS:NATIVE], lend(results), queue(call[0]))
    return results


def compute_output(call: tuple[Any, ...]) -> Tensor:
    """Run the forward pass without the dispatcher, for its output alone."""
    out = _new(call[0], _result_shapes(call)[0], call[_HEADS_FIRST])
    _native.forward(
        lend(call[:ARRAYS]), call[ARRAYS:NATIVE], (to_dlpack(out), None, None), queue(out)
    )
    return out


def _with_gradients(call: Sequence[Any], with_dbias: bool) -> list[int]:
    present = [index for index in range(DIFFERENTIABLE) if call[index] is not None]
    return [index for index in present if index != BIAS or with_dbias]


def spread_gradients(
    call: Sequence[Any], with_dbias: bool, gradients: Sequence[Tensor]
) -> list[Tensor | None]:
    """Put each result of `backward` in the place of its input."""
    places: list[Tensor | None] = [None] * DIFFERENTIABLE
    for position, index in enumerate(_with_gradients(call, with_dbias)):
        places[index] = gradients[position]
    return places


def _allocate_backward(*arguments: Any) -> list[Tensor]:
    with_dbias, *call = arguments[4:]
    return [
        _new(call[index], call[index].shape, call[_HEADS_FIRST] and index < BIAS)
        for index in _with_gradients(call, with_dbias)
    ]


def _compute_backward(*arguments: Any) -> list[Tensor]:
    saved, with_dbias, call = arguments[:4], arguments[4], arguments[5:]
    results = _allocate_backward(*arguments)
    gradients = lend(spread_gradients(call, with_dbias, results))
    arrays, settings = lend(call[:ARRAYS]), call[ARRAYS:NATIVE]
    _native.backward(arrays, settings, lend(saved), gradients, queue(call[0]))
    return results


def _allocate_inference(caches: int, *arguments: Any) -> tuple[Tensor, Tensor]:
    call, reads_cache = arguments[caches + _EXTRAS :], not caches and arguments[_IS_CACHED]
    q, names = call[0], CACHED_NAMES if reads_cache else input_names(call)
    shapes = [tensor.shape for tensor in call[: len(names)]]
    out, rows = result_shapes(names, shapes, call[_CU_SEQLENS] is not None, reads_cache)
    dtype = torch.bfloat16 if q.element_size() == 1 else None
    return _new(q, out, call[_HEADS_FIRST], dtype), q.new_empty(rows, dtype=torch.float32)


def compute_inference(caches: int, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Run `infer`, or with two caches `append`, without the dispatcher."""
    results = _allocate_inference(caches, *arguments)
    extras, call = arguments[caches : caches + _EXTRAS], arguments[caches + _EXTRAS :]
    more = lend(arguments[:caches]), lend(extras[:INFERENCE_ARRAYS]), extras[INFERENCE_ARRAYS:]
    _native.infer(lend(call[:ARRAYS]), call[ARRAYS:NATIVE], more, lend(results), queue(call[0]))
    # So that a backward pass which has saved a cache notices.
    for cache in arguments[:caches]:
        if not cache.is_inference():
            torch.autograd.graph.increment_version(cache)
    return results


def _allocate_mask(
    seed: Tensor, _: float, shape: Shape, starts: Tensor | None = None, as_bytes: bool = False
) -> Tensor:
    return seed.new_empty(shape, dtype=torch.uint8 if as_bytes else torch.bool)


def _compute_mask(
    seed: Tensor,
    dropout_p: float,
    shape: Shape,
    starts: Tensor | None = None,
    as_bytes: bool = False,
) -> Tensor:
    mask = _allocate_mask(seed, dropout_p, shape, starts, as_bytes)
    lent_seed, lent_starts, lent_mask = lend((seed, starts, mask))
    _native.dropout_mask(dropout_p, lent_seed, lent_starts, lent_mask, queue(seed))
    return mask


forward = _define(
    f"forward({_CALL}) -> (Tensor, Tensor, Tensor)", _allocate_forward, _compute_forward
)
backward = _define(
    f"backward(Tensor out, Tensor state, Tensor dout, Tensor? dlse, bool with_dbias, {_CALL})"
    " -> Tensor[]",
    _allocate_backward,
    _compute_backward,
)
infer = _define(
    f"infer({_INFERENCE}, {_CALL}) -> (Tensor, Tensor)",
    partial(_allocate_inference, 0),
    partial(compute_inference, 0),
)
append = _define(
    f"append(Tensor(a!) k_cache, Tensor(b!) v_cache, {_INFERENCE}, {_CALL}) -> (Tensor, Tensor)",
    partial(_allocate_inference, 2),
    partial(compute_inference, 2),
)
dropout_mask = _define(
    "dropout_mask(Tensor seed, float dropout_p, SymInt[] shape, Tensor? cu_seqlens_q=None, "
    "bool as_bytes=False) -> Tensor",
    _allocate_mask,
    _compute_mask,
)
