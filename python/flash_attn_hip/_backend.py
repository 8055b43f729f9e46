"""Chooses the backend that runs a call, by the library of its arrays."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, Protocol

from ._call import Caches, Call, Inference, Shape


class Backend(Protocol):
    """What `_torch.backend` does for PyTorch, and `_arrays` for all other arrays."""

    def prepare(self, call: Call) -> Call:
        """Check the types of the arrays, and make or draw the seed."""

    def forward(self, call: Call) -> tuple[Any, Any, Any]:
        """Return the output, the LSE and the softmax state."""

    def forward_saving(self, call: Call) -> tuple[Any, Any, Any, Any]:
        """Return those, and the residual if `backward` would use one."""

    def output(self, call: Call) -> Any:
        """Prepare the call, and return only the output."""

    def output_and_lse(self, call: Call) -> tuple[Any, Any]:
        """Return those two. Without a state to save, few queries get the decode kernels."""

    def infer(self, caches: Caches, extras: Inference, call: Call) -> tuple[Any, Any]:
        """Return the output and the LSE of a call that has no gradients."""

    def infer_output(self, caches: Caches, extras: Inference, call: Call) -> Any:
        """Prepare such a call, and return only the output."""

    def backward(self, call: Call, saved: tuple[Any, ...], with_dbias: bool) -> Sequence[Any]:
        """From `(out, state, dout, dlse, residual)`, return each input's gradient or None."""

    def dropout_mask(self, like: Any, shape: Shape, dropout_p: float, seed: Any) -> Any:
        """Return a boolean array that is true where a weight is kept."""

    def dropout_bytes(self, call: Call, shape: Shape) -> Any:
        """Return the same for a call, as uint8. If that is packed, `shape` has no batch axis."""

    def namespace(self, array: Any) -> Any:
        """Return the module with functions such as `where` for this array."""

    def entries(self, indices: Any) -> list[int] | None:
        """Return the values of an array, if they are at hand without waiting."""


def backend_for(array: object) -> Backend:
    """Import only what this array needs."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        import flash_attn_hip._torch.backend as tensors

        return tensors
    import flash_attn_hip._arrays as arrays

    return arrays
