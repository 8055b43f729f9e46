"""Sends PyTorch's own attention to our kernels. `_torch.switch` has the overrides."""

from __future__ import annotations

import importlib
from typing import Any


def activate() -> Activation:
    """Send PyTorch's attention to our kernels, in all threads, until `deactivate` is called.

    That covers `scaled_dot_product_attention` however it was imported, `nn.MultiheadAttention`,
    `varlen_attn` and `torch.compile`. A call that we cannot run goes to PyTorch's own attention on
    the same device, and `summary` says why. It also works as a context manager:

        with flash_attn_hip.activate():
            model(x)

    Turning the switch on or off makes `torch.compile` compile again.
    """
    return Activation(was_active=not _switch().turn_on())


def deactivate() -> None:
    """Undo `activate`. If the switch is off, this does nothing."""
    _switch().turn_off()


class Activation:
    """Leaves the switch as `activate` found it, at the end of a `with` block."""

    def __init__(self, was_active: bool) -> None:
        self._was_active = was_active

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if not self._was_active:
            deactivate()


def _switch() -> Any:
    """Import it only now, since it imports PyTorch."""
    return importlib.import_module("flash_attn_hip._torch.switch")
