"""The PyTorch operators of the namespace `flash_attn_hip`, which importing this registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _native, _residual
from .._arguments import invalid
from .._call import (
    BIAS,
    CACHED_NAMES,
    DIFFERENTIABLE,
    LATENT_ARRAYS,
    Caches,
    Call,
    Inference,
    Latent,
    Shape,
    input_names,
    schema,
)
from .._shapes import latent_shapes, result_shapes
from .lending import device_name, lend, lend_call, lend_inference, queue

_CALL, _INFERENCE = schema(Call), schema(Inference)

# `torch.library.custom_op` would do the same, but costs more per call and needs PyTorch 2.4.
library = torch.library.Library("flash_attn_hip", "DEF")


def _define(signature: str, allocate: Callable[..., Any], compute: Callable[..., Any]) -> Any:
    """`compute` starts with `allocate`, so that a compiler is told the true shapes and strides."""
    tags = [getattr(torch.Tag, "pt2_compliant_tag", None)]
    name = library.define(signature, **({"tags": tags} if tags[0] else {}))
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


def _result_shapes(call: Call, reads_cache: bool = False) -> tuple[Shape, Shape]:
    names = CACHED_NAMES if reads_cache else input_names(call)
    inputs: Any = call[: len(names)]
    shapes = [tensor.shape for tensor in inputs]
    return result_shapes(names, shapes, call.cu_seqlens_q is not None, reads_cache)


def _forward_results(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    out, rows = _result_shapes(call)
    lse = call.q.new_empty(rows, dtype=torch.float32)
    return _new(call.q, out, call.heads_first), lse, lse.new_empty((*rows, 2))


def _allocate_forward(*fields: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _forward_results(Call._make(fields))


def _compute_forward(*fields: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = Call._make(fields)
    results = _forward_results(call)
    _native.forward(lend_call(call), lend(results), queue(call.q))
    return results


def wants_residual(call: Call) -> bool:
    """Whether the backward pass would use a residual. Either answer gives right results."""
    q = call.q
    if not q.is_cuda:
        return False
    dtype, device = str(q.dtype).removeprefix("torch."), device_name(q.device)
    return _residual.wants_residual(call, dtype, device, lambda x: x.shape, _example_size)


def _example_size(size: Any) -> int:
    """Take a symbol's value in the traced call, without tying the graph to it."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def _allocate_with_residual(*fields: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    out, lse, state = _allocate_forward(*fields)
    return out, lse, state, out.new_empty(_residual.residual_shape(out.shape), dtype=torch.uint8)


