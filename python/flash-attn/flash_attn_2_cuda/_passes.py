"""Both passes for callers that keep only the rounded output and the LSE between them.

`options` are keyword arguments of `flash_attn_hip.forward`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import flash_attn_hip

# Two LSEs within this share of each other, about eight units in the last place, count as equal.
_LSE_ROUNDING = 2.0**-20


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    options: dict[str, Any],
    mask_size: tuple[int, int] | None,
) -> tuple[Tensor, ...]:
    """Return `S_dmask` too if `mask_size` gives the most queries and keys of a sequence."""
    check_like("out", out, q, (*q.shape[:-1], v.shape[-1]))
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        output = flash_attn_hip.forward(q, k, v, **options)
        rng_state, mask = _without_dropout(q)
        if output.seed is not None:
            rng_state = torch.nn.functional.pad(output.seed, (0, 1))
            if mask_size is not None:
                mask = _dropout_bytes(q, mask_size, output.seed, options)
        return fill(out, output.out), _empty_rows_positive(output.lse), mask, rng_state


def forward_paged(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, options: dict[str, Any]
) -> tuple[Tensor, ...]:
    """Here `options` are those of `flash_attn_varlen_func`."""
    check_like("out", out, q, (*q.shape[:-1], v.shape[-1]))
    with torch.no_grad():
        result, lse = flash_attn_hip.flash_attn_varlen_func(q, k, v, **options, return_lse=True)
        rng_state, mask = _without_dropout(q)
        return fill(out, result), _empty_rows_positive(lse), mask, rng_state


def backward(
    dout: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    out: Tensor,
    lse: Tensor,
    destinations: Sequence[Tensor | None],
    options: dict[str, Any],
    rng_state: Tensor | None,
) -> tuple[Tensor, ...]:
    """Return these keys' share of the gradients, and delta.

    `out` and `lse` may be those of more keys than the call has, as in ring attention. The accurate
    backward pass relies on whole rows, and cannot tell. So the forward pass runs again, which also
    gives back what rounding took from `out` and `lse`.

    If these keys hold the share w of a row's weight, their dS is w * P * (dP - delta), with the P
    of a softmax over them alone. That is their own backward pass for the gradients w * dout on the
    output, and w * (their own delta - delta) on the LSE.
    """
    for name, destination, like in zip(("dq", "dk", "dv"), destinations, inputs, strict=True):
        check_like(name, destination, like, like.shape)
    if options["dropout_p"] != 0:
        if rng_state is None:
            raise invalid("rng_state", "it is None", "pass the one that the forward pass returned")
        options = options | {"seed": rng_state[:1]}
    with torch.no_grad(), torch.autocast(dout.device.type, enabled=False):
        own = flash_attn_hip.forward(*inputs, **options)
        for name, given in (("out", out), ("dout", dout)):
            check_like(name, given, own.out, own.out.shape)
        check_like("softmax_lse", lse, own.lse, own.lse.shape)

        delta = _delta(dout, out)
        is_empty = own.lse == -math.inf
        is_whole = is_empty | ((own.lse - lse).abs() <= _LSE_ROUNDING * own.lse.abs().clamp(min=1))
        share = torch.where(is_whole, 1, (own.lse - lse).exp())
        dlse = torch.where(is_whole, 0, share * (_delta(dout, own.out) - delta))
        own_dout = (dout * share.mT.unsqueeze(-1)).to(dout.dtype)
        gradients = flash_attn_hip.backward(own, own_dout, dlse=dlse)
        return *map(fill, destinations, (gradients.dq, gradients.dk, gradients.dv)), delta


def invalid(argument: str, reason: str, fix: str) -> ValueError:
    return ValueError(f"invalid `{argument}`: {reason}; {fix}")


def check_like(name: str, given: Tensor | None, like: Tensor, shape: Sequence[int]) -> None:
    """`copy_` would broadcast and convert without a word."""
    if given is not None:
        got, wanted = (given.dtype, list(given.shape), given.device), (like.dtype, list(shape))
        if got != (*wanted, like.device):
            fix = "make it {} {} on {}".format(*wanted, like.device)
            raise invalid(name, "it is {} {} on {}".format(*got), fix)


def fill(destination: Tensor | None, result: Tensor) -> Tensor:
    """Give the result, in the caller's tensor if there is one."""
    return result if destination is None else destination.copy_(result)


def _delta(dout: Tensor, out: Tensor) -> Tensor:
    """In the layout of the LSE."""
    return (dout.float() * out).sum(-1).mT.contiguous()


def _empty_rows_positive(lse: Tensor) -> Tensor:
    return lse.masked_fill(lse == -math.inf, math.inf)


def _without_dropout(q: Tensor) -> tuple[Tensor, Tensor]:
    return q.new_zeros(2, dtype=torch.int64), q.new_empty(0, dtype=torch.uint8)


def _dropout_bytes(
    q: Tensor, size: tuple[int, int], seed: Tensor, options: dict[str, Any]
) -> Tensor:
    """Give 0 for a kept weight and 255 for a dropped one, as `flash_attn` does on ROCm."""
    starts = options.get("cu_seqlens_q")
    sequences = len(q) if starts is None else len(starts) - 1
    shape = sequences, q.shape[-2], *size
    kept = flash_attn_hip.dropout_mask(q, shape, options["dropout_p"], seed)
    if starts is not None:
        rows = torch.arange(len(q), device=q.device)
        sequence = torch.bucketize(rows, starts[1:-1], right=True)
        kept = kept[sequence, :, (rows - starts[sequence]).clamp(0, size[0] - 1)].transpose(0, 1)
    return kept.to(torch.uint8) - 1
