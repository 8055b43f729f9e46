"""The rotary embedding against multiplication by complex numbers."""

import pytest
import torch
from exact import assert_both_passes, indices, leaves

from flash_attn.layers import rotary
from flash_attn.ops.triton.rotary import apply_rotary

ANGLES = torch.arange(40)[:, None] * 10000.0 ** (-torch.arange(6) / 6)
COS, SIN = ANGLES.cos(), ANGLES.sin()


def turned(x, positions, interleaved=False, size=1):
    """Turn the first 12 elements of `(..., seq, heads, 16)`."""
    first = torch.arange(0, 12, 2) if interleaved else torch.arange(6)
    second = first + (1 if interleaved else 6)
    factors = (torch.complex(COS, SIN)[positions] * size).unsqueeze(-2)
    pairs, out = torch.complex(x[..., first], x[..., second]) * factors, x.clone()
    out[..., first], out[..., second] = pairs.real, pairs.imag
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("offsets", [0, 7, indices(3, 20)])
def test_both_passes(dtype, interleaved, offsets):
    positions = torch.arange(20) + torch.as_tensor(offsets).reshape(-1, 1)
    assert_both_passes(
        lambda x: rotary.apply_rotary_emb(x, COS, SIN, interleaved, seqlen_offsets=offsets),
        lambda x: turned(x, positions, interleaved),
        *leaves((2, 20, 3, 16), dtype=dtype),
    )


def test_packed_sequences_and_turning_back():
    x, options = torch.randn(5, 2, 16), {"cu_seqlens": indices(0, 2, 2, 5), "max_seqlen": 3}
    out = apply_rotary(x, COS, SIN, indices(4, 9, 1), **options)
    torch.testing.assert_close(out, turned(x, indices(4, 5, 1, 2, 3)))
    assert (
        apply_rotary(out, COS, SIN, indices(4, 9, 1), **options, inplace=True, conjugate=True)
        is out
    )
    torch.testing.assert_close(out, x)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_functions_without_positions(interleaved):
    x = torch.randn(2, 40, 3, 16)
    got = rotary.apply_rotary_emb_torch(x, COS, SIN, interleaved)
    torch.testing.assert_close(got, turned(x, torch.arange(40), interleaved))
    expected = [-1.0, 0, -3, 2] if interleaved else [-2.0, -3, 0, 1]
    assert rotary.rotate_half(torch.arange(4.0), interleaved).tolist() == expected


@pytest.mark.parametrize("layout", ["stacked", "grouped", "apart"])
@pytest.mark.parametrize("scale_base", [None, 512])
def test_the_module_turns_queries_and_keys_in_place(layout, scale_base):
    module, positions = rotary.RotaryEmbedding(12, scale_base=scale_base), torch.arange(2, 10)
    decay = ((torch.arange(6) / 6 + 0.4) / 1.4) ** ((positions[:, None] - 5) / 512)
    size = decay if scale_base else 1

    def ours(x):
        x = x.clone()
        if layout == "apart":
            q, kv = module(x[:, :, 0], x[:, :, 1:], seqlen_offset=2)
            out = torch.cat([q.unsqueeze(2), kv], 2)
        else:
            qkv = x if layout == "stacked" else x.flatten(2, 3)
            out = module(qkv, seqlen_offset=2, num_heads_q=2).view(x.shape)
        assert torch.equal(out, x)
        return out

    def exact(x):
        q, k, v = x.unbind(2)
        return torch.stack(
            [turned(q, positions, size=size), turned(k, positions, size=1 / size), v], 2
        )

    with torch.inference_mode():
        ours(torch.zeros(1, 8, 3, 2, 16))
    assert_both_passes(ours, exact, *leaves((2, 8, 3, 2, 16)))


@pytest.mark.parametrize("offsets", [35, indices(0, 35)])
def test_a_table_that_is_too_short(offsets):
    with pytest.raises(ValueError, match="`cos`: it has 40 positions; give it 43 or more"):
        apply_rotary(torch.ones(2, 8, 1, 16), COS, SIN, offsets)