def _compute_with_residual(*fields: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    call, results = Call._make(fields), _allocate_with_residual(*fields)
    *lent, residual = lend(results)
    _native.forward(lend_call(call), tuple(lent), queue(call.q), residual)
    return results


def _allocate_without_state(*fields: Any) -> tuple[Tensor, Tensor]:
    return _inference_results((), Inference(), Call._make(fields))


def compute_without_state(*fields: Any) -> tuple[Tensor, Tensor]:
    """Run `forward_only` without the dispatcher."""
    call, results = Call._make(fields), _allocate_without_state(*fields)
    _native.forward(lend_call(call), lend((*results, None)), queue(call.q))
    return results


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


def _allocate_backward(
    _out: Tensor, _state: Tensor, _dout: Tensor, _dlse: Tensor | None, with_dbias: bool, *rest: Any
) -> list[Tensor]:
    heads_first = Call._make(rest[: len(Call._fields)]).heads_first
    return [
        _new(rest[index], rest[index].shape, heads_first and index < BIAS)
        for index in _with_gradients(rest, with_dbias)
    ]


def _compute_backward(
    out: Tensor, state: Tensor, dout: Tensor, dlse: Tensor | None, with_dbias: bool, *rest: Any
) -> list[Tensor]:
    """`rest` is a call's fields and then the residual, which PyTorch leaves out if it is None."""
    saved, fields = (out, state, dout, dlse), len(Call._fields)
    call, residual = Call._make(rest[:fields]), rest[fields:]
    results = _allocate_backward(*saved, with_dbias, *call)
    gradients = lend(spread_gradients(call, with_dbias, results))
    _native.backward(lend_call(call), lend(saved), gradients, queue(out), *lend(residual))
    return results


def _inference_results(caches: Caches, extras: Inference, call: Call) -> tuple[Tensor, Tensor]:
    q, (out, rows) = call.q, _result_shapes(call, extras.is_cached and not caches)
    dtype = torch.bfloat16 if q.element_size() == 1 else None
    return _new(q, out, call.heads_first, dtype), q.new_empty(rows, dtype=torch.float32)


def compute_inference(caches: Caches, extras: Inference, call: Call) -> tuple[Tensor, Tensor]:
    """Run `infer`, or with two caches `append`, without the dispatcher."""
    results = _inference_results(caches, extras, call)
    _native.infer(
        lend_call(call), lend_inference(extras), lend(caches), lend(results), queue(call.q)
    )
    note_writes(caches)
    return results


def note_writes(caches: Caches) -> None:
    """Let a backward pass which has saved one of the caches notice that it has changed."""
    for cache in caches:
        if not cache.is_inference():
            torch.autograd.graph.increment_version(cache)


def regrouped(function: Callable[[Caches, Inference, Call], Any], *arguments: Any) -> Any:
    """Call `function` on the flat arguments of `infer` or `append`."""
    call = len(arguments) - len(Call._fields)
    extras = call - len(Inference._fields)
    return function(
        arguments[:extras], Inference._make(arguments[extras:call]), Call._make(arguments[call:])
    )


def _allocate_latent(*fields: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = Latent._make(fields)
    out, rows = latent_shapes(call.q.shape, call.value_dim)
    lse = call.q.new_empty(rows, dtype=torch.float32)
    return (lse if call.is_precise else call.q).new_empty(out), lse, lse.new_empty((*rows, 2))


def compute_latent(*fields: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Run `latent` without the dispatcher."""
    results = _allocate_latent(*fields)
    call = Latent._make(lend(fields[:LATENT_ARRAYS]) + fields[LATENT_ARRAYS:])
    _native.latent(call, lend(results), queue(fields[0]))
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


def _allocate_indices(of_key: Tensor, _: Tensor) -> Tensor:
    return torch.empty_like(of_key)


def _compare_indices(of_key: Tensor, of_value: Tensor) -> Tensor:
    """For jagged tensors. It is an operator so that compiled code makes this check too."""
    if not torch.equal(of_key, of_value):
        raise ValueError(invalid("value", "its sequences are not those of `key`", "match them"))
    return _allocate_indices(of_key, of_value).copy_(of_key)


forward = _define(
    f"forward({_CALL}) -> (Tensor, Tensor, Tensor)", _allocate_forward, _compute_forward
)
# For calls that need no gradients. Without a state to save, few queries get the decode kernels.
forward_only = _define(
    f"forward_only({_CALL}) -> (Tensor, Tensor)", _allocate_without_state, compute_without_state
)
# Only autograd and `flash_attn_hip.forward` call this one, in place of `forward`.
forward_with_residual = _define(
    f"forward_with_residual({_CALL}) -> (Tensor, Tensor, Tensor, Tensor)",
    _allocate_with_residual,
    _compute_with_residual,
)
backward = _define(
    "backward(Tensor out, Tensor state, Tensor dout, Tensor? dlse, bool with_dbias, "
    f"{_CALL}, Tensor? residual=None) -> Tensor[]",
    _allocate_backward,
    _compute_backward,
)
infer = _define(
    f"infer({_INFERENCE}, {_CALL}) -> (Tensor, Tensor)",
    partial(regrouped, _inference_results),
    partial(regrouped, compute_inference),
)
append = _define(
    f"append(Tensor(a!) k_cache, Tensor(b!) v_cache, {_INFERENCE}, {_CALL}) -> (Tensor, Tensor)",
    partial(regrouped, _inference_results),
    partial(regrouped, compute_inference),
)
latent = _define(
    f"latent({schema(Latent)}) -> (Tensor, Tensor, Tensor)", _allocate_latent, compute_latent
)
dropout_mask = _define(
    "dropout_mask(Tensor seed, float dropout_p, SymInt[] shape, Tensor? cu_seqlens_q=None, "
    "bool as_bytes=False) -> Tensor",
    _allocate_mask,
    _compute_mask,
)
shared_indices = _define(
    "shared_indices(Tensor of_key, Tensor of_value) -> Tensor", _allocate_indices, _compare_indices
)
