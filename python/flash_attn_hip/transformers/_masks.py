"""Eager attention's mask, written out only when a model reads it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from ._layers import is_from_transformers
from ._patterns import Pattern, describe, real_keys_of

# Those of `eager_mask`.
_DEFAULTS = {
    "q_offset": 0,
    "kv_offset": 0,
    "mask_function": masking_utils.causal_mask_function,
    "attention_mask": None,
    "dtype": torch.float32,
    "device": "cpu",
}
# Padding on the left sees no key. Our kernels give it zeros, and eager's finite mask the mean of
# all values. These models mix that into their real tokens, so they need eager's mask itself.
_READ_THEIR_PADDING = ("blt_local_encoder", "blt_local_decoder")
# This one takes eager's zeros for false, so eager attention gives it NaN. It needs `sdpa`'s mask.
_READ_A_BOOLEAN_MASK = ("nemotron_asr_streaming_encoder",)
_NO_SKIPS = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
# The `id` of each config for `was_skipped`. A config has no hash.
_SKIPPED: set[int] = set()
# Methods that tell nothing about a tensor's values, and the only attributes that do.
_ABOUT_THE_SHAPE = ("size", "dim", "numel", "__len__", "is_floating_point", "is_complex")
_VIEWS = ("T", "mT", "H", "mH", "data", "real")


def make_mask(**arguments: Any) -> Tensor | None:
    """Stand in for `eager_mask`, whose arguments these are."""
    request = _DEFAULTS | arguments
    config = request.get("config")
    model_type = getattr(config, "model_type", None)
    if model_type in _READ_A_BOOLEAN_MASK:
        visible: Tensor = masking_utils.sdpa_mask(**(request | _NO_SKIPS))
        return visible
    may_skip = request.get("allow_is_bidirectional_skip", False)
    if request["q_length"] == 1 and not (may_skip or request.get("allow_is_causal_skip", True)):
        # A step with a static cache. Its mask is one row, and an input of a replayed graph.
        return write_out(request)
    if isinstance(request["q_offset"], Tensor):
        # A static cache advances this tensor in place, before the mask might be written.
        request["q_offset"] = request["q_offset"].clone()
    # Where eager attention has no mask, the library's models must not find one. Others always get
    # one, because a layer from elsewhere that has none is taken at its `is_causal`.
    if may_skip and is_from_transformers(type(config)):
        window = request.get("local_size")
        if (window is None or request["kv_length"] < window) and real_keys_of(request) is None:
            _note_skipped(config)
            return None
    pattern = describe(request)
    if needs_finite_values(request) and pattern is not None and pattern.real_keys is not None:
        pattern = None
    return LazyMask.of(request, pattern)


def was_skipped(config: Any) -> bool:
    """Whether the model of this config has asked for a mask, and got none since it needs none."""
    return bool(_is_among_skipped(id(config)))


def _note_skipped(config: Any) -> None:
    if _add_to_skipped(id(config)) and not torch.compiler.is_compiling():
        weakref.finalize(config, _SKIPPED.discard, id(config))


# The compiler runs these two while it traces, and leaves them out of its graph.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_among_skipped(config_id: int) -> bool:
    return config_id in _SKIPPED


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _add_to_skipped(config_id: int) -> bool:
    is_new = config_id not in _SKIPPED
    _SKIPPED.add(config_id)
    return is_new


def write_out(request: dict[str, Any]) -> Tensor:
    """Give the `(batch, 1, queries, keys)` mask that eager attention adds to its scores."""
    mask: Tensor = masking_utils.eager_mask(**(request | _NO_SKIPS))
    return mask


def rows_of(request: dict[str, Any], rows: slice) -> Tensor:
    """Give the same for some of the queries, as booleans."""
    part = {"q_offset": request["q_offset"] + rows.start, "q_length": rows.stop - rows.start}
    visible: Tensor = masking_utils.sdpa_mask(**(request | _NO_SKIPS | part))
    return visible


def needs_finite_values(request: dict[str, Any]) -> bool:
    """Whether the model depends on what eager's mask gives padding that sees no key."""
    return getattr(request.get("config"), "model_type", None) in _READ_THEIR_PADDING


class LazyMask(Tensor):
    """A mask that takes no memory until something other than our attention uses its values.

    It has the shape, dtype and device of eager's mask, and every operation on it runs on that mask.
    Its own storage is one NaN, so that code which got past `__torch_function__` could not go
    unnoticed.
    """

    request: dict[str, Any]
    pattern: Pattern | None
    written: Tensor | None
    # Its block lists for each packing so far. Copies on other devices share them.
    listed: list[tuple[Any, Any]]

    @staticmethod
    def of(
        request: dict[str, Any], pattern: Pattern | None, like: Tensor | None = None
    ) -> LazyMask:
        """Make the mask of `request`, with the dtype and device of `like` if that is given."""
        if like is None:
            like = torch.empty(0, dtype=request["dtype"], device=request["device"])
        shape = request["batch_size"], 1, request["q_length"], request["kv_length"]
        mask = like.new_full((), math.nan).expand(shape).as_subclass(LazyMask)
        mask.request, mask.pattern, mask.written, mask.listed = request, pattern, None, []
        return mask

    def dense(self) -> Tensor:
        """Write the mask out, once."""
        if self.written is None:
            self.written = write_out(self.request).to(self.device, self.dtype)
        return self.written

    def is_unchanged(self) -> bool:
        """Whether the request still describes the mask: the model may have changed it in place."""
        if self.written is None:
            return True
        # Neither a compiled graph nor inference mode counts a tensor's changes.
        is_counted = not (torch.compiler.is_compiling() or self.written.is_inference())
        return is_counted and self.written._version == 0

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        is_attribute = name == "__get__" and func.__self__.__name__ not in _VIEWS  # type: ignore[attr-defined]
        if is_attribute or name in _ABOUT_THE_SHAPE or (name == "__set__" and args[1] is False):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        # `generate`, checkpoints and models that span devices do these to every mask.
        if args and isinstance(args[0], LazyMask) and args[0].written is None:
            mask = args[0]
            if name in ("contiguous", "detach"):
                return mask
            if name == "to" and not kwargs.get("copy"):
                like = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*args[1:], **kwargs)
                if (like.dtype, like.device) == (mask.dtype, mask.device):
                    return mask
                if like.dtype == mask.dtype:
                    moved = LazyMask.of(mask.request, mask.pattern, like)
                    moved.listed = mask.listed
                    return moved
        args, kwargs = tree_map_only(LazyMask, LazyMask.dense, (args, kwargs))
        return func(*args, **kwargs)
