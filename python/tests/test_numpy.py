"""NumPy arrays give the bits that tensors do."""

import ml_dtypes
import numpy as np
import pytest
import torch
from exact import indices, leaves, qkv

import flash_attn_hip as ours


def array(tensor):
    tensor = tensor.detach()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def assert_same(arrays, tensors):
    for got, tensor in zip(arrays, tensors, strict=True):
        assert type(got) is np.ndarray
        np.testing.assert_array_equal(got, array(tensor), strict=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_both_passes(dtype):
    inputs, (bias, sinks) = qkv(dtype), leaves((4, 1, 90), 4)
    options = {"causal": True, "dropout_p": 0.1, "seed": 2**64 - 1}
    expected = ours.forward(*inputs, bias=bias, sinks=sinks, **options)
    dout, dlse = torch.randn_like(expected.out), torch.randn_like(expected.lse)
    gradients = torch.autograd.grad(
        (expected.out, expected.lse), (*inputs, bias, sinks), (dout, dlse)
    )

    output = ours.forward(*map(array, inputs), bias=array(bias), sinks=array(sinks), **options)
    assert_same((output.out, output.lse), (expected.out, expected.lse))
    got = ours.backward(output, array(dout), dlse=array(dlse))
    assert_same((got.dq, got.dk, got.dv, got.dbias, got.dsinks), gradients)
    assert ours.backward(output, array(dout), with_dbias=False).dbias is None


def test_the_functions_of_flash_attn():
    (stack,), starts = leaves((20, 3, 2, 8)), indices(0, 8, 20)
    function = ours.flash_attn_varlen_qkvpacked_func
    got = function(array(stack), array(starts), 12, return_attn_probs=True)
    assert_same(got, function(stack.detach(), starts, 12, return_attn_probs=True))


def test_dropout_follows_numpys_seed_and_shows_its_mask():
    q, v = np.zeros((16, 1, 16), np.float32), np.eye(16, dtype=np.float32)[:, None]
    starts = np.array([0, 16], np.int32)
    np.random.seed(3)
    out, _, random_bytes = ours.flash_attn_varlen_func(
        q, q, v, starts, starts, 16, 16, 0.5, return_attn_probs=True
    )
    np.testing.assert_array_equal(out[:, 0] != 0, random_bytes[0] <= 127)
    np.random.seed(3)
    output = ours.forward(q[None], q[None], v[None], dropout_p=0.5)
    kept = ours.dropout_mask(q, (1, 1, 16, 16), 0.5, output.seed)
    np.testing.assert_array_equal(kept[0], random_bytes <= 127)


def test_read_only_reversed_and_broadcast_views():
    q, k, v = map(array, qkv())
    views = q[:, ::-1], np.broadcast_to(k[:1], k.shape), np.asfortranarray(v)
    copies = map(np.ascontiguousarray, views)
    np.testing.assert_array_equal(ours.flash_attn_func(*views), ours.flash_attn_func(*copies))
