"""The options that hold for the whole process, so that they reach calls inside libraries too."""

from __future__ import annotations

from . import _native
from ._arguments import count, invalid


def set_workspace_limit(limit: int | None) -> None:
    """Lower the bytes of GPU memory that a backward pass may take beyond what is linear.

    The limit is 1 GiB or a 64th of the GPU's memory, whichever is less, and None restores that. It
    holds for the whole process. With less, the pass is slower, and 0 keeps its memory linear.
    """
    fix = "pass a number of bytes, or None"
    _native.set_workspace_limit(None if limit is None else min(count("limit", limit, fix), 2**62))


def set_batch_invariant(is_invariant: bool) -> None:
    """Give each sequence the same bits in any batch, in both passes, for the whole process.

    Otherwise kernels and the splits of sums follow the size of the whole call, which is faster and
    can change the last bits. Set it before you compile a model or capture a graph.
    """
    if not isinstance(is_invariant, bool):
        raise TypeError(invalid("is_invariant", f"it is {is_invariant!r}", "pass True or False"))
    _native.set_batch_invariant(is_invariant)
