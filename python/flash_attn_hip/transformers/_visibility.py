"""Which keys the queries of one call see, from its mask and its arguments."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._block_lists import BlockLists
from . import _packing, _sparse
from ._layers import extends_transformers
from ._masks import LazyMask, needs_finite_values, was_skipped, write_out
from ._packing import Packing
from ._patterns import Pattern, real_keys_of


class Visibility(NamedTuple):
    """All of these apply at once. A packing never comes with any of the last three."""

    pattern: Pattern
    packing: Packing | None = None
    # Both broadcast to `(batch, heads, queries, keys)`. One is boolean, the other joins the scores.
    allowed: Tensor | None = None
    added: Tensor | None = None
    lists: BlockLists | None = None


def visibility(
    layer: torch.nn.Module, mask: Tensor | None, q: Tensor, k: Tensor, arguments: dict[str, Any]
) -> Visibility:
    """Read a call, whose `q` and `k` are `(batch, seq, heads, dim)`."""
    if _packing.is_in_a_graph(q) and not (_reads_text(layer) or getattr(layer, "is_causal", False)):
        arguments = _packing.void_unless_they_fit(arguments, q)
    if isinstance(selection := arguments.get("block_indices"), _sparse.Selection):
        return _selected(selection, q, k, arguments)
    if mask is None:
        return _unpadded(layer, _without_a_mask(layer, arguments), q, k, arguments)
    if not isinstance(mask, LazyMask):
        return _written(layer, mask, q, k, arguments)
    if not mask.is_unchanged() or mask.shape != (q.shape[0], 1, q.shape[1], k.shape[1]):
        return _written(layer, mask.dense(), q, k, arguments)

    seen = _described(layer, mask, q, k, arguments)
    together = None if seen.packing else _packing.among_padding(arguments, q, k, mask.request)
    if together is None:
        return seen
    return seen._replace(allowed=together if seen.allowed is None else seen.allowed & together)


def _reads_text(layer: torch.nn.Module) -> bool:
    return hasattr(getattr(layer, "config", None), "vocab_size")


def _described(
    layer: torch.nn.Module, mask: LazyMask, q: Tensor, k: Tensor, arguments: dict[str, Any]
) -> Visibility:
    """Read a mask that is still what its request says."""
    pattern = mask.pattern
    if pattern is None:
        return _undescribed(mask, q, k, arguments)
    if pattern.real_keys is not None:
        return _padded(pattern, pattern.real_keys.to(q.device), mask.dtype, arguments)
    if pattern.used_keys is not None:
        return Visibility(pattern._replace(used_keys=pattern.used_keys.to(q.device)))
    return _unpadded(layer, pattern, q, k, arguments)


def _without_a_mask(layer: torch.nn.Module, arguments: dict[str, Any]) -> Pattern:
    """Eager attention then sees every key, and the library's `is_causal` flags are often wrong.

    Only a layer from elsewhere, whose model never asked for a mask, is taken at its flags, with the
    defaults of `sdpa`.
    """
    if extends_transformers(type(layer)) or (
        hasattr(layer, "config") and was_skipped(layer.config)
    ):
        return Pattern()
    causal, window = arguments.get("is_causal"), arguments.get("sliding_window")
    if not isinstance(window, (tuple, list)):
        window = (-1, -1) if window is None else (window - 1, window - 1)
    return Pattern(getattr(layer, "is_causal", True) if causal is None else causal, *window)


def _written(
    layer: torch.nn.Module, mask: Tensor, q: Tensor, k: Tensor, arguments: dict[str, Any]
) -> Visibility:
    """Obey a mask that the model or its caller made."""
    if mask.ndim == 2 and not (mask.is_floating_point() and extends_transformers(type(layer))):
        # The padding, as a tokenizer gives it.
        return Visibility(_without_a_mask(layer, arguments), allowed=(mask != 0)[:, None, None])
    mask = mask[..., : k.shape[1]]
    # Such a mask may mean to join sequences whose positions restart, so only lengths part them.
    packing = _packing.by_lengths(arguments, q, k)
    # The layer's flag only tells self-attention from cross-attention, and so whether to look.
    is_decoder = getattr(layer, "is_causal", False) and not torch.compiler.is_compiling()
    if packing is None and is_decoder and _packing.has_several_lengths(arguments):
        visible = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / 2
        _packing.check_apart(arguments, q, visible)
    together = None if packing is None else _packing.same_sequence(packing, q, k)
    if mask.dtype == torch.bool:
        return Visibility(Pattern(), allowed=mask if together is None else mask & together)
    return Visibility(Pattern(), allowed=together, added=mask)


def _undescribed(mask: LazyMask, q: Tensor, k: Tensor, arguments: dict[str, Any]) -> Visibility:
    """List or write out a mask for which the kernels have no options, and add the packing."""
    is_padded = real_keys_of(mask.request) is not None
    packing = None if is_padded else _packing.find(arguments, q, k, Pattern())
    may_list = _sparse.suit(q) and not needs_finite_values(mask.request)
    if may_list and (lists := _sparse.of_mask(mask, packing, q, k)) is not None:
        return Visibility(Pattern(), lists=lists)
    if packing is None:
        return Visibility(Pattern(), added=mask.dense())
    request = _packing.with_own_chunks(packing, mask.request, q)
    added = mask.dense() if request is mask.request else write_out(request).to(q.device)
    return Visibility(Pattern(), allowed=_packing.same_sequence(packing, q, k), added=added)


def _selected(
    selection: _sparse.Selection, q: Tensor, k: Tensor, arguments: dict[str, Any]
) -> Visibility:
    """List a layer's own choice of keys, which has the causal mask and the padding in it."""
    packing = _packing.by_lengths(arguments, q, k)
    if packing is None and _packing.has_several_lengths(arguments):
        _packing.refuse("cu_seq_lens_q", "mask")
    return Visibility(Pattern(), lists=_sparse.of_selection(selection, packing, q, k))


