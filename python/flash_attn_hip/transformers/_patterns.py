"""The masks of `transformers` as options of our kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils

MaskFunction = Callable[..., Any]


class Pattern(NamedTuple):
    """Which keys each query sees."""

    causal: bool = False
    # How many keys a query sees on each side of the diagonal; -1 is no limit.
    left: int = -1
    right: int = -1
    top_left: bool = False
    # Boolean, `(batch, keys)`: false for padding.
    real_keys: Tensor | None = None
    # `(batch,)`: the keys from here on are padding, or unused slots of a cache.
    used_keys: Tensor | None = None
    # `cu_seqlens` of packed sequences, over the flattened batch.
    starts: Tensor | None = None

    @property
    def has_diagonal(self) -> bool:
        """Whether the keys that a query sees depend on its position."""
        return self.causal or self.left >= 0


def describe(request: dict[str, Any]) -> Pattern | None:
    """Give the pattern of `eager_mask(**request)`, or None if the kernels have no such options."""
    pattern = _read(request["mask_function"], Pattern())
    if pattern is None or (pattern.starts is not None and request["attention_mask"] is not None):
        return None
    # The kernels put the last query on the last key that is used.
    end = request["q_offset"] + request["q_length"] - request["kv_offset"]
    # A static cache keeps its length on the device, where we do not look.
    is_static = isinstance(end, Tensor)
    if pattern.has_diagonal and (is_static or end != request["kv_length"]):
        if not pattern.causal or (not is_static and end > request["kv_length"]):
            return None
        zeros = torch.zeros(request["batch_size"], device=request["device"], dtype=torch.int32)
        pattern = pattern._replace(used_keys=(zeros + end).int())
    return _with_padding(pattern, request)


def real_keys_of(request: dict[str, Any]) -> Tensor | None:
    """Give `Pattern.real_keys`, or None if no key is padding."""
    if request["attention_mask"] is None:
        return None
    first, keys = request["kv_offset"], request["kv_length"]
    padded = masking_utils.prepare_padding_mask(request["attention_mask"], keys, first)
    real: Tensor = padded[: request["batch_size"], first : first + keys].bool()
    # A compiled graph cannot branch on values.
    return None if not torch.compiler.is_compiling() and real.all() else real


def starts_of(is_first: Tensor) -> Tensor:
    """Start a sequence with each row of `(batch, seq)`, and wherever `is_first` says."""
    in_rows = pad(is_first[:, 1:], (1, 0), value=True)
    return pad(in_rows.flatten(), (0, 1), value=True).nonzero().flatten().int()


def is_chunked(function: MaskFunction) -> bool:
    """Whether a mask function cuts a sequence into chunks of equal length, as Llama 4's does."""
    maker, captured = _opened(function)
    if maker == "and_masks":
        return any(is_chunked(part) for part in captured["mask_functions"])
    return maker == "chunked_overlay"


def _with_padding(pattern: Pattern, request: dict[str, Any]) -> Pattern:
    real = real_keys_of(request)
    if real is None:
        return pattern
    is_square = pattern.used_keys is None and request["q_length"] == request["kv_length"]
    if (is_square or not pattern.has_diagonal) and not torch.compiler.is_compiling():
        # Padding on the right only ends each sequence early, which keeps the kernels' plain loop.
        is_on_the_right = real[:, 0].all() & (real[:, 1:] <= real[:, :-1]).all()
        if is_on_the_right:
            return pattern._replace(top_left=True, used_keys=real.sum(-1, dtype=torch.int32))
    return pattern._replace(real_keys=real)


def _read(function: MaskFunction, pattern: Pattern) -> Pattern | None:
    """Narrow `pattern` by a mask function, or return None for one that we do not know."""
    if function is masking_utils.causal_mask_function:
        return pattern._replace(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return pattern
    maker, captured = _opened(function)
    is_first_window = pattern.left < 0 and set(captured) == {"sliding_window"}

    if maker == "and_masks" and set(captured) == {"mask_functions"}:
        narrowed: Pattern | None = pattern
        for part in captured["mask_functions"]:
            narrowed = None if narrowed is None else _read(part, narrowed)
        return narrowed
    if maker == "sliding_window_overlay" and is_first_window and captured["sliding_window"] > 0:
        return pattern._replace(left=captured["sliding_window"] - 1)
    if maker == "sliding_window_bidirectional_overlay" and is_first_window:
        window = captured["sliding_window"]
        return pattern._replace(left=window, right=window) if window >= 0 else None
    if maker == "remap_positions_for_packed_sequence" and "mask_function" in captured:
        # `transformers` ends a packed sequence wherever a position is not the last one plus 1, so
        # within a sequence positions differ as the indices do.
        return _read(captured["mask_function"], pattern)
    if maker == "packed_sequence_mask_function" and pattern.starts is None:
        sequence = captured["packed_sequence_mask"]
        return pattern._replace(starts=starts_of(sequence != sequence.roll(1, -1)))
    return None


def _opened(function: MaskFunction) -> tuple[str, dict[str, Any]]:
    """Name the function of `masking_utils` that made this closure, and give what it captured.

    `transformers` builds its masks from a few closures, and has no other description of them.
    """
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return "", {}
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    captured = dict(zip(function.__code__.co_freevars, cells, strict=True))
    return function.__qualname__.partition(".")[0], captured
