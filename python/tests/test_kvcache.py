"""`flash_attn_with_kvcache`, and paged keys in `flash_attn_varlen_func`."""

import inspect
import math

import exact
import numpy as np
import pytest
import torch
from exact import assert_close, indices

from flash_attn_hip import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from flash_attn_hip._call import Call, Inference
from flash_attn_hip._torch import lending, operators

FP8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz]


def tokens(count, dtype=torch.float32, batch=2):
    return [torch.randn(batch, count, heads, 64, dtype=dtype) for heads in (8, 2, 2)]


def caches(*shape, dtype=torch.float32):
    return [torch.full((*shape, 2, 64), math.nan).to(dtype) for _ in range(2)]


def angles(positions, pairs, dtype=torch.float32):
    turns = torch.arange(positions)[:, None] * 0.6 ** torch.arange(pairs)
    return turns.cos().to(dtype), turns.sin().to(dtype)


def rotated(x, cos, sin, interleaved):
    """`cos` and `sin` have a row for each token."""
    pairs = cos.shape[1]
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turned = torch.complex(x[..., first].float(), x[..., second].float())
    turned = turned * torch.complex(cos.float(), sin.float())[:, None]
    result = x.clone()
    result[..., first], result[..., second] = turned.real.to(x.dtype), turned.imag.to(x.dtype)
    return result


