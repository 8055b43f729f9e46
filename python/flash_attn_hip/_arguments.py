"""Reads the values that users pass, and words the errors about them."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal

Alignment = Literal["bottom_right", "top_left"]


class LengthError(ValueError, RuntimeError):
    """The lengths of the keys are wrong, as when a cache overflows.

    It is a `ValueError` like our other errors about arguments, and a `RuntimeError` for programs
    that catch what `flash_attn` raises.
    """


def invalid(argument: str, reason: str, fix: str) -> str:
    """Word an error as the Rust library does."""
    return f"invalid `{argument}`: {reason}; {fix}"


def reworded(error: Exception, names: Mapping[str, str], about_axes: str = "") -> Exception:
    """Suit an error to a function with other names and axes."""
    message = str(error)
    for theirs, ours in names.items():
        message = message.replace(f"`{theirs}`", f"`{ours}`")
    return type(error)(
        message + (f" ({about_axes})" if about_axes and "(batch, " in message else "")
    )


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


def check_seed(seed: int) -> int:
    """Refuse what 64 bits cannot hold."""
    if not 0 <= seed < 2**64:
        raise ValueError(invalid("seed", f"it is {seed}", "use one from 0 to 2**64 - 1"))
    return seed
