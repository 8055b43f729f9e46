"""The rules of `torch.vmap` for both passes, which importing this registers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._call import Call
from . import operators

# The arguments whose first axis is the batch.
_PER_SEQUENCE = {
    *("q", "k", "v", "seqused_q", "seqused_k"),
    *("out", "state", "dout", "dlse", "residual"),
}
# These have that axis too, but may broadcast along it or leave it out.
_PER_SCORE = {"bias", "mask"}


def _map(operator: Any, info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
    """Make one call with a larger batch if that gives the same, or else one for each entry."""
    names = [argument.name for argument in operator._schema.arguments]
    given = dict(zip(names, arguments, strict=False))
    mapped = {
        name: given[name].movedim(axis, 0)
        for name, axis in zip(names, axes, strict=False)
        if axis is not None
    }
    if _can_fold(given, mapped):
        results = _folded(operator, given, mapped, info.batch_size)
    else:
        entries = ({name: x[n] for name, x in mapped.items()} for n in range(info.batch_size))
        each = [operator(*(given | entry).values()) for entry in entries]
        results = [torch.stack(parts) for parts in zip(*each, strict=True)]
    return results if operator is operators.backward else tuple(results), 0


def _can_fold(given: dict[str, Any], mapped: dict[str, Tensor]) -> bool:
    call = Call(*[given[name] for name in Call._fields])
    # The gradients of a bias and of sinks would be summed over the entries, and the mask of dropout
    # depends on a sequence's place in the batch.
    keeps_entries_apart = not given.get("with_dbias") and call.sinks is None and call.seed is None
    others = call.cu_seqlens_q, call.alibi_slopes, call.block_offsets
    has_only_known_axes = all(x is None for x in others)
    has_axes = all(x.ndim > 1 for name, x in mapped.items() if name in _PER_SEQUENCE)
    return keeps_entries_apart and has_only_known_axes and has_axes


def _folded(
    operator: Any, given: dict[str, Any], mapped: dict[str, Tensor], entries: int
) -> list[Tensor]:
    def with_entries(name: str) -> Tensor:
        return mapped[name] if name in mapped else given[name].expand(entries, *given[name].shape)

    batch, arguments = with_entries("q").shape[1], dict(given)
    for name, value in given.items():
        if value is None:
            continue
        if name in _PER_SEQUENCE:
            arguments[name] = with_entries(name).flatten(0, 1)
        elif name in _PER_SCORE and (name in mapped or (value.ndim == 4 and value.shape[0] != 1)):
            scores = with_entries(name)
            scores = scores.reshape(entries, *[1] * (5 - scores.ndim), *scores.shape[1:])
            arguments[name] = scores.expand(entries, batch, -1, -1, -1).flatten(0, 1)
    return [x.unflatten(0, (entries, batch)) for x in operator(*arguments.values())]


# It came with PyTorch 2.5.
if hasattr(torch.library, "register_vmap"):
    for _name in ("forward", "forward_only", "backward"):
        _operator = getattr(operators, _name)
        torch.library.register_vmap(_operator, partial(_map, _operator), lib=operators.library)