def test_the_signature_is_that_of_flash_attn():
    parameters = inspect.signature(flash_attn_with_kvcache).parameters.values()
    positional = [x.replace(annotation=x.empty) for x in parameters if x.kind != x.KEYWORD_ONLY]
    assert ", ".join(map(str, positional)) == (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
        "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, "
        "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
        "rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False"
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("paged", [False, True])
def test_decoding_matches_one_causal_pass(device, dtype, paged):
    (q, k, v), (cos, sin) = tokens(60, dtype), angles(64, 16, dtype)
    options = {"softmax_scale": 0.2, "causal": True, "window_size": (40, 0), "softcap": 4.0}
    options |= {"alibi_slopes": torch.rand(8) / 20, "sinks": torch.randn(8)}
    cache = caches(9, 16, dtype=dtype) if paged else caches(3, 64, dtype=dtype)
    places = (
        {"block_table": torch.randperm(8).int().view(2, 4)}
        if paged
        else {"cache_batch_idx": indices(2, 0)}
    )
    steps = [
        flash_attn_with_kvcache(
            q[:, first:end],
            *cache,
            k[:, first:end],
            v[:, first:end],
            cos,
            sin,
            first if paged else indices(first, first),
            rotary_interleaved=paged,
            num_splits=first % 3,
            return_softmax_lse=True,
            **places,
            **options,
        )
        for first, end in [(0, 37), *((n, n + 1) for n in range(37, 60))]
    ]
    turned = [rotated(x, cos[:60], sin[:60], paged).double() for x in (q, k)]
    out, lse = exact.attention(*turned, v.double(), **options)
    assert_close(torch.cat([step[0] for step in steps], 1), out)
    torch.testing.assert_close(
        torch.cat([step[1] for step in steps], 2), lse.float(), atol=2e-3, rtol=0
    )


def test_left_padding_and_queries_without_a_mask(device):
    (q, k, v), (_, old_k, old_v), (cos, sin) = tokens(3), tokens(30), angles(30, 32)
    cache, pads, lengths = [old_k.clone(), old_v.clone()], (4, 0), (20, 9)
    out = flash_attn_with_kvcache(
        q, *cache, k, v, cos, sin, indices(*lengths), cache_leftpad=indices(*pads)
    )
    for s, (pad, length) in enumerate(zip(pads, lengths, strict=True)):
        new = slice(length, length + 3)
        old_k[s, new], old_v[s, new] = rotated(k[s], cos[new], sin[new], True), v[s]
        query = rotated(q[s], cos[length].expand(3, -1), sin[length].expand(3, -1), True)
        used = [x[None, s, pad : length + 3].double() for x in (old_k, old_v)]
        assert_close(out[s], exact.attention(query[None].double(), *used)[0][0])
    torch.testing.assert_close(cache, [old_k, old_v])


def test_a_cache_that_is_only_read(device):
    q, (_, k, v) = tokens(2)[0], tokens(50)
    assert_close(
        flash_attn_with_kvcache(q, k, v), exact.attention(q.double(), k.double(), v.double())[0]
    )
    out, lse = flash_attn_with_kvcache(
        q, k, v, cache_seqlens=indices(0, 7), return_softmax_lse=True
    )
    assert not out[0].any() and (lse[0] == math.inf).all() and lse[1].isfinite().all()


@pytest.mark.parametrize("fp8", FP8)
def test_an_fp8_cache_holds_what_pytorch_rounds_to(device, fp8):
    (q, k, v), cache = tokens(40, torch.bfloat16), caches(2, 48, dtype=fp8)
    descales = torch.tensor([0.03, 0.05]), torch.tensor(0.04)
    out = flash_attn_with_kvcache(
        q, *cache, k, v, cache_seqlens=0, k_descale=descales[0], v_descale=descales[1]
    )
    held = []
    for new, stored, descale in zip((k, v), cache, descales, strict=True):
        descale = descale.reshape(-1, 1)
        assert torch.equal(stored[:, :40].float(), (new.float() / descale).to(fp8).float())
        held.append(stored[:, :40].double() * descale)
    assert_close(out, exact.attention(q.double(), *held)[0])


def test_chunked_prefill(device):
    q, (_, k, v) = torch.randn(46, 8, 64), tokens(96, batch=3)
    table, starts, lengths = torch.randperm(9).view(3, 3), (0, 1, 41, 46), (90, 64, 5)
    pages = [
        torch.empty(9, 32, 2, 64).index_copy(0, table.flatten(), x.view(9, 32, 2, 64))
        for x in (k, v)
    ]
    arguments = q, *pages, indices(*starts), indices(0, 90, 154, 159), 40, 90
    out = flash_attn_varlen_func(*arguments, causal=True, block_table=table.int())
    for s, length in enumerate(lengths):
        rows, used = slice(*starts[s : s + 2]), [x[None, s, :length].double() for x in (k, v)]
        assert_close(out[rows], exact.attention(q[None, rows].double(), *used, causal=True)[0][0])
    arguments = *arguments[:4], indices(0, 96, 192, 288), 40, 96
    same = flash_attn_varlen_func(
        *arguments, causal=True, block_table=table.int(), seqused_k=indices(*lengths)
    )
    assert torch.equal(same, out)


def test_a_compiled_step_appends_in_place(device):
    def step(length, *cache):
        return flash_attn_with_kvcache(q, *cache, k, v, cache_seqlens=length, causal=True)

    (q, k, v), compiled = tokens(1), torch.compile(step, fullgraph=True, backend="aot_eager")
    ours, eager = caches(2, 8), caches(2, 8)
    for length in (0, 1, 2, indices(3, 3)):
        assert torch.equal(compiled(length, *ours), step(length, *eager))
    torch.testing.assert_close(ours, eager, equal_nan=True)


def test_opcheck(device):
    (q, k, v), (_, *cache) = tokens(1), tokens(8)
    extras = Inference(cache_seqlens=indices(3, 5), is_cached=True)
    torch.library.opcheck(operators.append, (*cache, *extras, *Call(q, k, v, causal=True)))
    torch.library.opcheck(operators.infer, (*extras, *Call(q, *cache, causal=True)))


def test_autograd_is_left_out_but_not_misled(device):
    q, *cache = tokens(16)
    assert not flash_attn_with_kvcache(q.requires_grad_(), *cache).requires_grad

    trained = flash_attn_func(q, *cache)
    flash_attn_with_kvcache(q, *cache, *tokens(1)[1:], cache_seqlens=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        trained.sum().backward()

    starts, table = indices(0, 16), indices(0)[None]
    paged = flash_attn_varlen_func(q[0], *cache, starts, starts, 16, 16, block_table=table)
    with pytest.raises(RuntimeError, match="no backward pass"):
        paged.sum().backward()


def test_fp8_where_pytorch_cannot_export_it(device, monkeypatch):
    def export(tensor):
        if tensor.dtype in FP8:
            raise RuntimeError("float8 types are not supported by dlpack")
        return torch.utils.dlpack.to_dlpack(tensor)

    q, *cache = tokens(9)
    cache = [x.to(FP8[1]) for x in cache]
    expected = flash_attn_with_kvcache(q, *cache)
    monkeypatch.setattr(lending, "to_dlpack", export)
    assert torch.equal(flash_attn_with_kvcache(q, *cache), expected)


def test_numpy_arrays():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    q, k, v = (x.numpy() for x in tokens(5))
    cache = np.zeros((2, 2, 8, 2, 64), ml_dtypes.float8_e4m3fn)
    out = flash_attn_with_kvcache(q, *cache, k, v, cache_seqlens=np.int64(0))
    np.testing.assert_array_equal(cache[0, :, :5], k.astype(cache.dtype))
    np.testing.assert_allclose(out, flash_attn_func(q, *cache[:, :, :5].astype("f")), atol=1e-5)
    cache.flags.writeable = False
    with pytest.raises(ValueError, match="`k_cache`: it is read-only"):
        flash_attn_with_kvcache(q, *cache, k, v, cache_seqlens=0)


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"cache_seqlens": 31}, ValueError, "`cache_seqlens`: .* 31, and 2 more .* 32 slots"),
        ({"cache_seqlens": indices(0, 31)}, ValueError, "`cache_seqlens`: sequence 1 has"),
        ({"cache_seqlens": -1}, ValueError, "`cache_seqlens`: it is -1"),
        ({"cache_seqlens": 1.5}, TypeError, "`cache_seqlens`: it is 1.5"),
        ({"cache_seqlens": None}, ValueError, "`cache_seqlens`: it is None"),
        ({"cache_seqlens": torch.tensor([0, 1])}, TypeError, "`cache_seqlens`: it is int64"),
        ({"cache_batch_idx": indices(0, 2)}, ValueError, "`cache_batch_idx`: its entry 1 is 2"),
        ({"cache_leftpad": indices(0, 4)}, ValueError, "`cache_leftpad`: its entry 1 is 4"),
        ({"block_table": indices(0, -1)[:, None]}, ValueError, r"`block_table`: .*\[1, 0\] is -1"),
        ({"v": None}, TypeError, "`v`: it is None"),
        ({"rotary_cos": torch.ones(9, 4)}, TypeError, "`rotary_sin`: it is None"),
        (dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(4, 4)), ValueError, "4 positions"),
        ({"num_splits": 300}, ValueError, "`num_splits`: it is 300"),
        ({"k_descale": torch.ones(2)}, ValueError, "`k_descale`: its tensor is fp32"),
        ({"softcap": -1.0}, ValueError, "`softcap`"),
    ],
)
def test_bad_input_leaves_the_cache_alone(change, error, text):
    (q, k, v), cache = tokens(2), caches(2, 32)
    with pytest.raises(error, match=text):
        flash_attn_with_kvcache(q, *cache, **{"k": k, "v": v, "cache_seqlens": 3} | change)
    assert all(x.isnan().all() for x in cache)


def test_caches_may_interleave_but_not_overlap():
    (q, k, v), both = tokens(2), torch.zeros(2, 32, 2, 2, 64)
    with pytest.raises(ValueError, match=r"`v_cache`: .* overlaps `k_cache`"):
        flash_attn_with_kvcache(q, both[:, :, 0], both[:, :, 0], k, v, cache_seqlens=0)
    assert not both.any()
    flash_attn_with_kvcache(q, *both.unbind(2), k, v, cache_seqlens=0)
    assert torch.equal(both[:, :2], torch.stack([k, v], 2))


def test_the_cpu_has_no_fp8_forward_pass():
    with pytest.raises(RuntimeError, match=r"gfx942, gfx950 or gfx12, not the CPU; .* as a cache"):
        flash_attn_func(*(x.to(FP8[0]) for x in tokens(4)))
