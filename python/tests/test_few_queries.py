"""Calls with few queries, which take the decode kernels unless they are batch invariant."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as theirs

import flash_attn_hip as ours


@pytest.fixture
def invariance():
    yield ours.set_batch_invariant
    ours.set_batch_invariant(False)


def entry_points(q, k, v):
    """Each gives the output for one sequence of `(1, seq, heads, dim)`."""
    starts = [torch.tensor([0, x.shape[1]], dtype=torch.int32) for x in (q, k)]
    by_heads = [x.transpose(1, 2) for x in (q, k, v)]
    compiled = torch.compile(ours.flash_attn_func, backend="aot_eager", fullgraph=True)
    return {
        "func": lambda: ours.flash_attn_func(q, k, v),
        "with the LSE": lambda: ours.flash_attn_func(q, k, v, return_lse=True)[0],
        "stacked": lambda: ours.flash_attn_kvpacked_func(q, torch.stack([k, v], 2)),
        "varlen": lambda: ours.flash_attn_varlen_func(q[0], k[0], v[0], *starts, 2, 300)[None],
        "sdpa": lambda: ours.scaled_dot_product_attention(*by_heads, enable_gqa=True).transpose(
            1, 2
        ),
        "compiled": lambda: compiled(q, k, v),
        "numpy": lambda: torch.from_numpy(ours.flash_attn_func(*map(np.asarray, (q, k, v)))),
    }


def test_every_entry_point_decodes_unless_the_process_is_batch_invariant(invariance):
    q, (k, v) = torch.randn(1, 2, 4, 64), torch.randn(2, 1, 300, 2, 64)
    # The two sets of kernels add in other orders, so the bits tell which has run.
    decoded = ours.flash_attn_with_kvcache(q, k, v)
    trained = ours.flash_attn_func(q.clone().requires_grad_(), k, v)
    assert not torch.equal(decoded, trained)
    torch.testing.assert_close(decoded, trained)
    for is_invariant, expected in ((False, decoded), (True, trained)):
        invariance(is_invariant)
        for name, call in entry_points(q, k, v).items():
            assert torch.equal(call(), expected), name


@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize("is_boolean", [False, True])
def test_left_padding_as_hugging_face_models_decode(device, queries, is_boolean):
    query, (key, value) = torch.randn(3, 9, queries, 64), torch.randn(2, 3, 3, 1100, 64)
    mask = (torch.arange(1100) >= torch.tensor([[0], [77], [1099]]))[:, None, None]
    mask = mask if is_boolean else torch.where(mask, 0.0, torch.finfo(torch.float32).min)
    out = ours.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    inputs = [x.double() if x.is_floating_point() else x for x in (query, key, value, mask)]
    torch.testing.assert_close(out, theirs(*inputs, enable_gqa=True).float())


def test_invariance_takes_only_a_boolean():
    with pytest.raises(TypeError, match="`is_invariant`: it is 'no'"):
        ours.set_batch_invariant("no")
