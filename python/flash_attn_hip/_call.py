"""One call, as every function hands it to a backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Call(NamedTuple):
    """The arguments of the operators. `python/src/call.rs` reads them in this order.

    Without `v`, `k` is a stack of keys and values. Without `k` too, `q` is a stack of all three.
    """

    q: Any
    k: Any
    v: Any
    bias: Any
    sinks: Any
    mask: Any
    alibi_slopes: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    seqused_q: Any
    seqused_k: Any
    seed: Any
    dropout_p: float
    scale: float | None
    softcap: float
    causal: bool
    window_left: int
    window_right: int
    top_left: bool
    # Whether results lie in memory as (batch, heads, seq, dim).
    heads_first: bool


# The first fields have gradients, the next ones are also arrays, and the kernels take the next too.
DIFFERENTIABLE, ARRAYS, NATIVE = 5, 12, 19
BIAS = Call._fields.index("bias")


class Inference(NamedTuple):
    """What a call without gradients adds to a `Call`. `python/src/inference.rs` reads it."""

    cache_seqlens: Any = None
    cache_batch_idx: Any = None
    cache_leftpad: Any = None
    block_table: Any = None
    rotary_cos: Any = None
    rotary_sin: Any = None
    q_descale: Any = None
    k_descale: Any = None
    v_descale: Any = None
    # Whether there is a cache: the one that is appended to, or else `k` and `v` themselves.
    is_cached: bool = False
    # In place of `cache_seqlens`.
    length: int | None = None
    rotary_interleaved: bool = True
    num_splits: int = 0


INFERENCE_ARRAYS = 9
CACHED_NAMES = "q", "k_cache", "v_cache"
# The caches of the keys and the values, if a call appends to them.
Caches = tuple[Any, ...]


def invalid(argument: str, reason: str, fix: str) -> str:
    """Word an error as the Rust library does."""
    return f"invalid `{argument}`: {reason}; {fix}"


def reworded(error: Exception, names: Mapping[str, str], about_axes: str) -> Exception:
    """Suit an error of `flash_attn_func` to a function with other names and axes."""
    message = str(error)
    for theirs, ours in names.items():
        message = message.replace(f"`{theirs}`", f"`{ours}`")
    return type(error)(message + (f" ({about_axes})" if "(batch, " in message else ""))


def input_names(call: Sequence[Any]) -> tuple[str, ...]:
    """Name those of `q`, `k` and `v` that a call has."""
    return ("qkv",) if call[1] is None else ("q", "kv") if call[2] is None else ("q", "k", "v")
