"""The derivative of the backward pass, from PyTorch's plain operations.

It takes memory for every pair of a query and a key, so only the switch turns it on. PyTorch's own
attention has a second derivative wherever it is unfused, and programs rely on that unknowingly.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._call import ARRAYS, BIAS, Call
from . import operators

is_on = False


def exists_for(call: Call) -> bool:
    """Whether it is on, and the call has only the options of `scaled_dot_product_attention`."""
    if not is_on or call.v is None:
        return False
    arrays = call.sinks, call.alibi_slopes, call.cu_seqlens_q, call.seqused_q, call.seqused_k
    settings = call.softcap, call.window_left, call.window_right, call.block_size
    return all(x is None for x in arrays) and settings == (0, -1, -1, 0)


class DifferentiableBackward(torch.autograd.Function):
    """Takes the arguments of the operator `backward`, where `dlse` is None."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return tuple(operators.backward(*arguments))

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        _, _, dout, _, context.with_dbias, *call, _ = inputs
        context.save_for_backward(dout, *call[:ARRAYS])
        context.settings = call[ARRAYS:]

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        dout, *arrays = context.saved_tensors
        fields = *arrays, *context.settings
        inputs = fields[: BIAS + context.with_dbias]

        def attend(*inputs: Tensor) -> Tensor:
            return _unfused(Call._make((*inputs, *fields[len(inputs) :])))

        def gradients(dout: Tensor, *inputs: Tensor) -> Any:
            return torch.func.vjp(attend, *inputs)[1](dout)

        ddout, *of_inputs = torch.func.vjp(gradients, dout, *inputs)[1](cotangents)
        # The saved output and state get none: what passes through them is already counted.
        rest = len(fields) - len(inputs) + 1
        return None, None, ddout, None, None, *of_inputs, *[None] * rest


def _unfused(call: Call) -> Tensor:
    q, k, v = (x.transpose(1, 2).float() for x in call[:3])
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if call.scale is None else call.scale)
    if call.bias is not None:
        scores = scores + call.bias
    if call.mask is not None:
        scores = scores.masked_fill(~call.mask, -math.inf)
    if call.causal:
        queries, keys = scores.shape[-2:]
        ones = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
        scores = scores.masked_fill(~ones.tril(0 if call.top_left else keys - queries), -math.inf)
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    if call.dropout_p != 0:
        kept = operators.dropout_mask(call.seed, call.dropout_p, weights.shape)
        weights = weights * kept * (1 / (1 - call.dropout_p) if call.dropout_p < 1 else 0)
    out: Tensor = (weights @ v).transpose(1, 2).to(call.q.dtype)
    return out
