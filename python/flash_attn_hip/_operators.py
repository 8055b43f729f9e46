"""The PyTorch operators of the namespace `flash_attn_hip`.

Importing this module registers them. That happens with the first call on a tensor, so import it
only to name them, or to load an exported program.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _to_dlpack as to_dlpack
from torch.autograd import forward_ad

from . import _native
from ._call import (
    ARRAYS,
    DIFFERENTIABLE,
    INFERENCE_ARRAYS,
    NATIVE,
    Call,
    Inference,
    inference_shapes,
    input_names,
    invalid,
    result_shapes,
)

__all__ = ["append", "backward", "dropout_mask", "forward", "infer"]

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
NO_GRADIENTS = "caches and fp8 have no backward pass, so use `torch.no_grad()`"
_BIAS, _ALIBI_SLOPES, _CU_SEQLENS = map(
    Call._fields.index, ("bias", "alibi_slopes", "cu_seqlens_q")
)

# `torch.library.custom_op` would do the same, but costs more per call and needs PyTorch 2.4.
_library = torch.library.Library("flash_attn_hip", "DEF")


def _define(schema: str, allocate: Callable[..., Any], compute: Callable[..., Any]) -> Any:
    """`compute` starts with `allocate`, so that a compiler is told the true shapes and strides."""
    tags = [getattr(torch.Tag, "pt2_compliant_tag", None)]
    name = _library.define(schema, **({"tags": tags} if tags[0] else {}))
    _library.impl(name, partial(_only_allocate, name, allocate), "Meta")
    for device in ("CPU", "CUDA"):
        _library.impl(name, compute, device)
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


def _lend(tensors: Sequence[Tensor | None]) -> tuple[object, ...]:
    try:
        return tuple([None if tensor is None else to_dlpack(tensor) for tensor in tensors])
    except (RuntimeError, BufferError):
        return tuple(None if tensor is None else _lend_as_bytes(tensor) for tensor in tensors)


def _lend_as_bytes(tensor: Tensor) -> object:
    """Older versions of PyTorch do not export fp8, so its name travels beside its bytes."""
    if tensor.element_size() > 1:
        return to_dlpack(tensor)
    return to_dlpack(tensor.view(torch.uint8)), str(tensor.dtype).removeprefix("torch.")


def _queue(like: Tensor) -> tuple[int | None, int | None, Callable[[int], object]]:
    def workspace(size: int) -> object:
        return to_dlpack(like.new_empty(size, dtype=torch.uint8))

    if like.is_cuda:
        return None, torch._C._cuda_getCurrentRawStream(like.get_device()), workspace
    return torch.get_num_threads(), None, workspace


def _allocate_forward(*call: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, names = call[0], input_names(call)
    shapes = [tensor.shape for tensor in call[: len(names)]]
    out, rows = result_shapes(names, shapes, call[_CU_SEQLENS] is not None)
    lse = q.new_empty(rows, dtype=torch.float32)
    return _new(q, out, call[NATIVE]), lse, lse.new_empty((*rows, 2))


def _compute_forward(*call: Any) -> tuple[Tensor, Tensor, Tensor]:
    results = _allocate_forward(*call)
    _native.forward(_lend(call[:ARRAYS]), call[ARRAYS:NATIVE], _lend(results), _queue(call[0]))
    return results


def compute_output(call: tuple[Any, ...]) -> Tensor:
    """Run the forward pass without the dispatcher, for its output alone."""
    names = input_names(call)
    shapes = [tensor.shape for tensor in call[: len(names)]]
    out = _new(
        call[0], result_shapes(names, shapes, call[_CU_SEQLENS] is not None)[0], call[NATIVE]
    )
    _native.forward(
        _lend(call[:ARRAYS]), call[ARRAYS:NATIVE], (to_dlpack(out), None, None), _queue(out)
    )
    return out


def _with_gradients(call: Sequence[Any], with_dbias: bool) -> list[int]:
    present = [index for index in range(DIFFERENTIABLE) if call[index] is not None]
    return [index for index in present if index != _BIAS or with_dbias]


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
        _new(call[index], call[index].shape, call[NATIVE] and index < _BIAS)
        for index in _with_gradients(call, with_dbias)
    ]


def _compute_backward(*arguments: Any) -> list[Tensor]:
    saved, with_dbias, call = arguments[:4], arguments[4], arguments[5:]
    results = _allocate_backward(*arguments)
    gradients = _lend(spread_gradients(call, with_dbias, results))
    arrays, settings = _lend(call[:ARRAYS]), call[ARRAYS:NATIVE]
    _native.backward(arrays, settings, _lend(saved), gradients, _queue(call[0]))
    return results


def _allocate_inference(caches: int, *arguments: Any) -> tuple[Tensor, Tensor]:
    call, reads_cache = arguments[caches + _EXTRAS :], not caches and arguments[_IS_CACHED]
    q, names = call[0], input_names(call)
    shapes = [tensor.shape for tensor in call[: len(names)]]
    out, rows = inference_shapes(names, shapes, call[_CU_SEQLENS] is not None, reads_cache)
    dtype = torch.bfloat16 if q.element_size() == 1 else None
    return _new(q, out, call[NATIVE], dtype), q.new_empty(rows, dtype=torch.float32)


def compute_inference(caches: int, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Run `infer`, or with two caches `append`, without the dispatcher."""
    results = _allocate_inference(caches, *arguments)
    extras, call = arguments[caches : caches + _EXTRAS], arguments[caches + _EXTRAS :]
    more = _lend(arguments[:caches]), _lend(extras[:INFERENCE_ARRAYS]), extras[INFERENCE_ARRAYS:]
    _native.infer(_lend(call[:ARRAYS]), call[ARRAYS:NATIVE], more, _lend(results), _queue(call[0]))
    # So that a backward pass which has saved a cache notices.
    for cache in arguments[:caches]:
        if not cache.is_inference():
            torch.autograd.graph.increment_version(cache)
    return results


