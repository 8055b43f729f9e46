"""What a layer's code says about its attention. `transformers` declares none of this."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel

_EAGER = re.compile("eager|attention_forward")


def is_from_transformers(cls: type) -> bool:
    """Whether a class belongs to one of the library's own models."""
    return cls.__module__.startswith("transformers.models.")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def extends_transformers(layer: type) -> bool:
    """Whether a layer is one of the library's, or a subclass of one."""
    return any(is_from_transformers(base) for base in layer.__mro__)


@functools.cache
def calls_the_interface(layer: type) -> bool:
    """Whether a layer takes its attention from `AttentionInterface`, as it must to reach us."""
    if any("ALL_ATTENTION_FUNCTIONS" in code.co_names for code in _methods(layer)):
        return True
    # Code from elsewhere may do so in a helper, or under another name.
    return not is_from_transformers(layer) and any(
        isinstance(value, AttentionInterface) for value in _globals(layer).values()
    )


def is_attention(layer: type) -> bool:
    """Whether a layer is named as attention of any kind."""
    return "Attention" in layer.__name__


def class_tables(cls: type) -> list[dict[str, Any]]:
    """Find the tables beside a class from which older models pick a layer for each setting."""
    tables = [x for name, x in _globals(cls).items() if name.endswith("ATTENTION_CLASSES")]
    return [table for table in tables if isinstance(table, dict) and "eager" in table]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def only_passes_through(layer: type, argument: str) -> bool:
    """Whether neither a layer nor its eager attention knows an argument by name.

    Models hand every keyword of their `forward` down to attention, such as a trainer's
    `num_items_in_batch`. One that no code names cannot change the result.
    """
    return calls_the_interface(layer) and argument not in _known_names(layer)


@functools.cache
def _known_names(layer: type) -> frozenset[str]:
    beside = [item for base in _bases(layer) for item in _globals(base).items()]
    functions = list(_code_of(value for name, value in beside if _EAGER.search(name)))
    names = {name for code in functions for name in code.co_varnames}
    # The keywords of a call, and the keys of `kwargs`, are among a function's constants.
    for code in (*functions, *_methods(layer)):
        for constant in code.co_consts:
            parts = constant if isinstance(constant, tuple) else (constant,)
            names.update(part for part in parts if isinstance(part, str))
    return frozenset(names)


def _bases(layer: type) -> list[type]:
    return [base for base in layer.__mro__ if base not in PreTrainedModel.__mro__]


def _globals(cls: type) -> dict[str, Any]:
    return getattr(sys.modules.get(cls.__module__), "__dict__", {})


def _methods(layer: type) -> Iterator[CodeType]:
    return _code_of(value for base in _bases(layer) for value in vars(base).values())


def _code_of(values: Iterable[Any]) -> Iterator[CodeType]:
    """Give the code of the functions among `values`, without their decorators."""
    for value in values:
        if inspect.isfunction(value) and inspect.isfunction(function := inspect.unwrap(value)):
            yield function.__code__
