"""Puts our attention in the place of PyTorch's, and takes it out again."""

from __future__ import annotations

import sys
import threading
from contextlib import ExitStack
from typing import Any

import torch

from ..._call import Call, schema
from ..._native import __version__
from .. import changed_output, registry, second_derivative
from . import multihead, sdpa, varlen
from .overriding import replace

_lock = threading.RLock()
_overrides: Overrides | None = None
# The entry of PyTorch's list that we have displaced.
_displaced: str | None = None


def turn_on() -> bool:
    """Return whether the switch was off."""
    global _displaced
    with _lock:
        if _overrides is not None:
            return False
        if registry.EXISTS:
            _displaced = registry.attention.current_flash_attention_impl()
            registry.attention.activate_flash_attention_impl(registry.NAME)
        else:
            Overrides()
        return True


def turn_off() -> None:
    """Go back to what ran before `turn_on`."""
    with _lock:
        if _overrides is None:
            return
        if not registry.EXISTS:
            _overrides.remove()
        elif _displaced is None:
            registry.attention.restore_flash_attention_impl()
        else:
            registry.attention.activate_flash_attention_impl(_displaced)


class Overrides:
    """They hold from the making of this object to `remove`, which PyTorch's list may call too."""

    def __init__(self) -> None:
        global _overrides
        with ExitStack() as undo:
            for part in (sdpa, multihead, varlen):
                part.override(undo)
            # PyTorch's unfused attention allows both, and programs do not know when they run on it.
            for leniency in (changed_output, second_derivative):
                replace(undo, leniency, "is_on", True)
            _tag_compiled_code(undo)
            self._undo = undo.pop_all()
        _overrides = self
        _forget_compiled_code()

    def remove(self) -> None:
        global _overrides, _displaced
        self._undo.close()
        _overrides = _displaced = None
        _forget_compiled_code()


def _tag_compiled_code(undo: ExitStack) -> None:
    """Keep code with our kernels apart in the compiler's cache on disk.

    Its key is a graph that names only PyTorch's attention. So a later run would get this run's
    choice, and fail if it has not imported us, or has another release of our operators.
    """
    config: Any = getattr(torch.compiler, "config", None)
    if hasattr(config, "cache_key_tag"):
        tag = f"{config.cache_key_tag}+{registry.NAME} {__version__} ({schema(Call)})"
        replace(undo, config, "cache_key_tag", tag)


def _forget_compiled_code() -> None:
    """No guard of the compiler's notices that an operator has changed."""
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo is not None:
        dynamo.reset_code_caches()
