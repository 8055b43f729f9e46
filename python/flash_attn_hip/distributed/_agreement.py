"""Turns what would hang the ranks, or mix up their data, into an error on all of them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from .._arguments import invalid, require
from .._call import ARRAYS, Call, make_call
from .._shapes import result_shapes
from .._torch import backend
from ._group import Group

_TEXT_BYTES = 4096
# A character takes up to 12 bytes in JSON.
_LONGEST_ERROR = 330
_ERRORS = TypeError, ValueError, RuntimeError
# The settings of a `Call` that users know by another name.
_PUBLIC_NAMES = {
    "scale": "softmax_scale",
    "window_left": "window_size[0]",
    "window_right": "window_size[1]",
}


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


def agree_on_call(group: Group, function: str, arrays: dict[str, Any], **settings: Any) -> Call:
    """Check the arguments of `make_call` on all ranks, and apply autocast."""
    with agreement(group, function) as described:
        require("qkv", [arrays[name] for name in "qkv"])
        given = [(name, x) for name, x in arrays.items() if x is not None]
        present: dict[str, Any] = {name: with_own_memory(name, x) for name, x in given}
        for name, tensor in present.items():
            group.check_carries(name, tensor)
            if tensor.is_floating_point() and tensor.element_size() == 1:
                fix = "convert it to float16, bfloat16 or float32"
                raise TypeError(invalid(name, f"it is {tensor.dtype}", fix))
        q, k, v = (present[name] for name in "qkv")
        result_shapes("qkv", (q.shape, k.shape, v.shape), is_packed=False)
        call = backend.prepare(make_call(**present, **settings))
        # Without queries a call does no work, but makes every check and follows autocast.
        trial = backend.output(call._replace(q=q[:, :0]))
        call = call._replace(q=q.to(trial.dtype), k=k.to(trial.dtype), v=v.to(trial.dtype))

        described |= {name: describe(getattr(call, name)) for name in arrays}
        for name in Call._fields[ARRAYS:]:
            described[_PUBLIC_NAMES.get(name, name)] = str(getattr(call, name))
        # A rank that left out the backward pass would leave the others waiting in theirs.
        described["requires_grad"] = str(trial.requires_grad)
    return call