def _allocate_mask(seed: Tensor, _: float, shape: Sequence[int]) -> Tensor:
    return seed.new_empty(shape, dtype=torch.bool)


def _compute_mask(seed: Tensor, dropout_p: float, shape: Sequence[int]) -> Tensor:
    mask = _allocate_mask(seed, dropout_p, shape)
    _native.dropout_mask(dropout_p, to_dlpack(seed), to_dlpack(mask), _queue(seed))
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
    "dropout_mask(Tensor seed, float dropout_p, SymInt[] shape) -> Tensor",
    _allocate_mask,
    _compute_mask,
)


def needs_autograd(arguments: Sequence[Any]) -> bool:
    """Whether autograd has to see a call: to record it, or to refuse forward mode."""
    if torch.is_grad_enabled():
        for argument in arguments:
            if argument is not None and argument.requires_grad:
                return True
    return forward_ad._current_level >= 0


def below_autograd(operator: Any, arguments: Sequence[Any]) -> Any:
    """Call an operator past autograd, but not past tracers and other modes."""
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *call: Any) -> Any:
        if context.needs_input_grad[_ALIBI_SLOPES]:
            fix = "pass `alibi_slopes.detach()`, or learn a `bias`"
            raise ValueError(invalid("alibi_slopes", "they get no gradient, but require one", fix))
        out, lse, state = below_autograd(forward, call)
        context.save_for_backward(out, state, *call[:ARRAYS])
        context.settings = call[ARRAYS:]
        context.mark_non_differentiable(state)
        context.set_materialize_grads(False)
        return out, lse, state

    @staticmethod
    def backward(context: Any, *output_gradients: Any) -> Any:
        (dout, dlse, _), (out, state, *arrays) = output_gradients, context.saved_tensors
        call, with_dbias = (*arrays, *context.settings), context.needs_input_grad[_BIAS]
        dout = torch.zeros_like(out) if dout is None else dout
        gradients = backward(out, state, dout, dlse, with_dbias, *call)
        return *spread_gradients(call, with_dbias, gradients), *[None] * len(call[DIFFERENTIABLE:])


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, *arguments: Any) -> Any:
        return tuple(below_autograd(backward, arguments))

    @staticmethod
    def backward(*_: Any) -> Any:
        raise RuntimeError(
            "flash_attn_hip has no second derivative; use PyTorch's unfused attention for that"
        )


class WithoutGradients(torch.autograd.Function):
    """Runs an operator of inference, so that a backward pass fails instead of passing it by."""

    @staticmethod
    def forward(_: Any, operator: Any, *arguments: Any) -> Any:
        return below_autograd(operator, arguments)

    @staticmethod
    def backward(*_: Any) -> Any:
        raise RuntimeError(f"flash_attn_hip: {NO_GRADIENTS}")


def _forward_with_autograd(*call: Any) -> Any:
    return _Forward.apply(*call) if needs_autograd(call[:ARRAYS]) else below_autograd(forward, call)


def _backward_with_autograd(*arguments: Any) -> Any:
    if needs_autograd([argument for argument in arguments if isinstance(argument, Tensor)]):
        return list(_Backward.apply(*arguments))
    return below_autograd(backward, arguments)


def _forward_with_autocast(device: str, *call: Any) -> Any:
    """Cast the inputs as PyTorch's attention does. An fp32 bias keeps its precision."""
    if hasattr(torch, "get_autocast_dtype"):
        dtype = torch.get_autocast_dtype(device)
    else:
        dtype = (
            torch.get_autocast_cpu_dtype() if device == "cpu" else torch.get_autocast_gpu_dtype()
        )
    arguments = list(call)
    for index, tensor in enumerate(call[: _BIAS + 1]):
        others = (torch.float16, torch.bfloat16, *([torch.float32] if index < _BIAS else []))
        if tensor is not None and tensor.dtype in others:
            arguments[index] = tensor.to(dtype)
    with torch.autocast(device, enabled=False):
        return forward(*arguments)


_library.impl("forward", _forward_with_autograd, "Autograd")
_library.impl("backward", _backward_with_autograd, "Autograd")
_library.impl("forward", partial(_forward_with_autocast, "cpu"), "AutocastCPU")
_library.impl("forward", partial(_forward_with_autocast, "cuda"), "AutocastCUDA")
