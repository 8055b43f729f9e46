"""Changes to PyTorch that can be undone. Each leaves its undoing on an `ExitStack`."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from ..._imports import once_imported

# In older versions, we can only tell that the compiler has been imported.
_is_dynamo_watching = getattr(
    torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: "torch._dynamo" in sys.modules
)


def replace(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def with_module(undo: ExitStack, name: str, change: Callable[[ExitStack, Any], None]) -> None:
    """Change a module of PyTorch's once it is loaded. Some take seconds, so we load none."""
    later = undo.enter_context(ExitStack())
    undo.callback(once_imported(name, lambda: change(later, sys.modules[name])))


def register(
    undo: ExitStack, operator: Any, kernel: Callable[..., Any], keys: Sequence[str], **options: Any
) -> None:
    """Give one of PyTorch's operators a kernel for each of these keys of the dispatcher."""
    library = torch.library.Library(operator.namespace, "IMPL")
    # The compiler's dispatcher remembers which kernel it has found for a key.
    undo.callback(operator._dispatch_cache.clear)
    undo.callback(library._destroy)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in keys:
            library.impl(operator, hidden_from_dynamo(kernel), key, **options)
    operator._dispatch_cache.clear()


def hidden_from_dynamo(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `torch.compile` from compiling a kernel that the uncompiled part of a function calls."""
    disabled = functools.cache(lambda: torch.compiler.disable(kernel))

    def call(*arguments: Any, **keywords: Any) -> Any:
        # Disabling imports the compiler, which takes seconds, and then slows every call.
        return (disabled() if _is_dynamo_watching() else kernel)(*arguments, **keywords)

    return call
