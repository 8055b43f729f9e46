from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, final

__version__: str

# PyTorch's thread count, its current stream, and its allocator of workspaces.
_Queue: TypeAlias = tuple[int | None, int | None, Callable[[int], object] | None]
# The two halves of a `Call`.
_Arrays: TypeAlias = tuple[object, ...]
_Settings: TypeAlias = tuple[object, ...]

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
def forward(arrays: _Arrays, settings: _Settings, results: _Arrays, queue: _Queue) -> None: ...
def backward(
    arrays: _Arrays, settings: _Settings, saved: _Arrays, gradients: Sequence[object], queue: _Queue
) -> None: ...
def merge(
    arrays: _Arrays, settings: _Settings, parts: Sequence[_Arrays], results: _Arrays, queue: _Queue
) -> None: ...
def query_phase(
    arrays: _Arrays, settings: _Settings, saved: _Arrays, results: _Arrays, queue: _Queue
) -> None: ...
def key_value_phase(
    arrays: _Arrays, settings: _Settings, saved: _Arrays, results: _Arrays, queue: _Queue
) -> None: ...
def infer(
    arrays: _Arrays,
    settings: _Settings,
    more: tuple[_Arrays, _Arrays, _Settings],
    results: _Arrays,
    queue: _Queue,
) -> None: ...
def dropout_mask(
    dropout_p: float, seed: object, cu_seqlens_q: object, mask: object, queue: _Queue
) -> None: ...
def command(words: Sequence[str]) -> int: ...
