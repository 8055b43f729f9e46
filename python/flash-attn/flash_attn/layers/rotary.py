"""The rotary embedding as functions with gradients, and as a module.

`flash_attn.ops.triton.rotary.apply_rotary` describes the arguments. A name that ends in an
underscore changes its input.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..ops.triton.rotary import apply_rotary, overwrite, turn


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turn every pair by a right angle."""
    ones = x.new_ones(1, x.shape[-1] // 2)
    return turn(x, ones * 0, ones, interleaved).reshape(x.shape)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Here `cos` and `sin` are `(seq, pairs)` or `(batch, seq, pairs)`."""
    return turn(x.to(torch.promote_types(x.dtype, cos.dtype)), cos, sin, interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turn queries or keys."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turn the queries and keys of `(batch, seq, 3, heads, dim)`.

    With `num_heads_q`, it may be `(batch, seq, heads, dim)`: the query heads, then the key heads,
    and then as many value heads.
    """
    heads = qkv.flatten(2, -2)
    query_heads = qkv.shape[3] if qkv.ndim == 5 and qkv.shape[2] == 3 else num_heads_q or 0
    key_heads, odd = divmod(heads.shape[2] - query_heads, 2)
    if query_heads == 0 or key_heads <= 0 or odd:
        fix = (
            "make it (batch, seq, 3, heads, dim), or (batch, seq, num_heads_q + 2 * kv_heads, dim)"
        )
        raise ValueError(f"invalid `qkv`: its shape is {list(qkv.shape)}; {fix}")
    q, k, v = heads.split([query_heads, key_heads, key_heads], 2)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary(q, cos, sin, seqlen_offsets, interleaved=interleaved)
    k = apply_rotary(k, cos_k, sin_k, seqlen_offsets, interleaved=interleaved)
    return overwrite(qkv, torch.cat([q, k, v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Turn the keys of `(batch, seq, 2, heads, dim)`."""
    if kv.ndim != 5 or kv.shape[2] != 2:
        fix = "make it (batch, seq, 2, heads, dim)"
        raise ValueError(f"invalid `kv`: its shape is {list(kv.shape)}; {fix}")
    k = apply_rotary(kv[:, :, 0], cos, sin, seqlen_offsets, interleaved=interleaved)
    return overwrite(kv, torch.stack([k, kv[:, :, 1]], 2))


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables of the angles, and turns pair `i` by `position * base ** (-2 * i / dim)`.

    With `scale_base`, it is xPos (Sun et al., 2022): queries shrink with their position and keys
    grow, so that a score decays with the distance. The private names are those that subclasses use.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        if not pos_idx_in_fp32:
            fix = "leave it out; 16 bits cannot tell neighbouring positions apart"
            raise ValueError(f"invalid `pos_idx_in_fp32`: it is False; {fix}")
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        decay = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return (self.base ** self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        table = self._cos_cached
        fits = table is not None and (table.device, table.dtype) == (device, dtype)
        # Autograd cannot save a table that was made in inference mode.
        may_be_saved = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if fits and seqlen <= self._seq_len_cached and not (may_be_saved and table.is_inference()):
            return
        self._seq_len_cached = seqlen
        positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
        # Converting the model to 16 bits has rounded the buffer.
        is_exact = self.inv_freq.dtype == torch.float32
        frequencies = self.inv_freq if is_exact else self._compute_inv_freq(device)
        angles = positions * frequencies.to(positions.device)
        tables = torch.stack([angles.cos(), angles.sin()])
        if self.scale is not None and self.scale_base is not None:
            # Measured from the middle, so that neither factor grows needlessly large.
            decay = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / decay).to(dtype)
            tables = tables * decay
        self._cos_cached, self._sin_cached = tables.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Turn `qkv` in place. With `kv`, `qkv` holds only the queries, and both are returned.

        `max_seqlen` is the length of the tables, which offsets in a tensor do not reveal.
        """
        if max_seqlen is None and isinstance(seqlen_offset, int):
            max_seqlen = seqlen_offset + qkv.shape[1]
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("invalid `max_seqlen`: it is None; pass it with offsets in a tensor")
        of_queries = self._cos_cached, self._sin_cached
        of_keys = of_queries if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *of_queries, *of_keys, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, *of_queries, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_keys, self.interleaved, seqlen_offset)
