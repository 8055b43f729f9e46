"""The `Backend` for NumPy's arrays, and for any other that has `__dlpack__`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _native
from ._arguments import check_seed
from ._call import (
    CACHED_NAMES,
    DIFFERENTIABLE,
    Caches,
    Call,
    Inference,
    Shape,
    input_names,
)
from ._residual import residual_shape, wants_residual
from ._shapes import MAX_AXIS, result_shapes


def prepare(call: Call) -> Call:
    """Draw the seed. The native module checks the types of the arrays."""
    return call._replace(seed=_seed(call.seed)) if call.dropout_p != 0 else call


def forward(call: Call) -> tuple[Any, Any, Any]:
    """Return the output, the LSE and the softmax state."""
    return _forward(call, wants_gradients=False)[:3]


def forward_saving(call: Call) -> tuple[Any, Any, Any, Any]:
    """Return those, and the residual if `backward` would use one."""
    return _forward(call, wants_gradients=True)


def _forward(call: Call, *, wants_gradients: bool) -> tuple[Any, Any, Any, Any]:
    q, names = call.q, input_names(call)
    shapes, dtypes, devices = zip(*map(_native.describe, names, call), strict=True)
    if dtypes[0].startswith("float8"):
        return *infer((), Inference(), call), None, None
    out, rows = result_shapes(names, shapes, call.cu_seqlens_q is not None)
    results = (
        _new(q, out, dtypes[0], devices[0]),
        _new(q, rows, "float32", devices[0]),
        _new(q, (*rows, 2), "float32", devices[0]),
    )
    residual = None
    if wants_gradients and wants_residual(call, dtypes[0], devices[0], _shape_of):
        residual = _new(q, residual_shape(out), "uint8", devices[0])
    _native.forward(call, results, _queue(), residual)
    return _adopt(q, results[0]), _adopt(q, results[1]), results[2], residual


def _shape_of(array: Any) -> Shape:
    # The other arrays have been described under their own names by now.
    return _native.describe("cu_seqlens_q", array)[0]


def output(call: Call) -> Any:
    """Prepare the call, and return only the output."""
    return output_and_lse(prepare(call))[0]


def output_and_lse(call: Call) -> tuple[Any, Any]:
    """Return those two."""
    return infer((), None, call)


def infer(caches: Caches, extras: Inference | None, call: Call) -> tuple[Any, Any]:
    """Return the output and the LSE of a call that has no gradients."""
    q, reads_cache = call.q, extras is not None and extras.is_cached and not caches
    names = CACHED_NAMES if reads_cache else input_names(call)
    shapes, dtypes, devices = zip(*map(_native.describe, names, call), strict=True)
    out, rows = result_shapes(names, shapes, call.cu_seqlens_q is not None, reads_cache)
    dtype = "bfloat16" if dtypes[0].startswith("float8") else dtypes[0]
    results = _new(q, out, dtype, devices[0]), _new(q, rows, "float32", devices[0])
    if extras is None:
        _native.forward(call, (*results, None), _queue())
    else:
        _native.infer(call, extras, caches, results, _queue())
    return _adopt(q, results[0]), _adopt(q, results[1])


def infer_output(caches: Caches, extras: Inference, call: Call) -> Any:
    """Prepare such a call, and return only the output."""
    return infer(caches, extras, prepare(call))[0]


def backward(call: Call, saved: tuple[Any, ...], with_dbias: bool) -> Sequence[Any]:
    """From `(out, state, dout, dlse, residual)`, return each input's gradient or None."""
    inputs = (call if with_dbias else call._replace(bias=None))[:DIFFERENTIABLE]
    gradients = [
        None if array is None else _new(call.q, *_native.describe(name, array))
        for name, array in zip(Call._fields, inputs, strict=False)
    ]
    _native.backward(call, saved[:4], gradients, _queue(), saved[4])
    return [_adopt(call.q, gradient) for gradient in gradients]


def dropout_mask(like: Any, shape: Shape, dropout_p: float, seed: Any) -> Any:
    """Return a boolean array that is true where a weight is kept."""
    return _mask(like, shape, "bool", dropout_p, _seed(seed), None)


def dropout_bytes(call: Call, shape: Shape) -> Any:
    """Return the same for a call, as uint8. If that is packed, `shape` has no batch axis."""
    return _mask(call.q, shape, "uint8", call.dropout_p, call.seed, call.cu_seqlens_q)


def namespace(array: Any) -> Any:
    """Return the array's own library."""
    if isinstance(array, np.ndarray):
        return np
    if not hasattr(array, "__array_namespace__"):
        raise TypeError(
            "`return_attn_probs` and `return_softmax_lse` need arrays with `__array_namespace__`; "
            "use `return_lse`, or `forward` and `dropout_mask`"
        )
    return array.__array_namespace__()


def entries(indices: Any) -> list[int] | None:
    """Return the values of a NumPy array."""
    is_at_hand = isinstance(indices, np.ndarray) and indices.size <= MAX_AXIS
    return indices.tolist() if is_at_hand else None


def _mask(like: Any, shape: Shape, dtype: str, dropout_p: float, seed: Any, starts: Any) -> Any:
    mask = _new(like, shape, dtype, _native.describe("like", like)[2])
    _native.dropout_mask(dropout_p, seed, starts, mask, _queue())
    return _adopt(like, mask)


def _new(like: Any, shape: Shape, dtype: str, device: str) -> Any:
    if isinstance(like, np.ndarray):
        return np.empty(shape, dtype)
    return _native.DeviceArray._zeros(shape, dtype, device)


def _adopt(like: Any, result: Any) -> Any:
    """Hand a result to the library of `like`, if it names one."""
    if isinstance(result, _native.DeviceArray) and hasattr(like, "__array_namespace__"):
        return like.__array_namespace__().from_dlpack(result)
    return result


def _seed(seed: Any) -> Any:
    if seed is None:
        return int(np.random.randint(2**62, dtype=np.int64))
    return check_seed(int(seed)) if isinstance(seed, (int, np.integer)) else seed


def _queue() -> tuple[int | None, None, None]:
    torch = sys.modules.get("torch")
    return None if torch is None else torch.get_num_threads(), None, None
