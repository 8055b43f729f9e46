"""The `Backend` for PyTorch's tensors, which calls the operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _native
from .._arguments import check_seed, invalid
from .._call import ARRAYS, INFERENCE_ARRAYS, LATENT_ARRAYS, Caches, Call, Inference, Latent, Shape
from .._shapes import MAX_AXIS, check_size
from . import operators
from .autograd import NO_GRADIENTS, WithoutGradients, needs_autograd
from .lending import queue, to_dlpack
from .watchers import is_watched

if hasattr(getattr(torch, "compiler", None), "is_compiling"):
    is_compiling = torch.compiler.is_compiling
else:
    from torch._dynamo.external_utils import is_compiling

_NAMES = Call._fields


def prepare(call: Call) -> Call:
    """Check the types of the arrays, and make or draw the seed."""
    if call.dropout_p != 0:
        call = _replace(call, "seed", _seed(call.q, call.seed))
    _check_types(_NAMES, call[:ARRAYS])
    # A model in 16 bits has its sinks in 16 bits too.
    if call.sinks is not None and call.sinks.dtype in (torch.float16, torch.bfloat16):
        if call.sinks.numel() > MAX_AXIS:
            check_size("sinks", call.sinks.shape)
        call = _replace(call, "sinks", call.sinks.float())
    return call


def forward(call: Call) -> tuple[Any, Any, Any]:
    """Return the output, the LSE and the softmax state."""
    if call.q.element_size() == 1:
        return *infer((), Inference(), call), None
    out, lse, state = operators.forward(*call)
    return out, lse, state


def forward_saving(call: Call) -> tuple[Any, Any, Any, Any]:
    """Return those, and the residual if `backward` would use one."""
    # `forward_with_residual` has no rules for autograd and autocast.
    has_rules = is_compiling() or needs_autograd(call[:ARRAYS]) or torch.is_autocast_enabled()
    if has_rules or not operators.wants_residual(call):
        return *forward(call), None
    out, lse, state, residual = operators.forward_with_residual(*call)
    return out, lse, state, residual


def output(call: Call, by_heads: bool = False) -> Any:
    """Prepare the call, and return only the output. `by_heads` swaps the axes of seq and heads."""
    if call.dropout_p == 0 and _is_direct(call[:ARRAYS]):
        out = _native.eager_output(call, by_heads, to_dlpack, queue(call.q))
        if out is not None:
            return out
    if not by_heads:
        return output_and_lse(prepare(call))[0]
    fields = call.q.transpose(1, 2), call.k.transpose(1, 2), call.v.transpose(1, 2), *call[3:]
    return output_and_lse(prepare(Call(*fields)))[0].transpose(1, 2)


def output_and_lse(call: Call) -> tuple[Any, Any]:
    """Return those two."""
    if call.q.element_size() == 1 or needs_autograd(call[:ARRAYS]):
        return forward(call)[:2]
    if _is_direct(call[:ARRAYS]):
        return operators.compute_without_state(*call)
    out, lse = operators.forward_only(*call)
    return out, lse


def infer(caches: Caches, extras: Inference, call: Call) -> tuple[Any, Any]:
    """Return the output and the LSE of a call that has no gradients."""
    _check_types(("k_cache", "v_cache"), caches)
    _check_types(Inference._fields, extras[:INFERENCE_ARRAYS])
    operator, arguments = (
        operators.append if caches else operators.infer,
        (*caches, *extras, *call),
    )
    arrays = (*caches, *extras[:INFERENCE_ARRAYS], *call[:ARRAYS])
    if _is_direct(arrays):
        out, lse = operators.compute_inference(caches, extras, call)
    elif not needs_autograd(arrays):
        out, lse = operator(*arguments)
    elif extras.is_cached and call.cu_seqlens_q is None:
        # `flash_attn_with_kvcache` is known to leave autograd out.
        with torch.no_grad():
            out, lse = operator(*arguments)
    elif is_compiling():
        raise RuntimeError(f"flash_attn_hip: {NO_GRADIENTS}")
    else:
        out, lse = WithoutGradients.apply(operator, *arguments)
    return out, lse


def infer_output(caches: Caches, extras: Inference, call: Call) -> Any:
    """Prepare such a call, and return only the output."""
    if _is_direct(caches + extras[:INFERENCE_ARRAYS] + call[:ARRAYS]):
        out = _native.eager_output(call, False, to_dlpack, queue(call.q), (extras, caches))
        if out is not None:
            operators.note_writes(caches)
            return out
    return infer(caches, extras, prepare(call))[0]


def latent(call: Latent) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the LSE and the softmax state of a call over a latent cache."""
    if _is_direct(call[:LATENT_ARRAYS]):
        return operators.compute_latent(*call)
    if not needs_autograd(call[:LATENT_ARRAYS]):
        out, lse, state = operators.latent(*call)
    elif is_compiling():
        raise RuntimeError(f"flash_attn_hip: {NO_GRADIENTS}")
    else:
        out, lse, state = WithoutGradients.apply(operators.latent, *call)
    return out, lse, state


def backward(call: Call, saved: tuple[Any, ...], with_dbias: bool) -> Sequence[Any]:
    """From `(out, state, dout, dlse, residual)`, return each input's gradient or None."""
    _check_types(("dout", "dlse"), saved[2:4])
    return operators.spread_gradients(
        call, with_dbias, operators.backward(*saved[:4], with_dbias, *call, saved[4])
    )


def dropout_mask(like: Any, shape: Shape, dropout_p: float, seed: Any) -> Any:
    """Return a boolean tensor that is true where a weight is kept."""
    seed = _seed(like, seed)
    _check_types(("seed",), (seed,))
    return operators.dropout_mask(seed.to(like.device), dropout_p, shape)


def dropout_bytes(call: Call, shape: Shape) -> Any:
    """Return the same for a call, as uint8. If that is packed, `shape` has no batch axis."""
    return operators.dropout_mask(call.seed, call.dropout_p, shape, call.cu_seqlens_q, True)


def namespace(array: Any) -> Any:
    """Return PyTorch."""
    return torch


def entries(indices: Any) -> list[int] | None:
    """Return the values of a real tensor on the CPU."""
    is_at_hand = not is_compiling() and type(indices) is Tensor and indices.is_cpu
    return indices.tolist() if is_at_hand and indices.numel() <= MAX_AXIS else None


def _is_direct(arrays: Sequence[Any]) -> bool:
    """Whether a call may skip the dispatcher, which takes as long as a small call's kernel."""
    return not (is_compiling() or is_watched(arrays) or needs_autograd(arrays))


def _check_types(names: Sequence[str], arrays: Sequence[Any]) -> None:
    for index, array in enumerate(arrays):
        if array is not None and not isinstance(array, Tensor):
            reason = f"it is a {type(array).__name__}, beside a PyTorch tensor"
            raise TypeError(invalid(names[index], reason, "pass a tensor"))


def _replace(call: Call, name: str, value: Any) -> Call:
    """Stand in for `Call._replace`, which older compilers cannot trace."""
    fields: list[Any] = list(call)
    fields[_NAMES.index(name)] = value
    return Call(*fields)


def _seed(like: Tensor, seed: Any) -> Any:
    if seed is None:
        # Drawn on the device, so that a replayed graph gets a new one. A checkpoint repeats it.
        return torch.randint(2**62, (1,), device=like.device)
    if isinstance(seed, (int, np.integer)):
        signed = (check_seed(int(seed)) + 2**63) % 2**64 - 2**63
        return torch.full((1,), signed, dtype=torch.int64, device=like.device)
    return seed
