"""Bad input gets one of three exceptions, which names the argument."""

import numpy as np
import pytest
import torch
from exact import indices, leaves

import flash_attn_hip as ours

X = torch.zeros(2, 8, 4, 16)
PACKED = dict.fromkeys("qkv", X[0]) | {
    "cu_seqlens_q": indices(0, 3, 8),
    "cu_seqlens_k": indices(0, 4, 8),
    "max_seqlen_q": 5,
    "max_seqlen_k": 4,
}
PAGED = dict.fromkeys("kv", X.repeat(1, 2, 1, 1)) | {
    "block_table": indices(0, 1)[:, None],
    "max_seqlen_k": 32,
}


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"q": X.double()}, TypeError, "`q`: it is float64; convert it to float16"),
        ({"q": X.int()}, TypeError, "`q`: it is int32"),
        ({"q": [1.0]}, TypeError, "`q`: it is a list"),
        ({"k": None}, TypeError, "`k`: it is None"),
        ({"v": X.numpy()}, TypeError, "`v`: it is a ndarray"),
        ({"k": X.half()}, ValueError, "`k`: it is fp16, beside a q of fp32"),
        ({"q": X[0]}, ValueError, r"`q`: its shape is \[8, 4, 16\]; .*\(batch, seq, heads, dim\)"),
        ({"k": X[:, :, :3]}, ValueError, "`k`: its 3 heads do not divide"),
        ({"v": X[:, :5]}, ValueError, r"`v`: its shape is \[2, 5, 4, 16\]"),
        (dict.fromkeys("qkv", X.repeat(1, 1, 1, 33)), RuntimeError, "head dim is 528"),
        ({"dropout_p": 1.5}, ValueError, "`dropout_p`: its probability is 1.5"),
        ({"dropout_p": float("nan")}, ValueError, "`dropout_p`"),
        ({"dropout_p": "0.1"}, TypeError, "`dropout_p`: it is '0.1'"),
        ({"softmax_scale": float("inf")}, ValueError, "`softmax_scale`: it is inf"),
        ({"softmax_scale": leaves(())[0]}, ValueError, "`softmax_scale`: it requires a gradient"),
        ({"softcap": -1}, ValueError, "`softcap`: it is -1"),
        ({"softcap": 1e-50}, ValueError, "`softcap`: it is 1e-50"),
        ({"dropout_p": -1e-50}, ValueError, "`dropout_p`: its probability is -1e-50"),
        ({"dropout_p": 1 + 1e-9}, ValueError, "`dropout_p`: its probability is 1.000000001"),
        ({"window_size": 5}, TypeError, "`window_size`: it is 5"),
        ({"window_size": (1.5, 0)}, TypeError, "`window_size`"),
        ({"window_size": (-2, 0)}, ValueError, r"`window_size`: it is \(-2, 0\)"),
        ({"window_size": torch.tensor([-2, 0])}, ValueError, r"`window_size`: it is \(-2, 0\)"),
        ({"alibi_slopes": torch.ones(4, device="meta")}, ValueError, "`alibi_slopes`: .* on meta"),
        ({"alibi_slopes": torch.ones(3)}, ValueError, "`alibi_slopes`: its shape is"),
        ({"alibi_slopes": torch.ones(4).half()}, TypeError, "`alibi_slopes`: it is float16"),
        ({"alibi_slopes": leaves(4)[0]}, ValueError, "`alibi_slopes`: they get no gradient"),
        ({"bias": torch.ones(8, 7)}, ValueError, "`bias`: its shape is"),
        ({"mask": torch.ones(8, 8)}, TypeError, "`mask`: it is float32; convert it to bool"),
        ({"seqused_k": indices(3, 9)}, ValueError, "`seqused_k`: its entry 1 is 9"),
        ({"alignment": "left"}, ValueError, "`alignment`: it is 'left'"),
        ({"return_lse": True, "return_attn_probs": True}, ValueError, "`return_lse`"),
    ],
)
def test_batched(change, error, text):
    with pytest.raises(error, match=text):
        ours.flash_attn_func(**dict.fromkeys("qkv", X) | change)


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"q": X}, ValueError, r"`q`: .*\(total, heads, dim\)"),
        ({"cu_seqlens_q": torch.tensor([0, 3, 8])}, TypeError, "`cu_seqlens_q`: it is int64"),
        ({"cu_seqlens_q": [0, 3, 8]}, TypeError, "`cu_seqlens_q`: it is a list"),
        ({"cu_seqlens_k": None}, TypeError, "`cu_seqlens_k`: it is None"),
        ({"cu_seqlens_k": indices(0, 4, 3)}, ValueError, "`cu_seqlens_k`: its entry 2 is 3"),
        ({"cu_seqlens_k": indices(0, 4)}, ValueError, "`cu_seqlens_k`: its shape is"),
        ({"max_seqlen_q": 4}, ValueError, "`max_seqlen_q`: it is 4, but a sequence has 5"),
        ({"max_seqlen_k": 4.5}, TypeError, "`max_seqlen_k`: it is 4.5"),
        ({"max_seqlen_k": 2, "seqused_k": indices(3, 1)}, ValueError, "a sequence has 3"),
        ({"k": X[0, ..., :8]}, ValueError, r"`k`: .* \(without the batch axis\)"),
        ({"block_table": indices(0)}, ValueError, r"`k`: .*\(batch or pages, slots"),
        (PAGED | {"seqused_k": indices(1, 17)}, ValueError, "`seqused_k`: .* the length 17"),
    ],
)
def test_packed(change, error, text):
    with pytest.raises(error, match=text):
        ours.flash_attn_varlen_func(**PACKED | change)


