"""Turns what would hang the ranks, or mix up their data, into an error on all of them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from .. import _tensors
from .._arguments import require, settings
from .._call import ARRAYS, NATIVE, Call, invalid
from .._shapes import result_shapes
from ._group import Group

_TEXT_BYTES = 4096
# A character takes up to 12 bytes in JSON.
_LONGEST_ERROR = 330
_ERRORS = TypeError, ValueError, RuntimeError
_OPTIONS = "dropout_p", "softmax_scale", "softcap", "causal", "window_size[0]", "window_size[1]"


@contextmanager
def agreement(group: Group, function: str) -> Iterator[dict[str, str]]:
    """Share an error of the block with all ranks, or else compare what each has described."""
    described = {"function": function}
    try:
        yield described
    except Exception as error:
        kind = next((index for index, x in enumerate(_ERRORS) if isinstance(error, x)), -1)
        _gather(group, {"error": [kind, str(error)[:_LONGEST_ERROR]]})
        raise
    everyone = _gather(group, described)
    for rank, theirs in enumerate(everyone):
        if "error" in theirs:
            kind, message = theirs["error"]
            raise _ERRORS[kind](f"on rank {rank}: {message}")
    for rank, theirs in enumerate(everyone):
        for name, first in everyone[0].items():
            if theirs[name] != first:
                reason = f"it is {first} on rank 0, and {theirs[name]} on rank {rank}"
                fix = "make the same call on every rank, with shards from `shard`"
                raise ValueError(invalid(name, reason, fix))


def _gather(group: Group, record: dict[str, Any]) -> list[dict[str, Any]]:
    return [json.loads(x) for x in group.gather_texts(json.dumps(record).encode(), _TEXT_BYTES)]


def check_tensor(name: str, value: object) -> None:
    """Refuse the other arrays, which the rest of the package takes."""
    if not isinstance(value, Tensor):
        raise TypeError(invalid(name, f"it is a {type(value).__name__}", "pass a PyTorch tensor"))


def with_own_memory(name: str, tensor: Tensor) -> Tensor:
    """Resolve a lazy tensor, such as the result of an asynchronous collective."""
    check_tensor(name, tensor)
    tensor = tensor.clone() if _is_wrapper(tensor) else tensor.resolve_neg()
    if _is_wrapper(tensor):
        fix = "pass a plain tensor, such as that of `to_local()`"
        raise TypeError(invalid(name, f"it is a {type(tensor).__name__}", fix))
    return tensor


def _is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def describe(tensor: Tensor | None) -> str:
    """Say all that must be the same on every rank."""
    return (
        "None" if tensor is None else f"{tensor.dtype} {list(tensor.shape)} on {tensor.device.type}"
    )


def agree_on_call(
    group: Group,
    function: str,
    arrays: tuple[Any, Any, Any, Any, Any],
    options: tuple[float, float | None, float, bool, tuple[int, int]],
) -> Call:
    """Check `q`, `k`, `v`, the sinks and the slopes on all ranks, and apply autocast."""
    with agreement(group, function) as described:
        names = "q", "k", "v", "sinks", "alibi_slopes"
        require(names, arrays[:3])
        given = [(name, x) for name, x in zip(names, arrays, strict=True) if x is not None]
        present: dict[str, Any] = {name: with_own_memory(name, x) for name, x in given}
        for name, tensor in present.items():
            group.check_carries(name, tensor)
            if tensor.is_floating_point() and tensor.element_size() == 1:
                fix = "convert it to float16, bfloat16 or float32"
                raise TypeError(invalid(name, f"it is {tensor.dtype}", fix))
        q, k, v = (present[name] for name in "qkv")
        result_shapes("qkv", (q.shape, k.shape, v.shape), is_packed=False)
        blank = Call._make([None] * ARRAYS + [*settings(*options, "bottom_right")])
        call = _tensors.prepare(blank._replace(**present))
        # Without queries a call does no work, but makes every check and follows autocast.
        trial = _tensors.output(call._replace(q=q[:, :0]))
        call = call._replace(q=q.to(trial.dtype), k=k.to(trial.dtype), v=v.to(trial.dtype))

        described |= {name: describe(getattr(call, name)) for name in names}
        described |= zip(_OPTIONS, map(str, call[ARRAYS:NATIVE]), strict=False)
        # A rank that left out the backward pass would leave the others waiting in theirs.
        described["requires_grad"] = str(trial.requires_grad)
    return call
