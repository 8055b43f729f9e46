from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, final

from ._call import Call, Inference, Latent

__version__: str
MAX_AXIS: int
MAX_GPU_HEAD_DIM: int
MAX_HEAD_DIM: int
MAX_LATENT_DIM: int
MAX_ROWS: int
SMALL: int

# PyTorch's thread count, its current stream, and its allocator of workspaces.
_Queue: TypeAlias = tuple[int | None, int | None, Callable[[int], object] | None]
_Arrays: TypeAlias = tuple[object, ...]

@final
class DeviceArray:
    """A result on any device, which every library's `from_dlpack` takes without a copy."""

    @staticmethod
    def _zeros(shape: Sequence[int], dtype: str, device: str) -> DeviceArray: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...

def describe(name: str, array: object) -> tuple[tuple[int, ...], str, str]: ...
def forward(call: Call, results: _Arrays, queue: _Queue, residual: object = None) -> None: ...
def eager_output(
    call: Call,
    by_heads: bool,
    export: object,
    queue: _Queue,
    inference: tuple[Inference, _Arrays] | None = None,
) -> Any: ...
def backward(
    call: Call, saved: _Arrays, gradients: Sequence[object], queue: _Queue, residual: object = None
) -> None: ...
def refusal(device: str, dtype: str, head_dim: int, value_dim: int) -> str | None: ...
def wants_residual(outline: object) -> bool: ...
def set_workspace_limit(bytes: int | None) -> None: ...
def set_batch_invariant(is_invariant: bool) -> None: ...
def merge(call: Call, parts: Sequence[_Arrays], results: _Arrays, queue: _Queue) -> None: ...
def query_phase(call: Call, saved: _Arrays, results: _Arrays, queue: _Queue) -> None: ...
def key_value_phase(call: Call, saved: _Arrays, results: _Arrays, queue: _Queue) -> None: ...
def infer(
    call: Call,
    extras: Inference,
    caches: _Arrays,
    results: _Arrays,
    queue: _Queue,
) -> None: ...
def latent(call: Latent, results: _Arrays, queue: _Queue) -> None: ...
def dropout_mask(
    dropout_p: float, seed: object, cu_seqlens_q: object, mask: object, queue: _Queue
) -> None: ...
def command(words: Sequence[str]) -> int: ...
