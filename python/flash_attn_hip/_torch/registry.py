"""Our entry in PyTorch's list of flash attention implementations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

NAME = "flash_attn_hip"
# Older versions have no such list.
attention: Any = getattr(torch.nn, "attention", None)
EXISTS = hasattr(attention, "restore_flash_attention_impl")


def add_entry(install: Callable[[], object]) -> None:
    """PyTorch calls `install` to activate the entry, and the result's `remove` to undo that."""
    if EXISTS:
        attention.register_flash_attention_impl(NAME, register_fn=install)
