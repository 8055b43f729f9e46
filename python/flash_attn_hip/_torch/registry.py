"""Our entry in PyTorch's list of flash attention implementations, which importing this adds."""

from __future__ import annotations

import importlib
from typing import Any

import torch

NAME = "flash_attn_hip"
# Older versions have no such list.
attention: Any = getattr(torch.nn, "attention", None)
EXISTS = hasattr(attention, "restore_flash_attention_impl")


def _install() -> Any:
    return importlib.import_module("flash_attn_hip._torch.switch").Overrides()


if EXISTS:
    attention.register_flash_attention_impl(NAME, register_fn=_install)