def _padded(
    pattern: Pattern, real_keys: Tensor, dtype: torch.dtype, arguments: dict[str, Any]
) -> Visibility:
    allowed = real_keys[:, None, None]
    if pattern.has_diagonal or arguments.get("position_bias") is not None:
        used_keys = None if pattern.used_keys is None else pattern.used_keys.to(allowed.device)
        return Visibility(pattern._replace(used_keys=used_keys), allowed=allowed)
    # Real queries may attend to a sequence that is all padding, such as an empty prompt. Eager's
    # finite mask then weighs all keys alike, where a boolean one would give zeros.
    added = torch.zeros_like(allowed, dtype=dtype).masked_fill(~allowed, torch.finfo(dtype).min)
    return Visibility(pattern, added=added)


def _unpadded(
    layer: torch.nn.Module, pattern: Pattern, q: Tensor, k: Tensor, arguments: dict[str, Any]
) -> Visibility:
    """Add the packing to the pattern of a batch without padding."""
    packing = _packing.find(arguments, q, k, pattern)
    # If the lengths count other tokens, only a tower or a cross-attention may go on without them.
    needs_them = pattern.causal or (_reads_text(layer) and q.shape[1] == k.shape[1])
    if packing is None and needs_them and _packing.has_several_lengths(arguments):
        packing = _packing.before_padding(arguments, q, k)
    if packing is None or arguments.get("position_bias") is None:
        return Visibility(pattern, packing)
    # The bias spans the whole row. A model that put the packing in its mask made it for that.
    if pattern.starts is None and not torch.compiler.is_compiling():
        name = "position_ids" if arguments.get("cu_seq_lens_q") is None else "cu_seq_lens_q"
        _packing.refuse(name, "bias")
    return Visibility(pattern, allowed=_packing.same_sequence(packing, q, k))
