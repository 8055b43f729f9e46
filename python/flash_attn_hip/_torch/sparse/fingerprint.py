"""Tells whether anything that a function reads has changed.

A decoding loop may keep one `BlockMask`, and advance an offset that its `mask_mod` has captured.
PyTorch evaluates the function in every call, so results that we keep must notice that.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

# Attributes can make new objects without end, as the `parent` of a path does.
_DEEPEST = 16


class Fingerprint:
    """The numbers, tensors and code that can be reached from some values, as they were.

    It follows closures, defaults and containers, and those globals and attributes that the code
    names. It does not see a write through `.data` or NumPy.
    """

    def __init__(self, *roots: Any) -> None:
        self._leaves = [(x, _state_of(x)) for x in _leaves(roots)]

    def matches(self, *roots: Any) -> bool:
        """Whether these values lead to the same."""
        leaves = list(_leaves(roots))
        return len(leaves) == len(self._leaves) and all(map(_is_unchanged, leaves, self._leaves))


def _state_of(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return None
    # Inference mode does not count a tensor's changes.
    return leaf.clone() if leaf.is_inference() else leaf._version


def _is_unchanged(leaf: Any, earlier: tuple[Any, Any]) -> bool:
    old, state = earlier
    if isinstance(leaf, Tensor) or isinstance(old, Tensor):
        return leaf is old and (
            torch.equal(leaf, state) if leaf.is_inference() else leaf._version == state
        )
    return bool(leaf == old)


def _leaves(value: Any, names: tuple[str, ...] = (), path: tuple[Any, ...] = ()) -> Iterator[Any]:
    """`names` are those that the nearest function uses. `path` has what led to `value`."""
    if value is None or isinstance(value, (Tensor, Number, str, CodeType)):
        yield value
        return
    code = getattr(value.func if isinstance(value, partial) else value, "__code__", None)
    names = tuple(_names_in(code)) if isinstance(code, CodeType) else names
    # Each method of an object may name other attributes of it.
    if len(path) < _DEEPEST and (id(value), names) not in path:
        for part in _parts(value, names):
            yield from _leaves(part, names, (*path, (id(value), names)))


def _parts(value: Any, names: tuple[str, ...]) -> Iterable[Any]:
    if isinstance(value, FunctionType):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        known = [value.__globals__[name] for name in names if name in value.__globals__]
        return value.__code__, value.__defaults__, value.__kwdefaults__, *captured, *known
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, ModuleType) and value.__name__.partition(".")[0] == "torch":
        return ()
    call = getattr(value, "forward" if isinstance(value, torch.nn.Module) else "__call__", None)
    attributes = [getattr(value, name, None) for name in names]
    return [*attributes, call] if isinstance(call, MethodType) else attributes


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
