"""Turns what users pass into a `Call`, and chooses the backend that runs it."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from typing import Any, Literal, Protocol

from ._call import Caches, Call, Inference, Shape, invalid

Alignment = Literal["bottom_right", "top_left"]


class Backend(Protocol):
    """What `_tensors` does for PyTorch, and `_arrays` for all other arrays."""

    def prepare(self, call: Call) -> Call:
        """Check the types of the arrays, and make or draw the seed."""

    def forward(self, call: Call) -> tuple[Any, Any, Any]:
        """Return the output, the LSE and the softmax state."""

    def output(self, call: Call) -> Any:
        """Return only the output."""

    def infer(self, caches: Caches, extras: Inference, call: Call) -> tuple[Any, Any]:
        """Return the output and the LSE of a call that has no gradients."""

    def backward(self, call: Call, saved: tuple[Any, ...], with_dbias: bool) -> Sequence[Any]:
        """From `(out, state, dout, dlse)`, return a gradient or None for each that can have one."""

    def dropout_mask(self, like: Any, shape: Shape, dropout_p: float, seed: Any) -> Any:
        """Return a boolean array that is true where a weight is kept."""

    def dropout_bytes(self, call: Call, shape: Shape) -> Any:
        """Return the same for a call, as uint8. If that is packed, `shape` has no batch axis."""

    def namespace(self, array: Any) -> Any:
        """Return the module with functions such as `where` for this array."""

    def entries(self, indices: Any) -> list[int] | None:
        """Return the values of an array, if they are at hand without waiting."""


def backend_for(array: object) -> Backend:
    """Import only what this array needs."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        import flash_attn_hip._tensors as tensors

        return tensors
    import flash_attn_hip._arrays as arrays

    return arrays


def require(names: Sequence[str], arrays: Sequence[object]) -> None:
    """Refuse None, to which a `Call` gives a meaning."""
    for index, array in enumerate(arrays):
        if array is None:
            raise TypeError(invalid(names[index], "it is None", "pass a tensor or an array"))


def window_sides(window_size: Any) -> tuple[int, int]:
    """Read a pair or a tensor."""
    try:
        left, right = window_size
        # A compiler's symbolic integers pass for `int`, and must stay as they are.
        if not (isinstance(left, int) and isinstance(right, int)):
            # A compiler cannot branch on a tensor's values, so the native module checks these.
            return operator.index(left), operator.index(right)
    except (TypeError, ValueError):
        reason = f"it is {window_size!r}"
        raise TypeError(invalid("window_size", reason, "pass two integers")) from None
    if not (-1 <= left < 2**63 and -1 <= right < 2**63):
        fix = "count the keys on each side, or use -1 for no limit"
        raise ValueError(invalid("window_size", f"it is {window_size!r}", fix))
    return left, right


def number(name: str, value: Any) -> float:
    """Read a real number."""
    if isinstance(value, float):
        return value
    if getattr(value, "requires_grad", False):
        fix = "pass a float; to learn a scale, multiply q by it"
        raise ValueError(invalid(name, "it requires a gradient", fix))
    try:
        if not isinstance(value, (str, bytes)):
            return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise TypeError(invalid(name, f"it is {value!r}", "pass a float"))


def count(name: str, value: Any, fix: str) -> int:
    """Read an integer that is not negative."""
    try:
        # A compiler's symbolic integers pass for `int`, and must stay as they are.
        integer = value if isinstance(value, int) else operator.index(value)
    except TypeError:
        raise TypeError(invalid(name, f"it is {value!r}", fix)) from None
    if not 0 <= integer < 2**63:
        raise ValueError(invalid(name, f"it is {integer}", fix))
    return integer


def is_top_left(alignment: str) -> bool:
    """Read an `Alignment`."""
    if alignment not in ("bottom_right", "top_left"):
        fix = 'use "bottom_right" or "top_left"'
        raise ValueError(invalid("alignment", f"it is {alignment!r}", fix))
    return alignment == "top_left"


def settings(
    dropout_p: float,
    softmax_scale: float | None,
    softcap: float,
    causal: bool,
    window_size: Any,
    alignment: str,
) -> tuple[float, float | None, float, bool, int, int, bool, bool]:
    """Give the fields of a `Call` that follow its arrays."""
    return (
        number("dropout_p", dropout_p),
        None if softmax_scale is None else number("softmax_scale", softmax_scale),
        number("softcap", softcap),
        bool(causal),
        *window_sides(window_size),
        is_top_left(alignment),
        False,
    )


def check_seed(seed: int) -> int:
    """Refuse what 64 bits cannot hold."""
    if not 0 <= seed < 2**64:
        raise ValueError(invalid("seed", f"it is {seed}", "use one from 0 to 2**64 - 1"))
    return seed
