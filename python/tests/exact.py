"""Attention in float64, written out, and the accuracy contract against it."""

import math

import torch


def attention(
    q,
    k,
    v,
    *,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    bias=None,
    mask=None,
    sinks=None,
    alignment="bottom_right",
    kept=None,
):
    """Return the output and the LSE. `kept` multiplies the weights."""
    (_, queries, heads, dim), keys = q.shape, k.shape[1]
    k, v = (x.repeat_interleave(heads // x.shape[2], 2) for x in (k, v))
    x = torch.einsum("bqhd,bkhd->bhqk", q, k) * (
        dim**-0.5 if softmax_scale is None else softmax_scale
    )
    if softcap:
        x = softcap * torch.tanh(x / softcap)
    distance = torch.arange(keys) - torch.arange(queries)[:, None]
    distance -= keys - queries if alignment == "bottom_right" else 0
    if alibi_slopes is not None:
        x = x - alibi_slopes[..., None, None] * distance.abs()
    if bias is not None:
        x = x + bias
    left, right = (math.inf if side < 0 else int(side) for side in window_size)
    visible = (distance >= -left) & (distance <= (0 if causal else right))
    x = x.masked_fill(~visible if mask is None else ~(visible & mask), -math.inf)
    if sinks is not None:
        x = torch.cat([x, sinks[:, None, None].expand(*x.shape[:3], 1)], -1)
    is_empty = (x == -math.inf).all(-1, keepdim=True)
    x = x.masked_fill(is_empty, 0)
    weights = x.softmax(-1).masked_fill(is_empty, 0)[..., :keys]
    out = torch.einsum("bhqk,bkhd->bqhd", weights if kept is None else weights * kept, v)
    return out, x.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)


def widened(tensor):
    return tensor.detach().double().requires_grad_(tensor.requires_grad)


def assert_close(got, exact, floors=2):
    """Within some floors in 16 bits, and 1e-5 in fp32."""
    assert got.shape == exact.shape
    got, exact = got.detach(), exact.detach()
    floor = (exact.to(got.dtype).double() - exact).norm()
    limit = 1e-5 * exact.norm() if got.dtype == torch.float32 else floors * floor
    error = (got.double() - exact).norm()
    assert error <= limit, f"{error} is above {limit}"


def assert_both_passes(ours, exact, *inputs):
    """Compare two functions' results, and their gradients under one random `dout`."""
    wide = [widened(x) for x in inputs]
    out, expected = ours(*inputs), exact(*wide)
    assert out.dtype == inputs[0].dtype
    assert_close(out, expected)
    dout = torch.randn_like(out)
    expected_gradients = torch.autograd.grad(expected, wide, dout.double())
    for got, wanted in zip(torch.autograd.grad(out, inputs, dout), expected_gradients, strict=True):
        assert_close(got, wanted)


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def qkv(dtype=torch.float32, queries=70, keys=90):
    """Two sequences, with four query heads on two key heads."""
    return leaves((2, queries, 4, 32), (2, keys, 2, 32), (2, keys, 2, 32), dtype=dtype)


def indices(*values):
    return torch.tensor(values, dtype=torch.int32)