def test_pytorchs_function_has_its_own_names():
    with pytest.raises(ValueError, match=r"`attn_mask`: its shape is \[1, 1, 3, 3\]"):
        ours.scaled_dot_product_attention(X, X, X, torch.ones(3, 3))


def test_a_packed_stack_has_one_name_for_both_sides():
    with pytest.raises(ValueError, match="`max_seqlen`: it is 4"):
        ours.flash_attn_varlen_qkvpacked_func(torch.zeros(8, 3, 4, 16), indices(0, 3, 8), 4)


def test_a_stack_of_the_wrong_height():
    with pytest.raises(ValueError, match=r"`kv`: .*\(batch, seq, 2, heads, dim\)"):
        ours.flash_attn_kvpacked_func(X, torch.zeros(2, 8, 3, 4, 16))


def test_numpy_arrays_that_cannot_be_read_in_place():
    x = X.numpy()
    with pytest.raises(TypeError, match="`k`: it is >f4"):
        ours.forward(x, x.astype(">f4"), x)
    shifted = np.frombuffer(bytes(x.nbytes + 1), np.float32, offset=1).reshape(x.shape)
    with pytest.raises(ValueError, match="`v`: its elements are not aligned"):
        ours.forward(x, x, shifted)


def test_the_explicit_passes():
    x = X.numpy()
    with pytest.raises(ValueError, match="`seed`: it is -1"):
        ours.forward(x, x, x, dropout_p=0.5, seed=-1)
    with pytest.raises(TypeError, match="`cu_seqlens_k`: it is None"):
        ours.forward(x, x, x, cu_seqlens_q=np.zeros(2, np.int32))
    with pytest.raises(TypeError, match="`output`: it is a ndarray"):
        ours.backward(x, x)
    with pytest.raises(ValueError, match="`dout`: its shape is"):
        ours.backward(ours.forward(x, x, x), x[:1])
    with pytest.raises(TypeError, match="`dout`: it is a ndarray"):
        ours.backward(ours.forward(X, X, X), x)
    with pytest.raises(TypeError, match="`like`: it is int"):
        ours.dropout_mask(x.astype(int), (1, 1, 1, 1), 0.5, 0)
