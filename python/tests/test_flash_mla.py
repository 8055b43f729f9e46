"""FlashMLA's functions, against attention in float64 on the tokens that each query sees."""

import math

import exact
import pytest
import torch
from exact import assert_close, indices
from torch.utils.flop_counter import FlopCounterMode

from flash_attn_hip.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

METADATA, NO_SPLITS = get_mla_metadata(torch.zeros(2), 128, 1)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype)


def in_fp8(cache):
    """The cache in FlashMLA's layout, with a gap after each page, and what it then holds."""
    pages, page_size = cache.shape[:2]
    groups = cache[..., :512].float().unflatten(-1, (4, 128))
    scales = groups.abs().amax(-1, keepdim=True) / 448
    values = (groups / scales).to(torch.float8_e4m3fn)
    parts = values.flatten(-2), scales.squeeze(-1), cache[..., 512:].contiguous()
    stored = torch.empty(pages, page_size + 1, 1, 656, dtype=torch.uint8)[:, :page_size]
    stored.copy_(torch.cat([x.view(torch.uint8) for x in parts], -1))
    held = (values.float() * scales).flatten(-2).bfloat16()
    return stored, torch.cat([held, cache[..., 512:]], -1)


def over(q, tokens, **options):
    """For one sequence."""
    k = tokens.double()[None]
    out, lse = exact.attention(q.double()[None], k, k[..., :512], **options)
    return out[0], lse[0]


def over_lists(q, tokens, lists, sink=None, **options):
    """For `(queries, heads, dim)`. The LSE is `(queries, heads)`, and without the sink."""
    outs, lses = [], []
    for query, slots in zip(q, lists, strict=True):
        seen = tokens[slots[(slots >= 0) & (slots < len(tokens))].long()]
        lses.append(over(query[None], seen, **options)[1][:, 0])
        outs.append(over(query[None], seen, sinks=sink, **options)[0][0])
    return torch.stack(outs), torch.stack(lses)


def assert_lse(got, expected):
    torch.testing.assert_close(
        got.double(), expected.nan_to_num(neginf=math.inf), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (64, 2), (128, 1), (128, 3)])
@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float16, "fp8"])
def test_decoding(device, heads, queries, storage):
    dtype = torch.bfloat16 if storage == "fp8" else storage
    q, cache = normal(3, queries, heads, 576, dtype=dtype), normal(9, 64, 1, 576, dtype=dtype)
    cache[8] = cache[2, 22:] = math.nan
    stored, held = in_fp8(cache) if storage == "fp8" else (cache, cache)
    table, lengths = indices([7, 0, 2], [8, 8, 2**31 - 1], [4, -1, 8]), indices(150, 0, 64)
    out, lse = flash_mla_with_kvcache(
        q, stored, table, lengths, 512, METADATA, NO_SPLITS, 0.05, True, storage == "fp8"
    )
    for n, tokens in enumerate([held[[7, 0, 2]].flatten(0, 1)[:150], held[0, :0], held[4]]):
        expected = over(q[n], tokens, softmax_scale=0.05, causal=True)
        assert_close(out[n], expected[0])
        assert_lse(lse[n], expected[1])


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.uint8, torch.int8, torch.float8_e4m3fn])
def test_top_k_decoding(device, storage):
    q, cache = normal(2, 3, 64, 576), normal(50, 7, 1, 576)
    stored, held = (cache, cache) if storage == torch.bfloat16 else in_fp8(cache)
    lists = torch.randint(-40, 380, (2, 3, 100), dtype=torch.int32)
    lists[0, 1] = -1
    sink = torch.randn(64) + 4
    sink[:2] = torch.tensor([-math.inf, math.inf])
    options = {"indices": lists, "attn_sink": sink, "topk_length": indices(100, 31)}
    options["is_fp8_kvcache"] = storage != torch.bfloat16
    out, lse = flash_mla_with_kvcache(q, stored.view(storage), None, None, 512, METADATA, **options)
    for n, length in enumerate([100, 31]):
        seen = lists[n, :, :length]
        expected = over_lists(q[n], held.flatten(0, 1), seen, sink.double().clamp(max=1e4))
        assert_close(out[n], expected[0])
        assert_lse(lse[n], expected[1].T)


@pytest.mark.parametrize(("heads", "dim", "scale"), [(16, 576, 0.04), (128, 512, -0.04)])
def test_sparse_prefill(device, heads, dim, scale):
    q, kv = normal(20, heads, dim), normal(300, 1, dim)
    lists = torch.randint(-30, 330, (20, 1, 128), dtype=torch.int32)
    lists[3] = 2**31 - 1
    out, largest, lse = flash_mla_sparse_fwd(q, kv, lists, scale)
    expected = over_lists(q, kv, lists[:, 0], softmax_scale=scale)
    assert_close(out, expected[0])
    assert_lse(lse, expected[1])
    logits = (q.double() @ kv[:, 0].double().T * scale).gather(
        2, lists.clamp(0, 299).long().expand(-1, heads, -1)
    )
    logits = logits.masked_fill((lists < 0) | (lists >= 300), -math.inf)
    torch.testing.assert_close(largest.double(), logits.amax(-1), rtol=0, atol=1e-4)


def test_a_backward_pass_through_sparse_prefill_is_refused():
    q = normal(2, 16, 576).requires_grad_()
    out = flash_mla_sparse_fwd(q, normal(5, 1, 576), indices([[0, 1]], [[2, 3]]), 0.1)[0]
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()


def test_they_compile_and_count_their_work():
    q, cache, lists = normal(2, 1, 16, 576), normal(2, 64, 1, 576), indices([[5, -1]], [[70, 9]])

    def both(q, cache, lists):
        options = {"indices": lists, "attn_sink": torch.ones(16)}
        decoded = flash_mla_with_kvcache(q, cache, None, None, 512, METADATA, **options)
        return decoded + flash_mla_sparse_fwd(q[:, 0], cache.flatten(0, 1), lists, 0.1)

    with FlopCounterMode(display=False) as counter:
        expected = both(q, cache, lists)
    assert counter.get_total_flops() == 2 * (2 * 2 * 16 * 2 * (576 + 512))
    got = torch.compile(both, fullgraph=True, backend="aot_eager")(q, cache, lists)
    assert all(torch.equal(*pair) for pair in zip(got, expected, strict=True))


LISTS = {"indices": indices([[1, 2]])}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"extra_k_cache": normal(1)}, NotImplementedError, "`extra_k_cache`.*second cache"),
        ({"extra_indices_in_kvcache": indices(1)}, NotImplementedError, "`extra_indices_in"),
        ({"extra_topk_length": indices(1)}, NotImplementedError, "`extra_topk_length`"),
        ({"num_splits": indices(0, 1)}, ValueError, "`num_splits`.*get_mla_metadata"),
        ({"tile_scheduler_metadata": None}, TypeError, "`tile_scheduler_metadata`"),
        ({"is_fp8_kvcache": True}, ValueError, "`is_fp8_kvcache`.*pass False"),
        ({"topk_length": indices(1)}, ValueError, "`topk_length`: there are no `indices`"),
        ({"block_table": None}, TypeError, "`block_table`"),
        ({"block_table": indices([2])}, ValueError, r"`block_table`: its entry \[0, 0\] is 2"),
        ({"cache_seqlens": indices(65)}, ValueError, "`cache_seqlens`.*65"),
        ({"attn_sink": torch.ones(3)}, ValueError, "`attn_sink`.*heads = 16"),
        ({"head_dim_v": 576}, RuntimeError, "of v is 576; use a head dim from 1 to 512"),
        ({"head_dim_v": 2**40}, RuntimeError, "use a head dim from 1 to 512"),
        ({"q": normal(1, 1, 16, 640)}, RuntimeError, "640; use a head dim from 1 to 576"),
        ({"q": normal(1, 1, 16, 64)}, ValueError, "`head_dim_v`.*the keys have 64"),
        (LISTS | {"causal": True}, ValueError, "`causal`.*list only the visible"),
        (LISTS | {"topk_length": indices(3)}, ValueError, "`topk_length`.*2 entries"),
        ({"indices": indices([[1]]).long()}, TypeError, "`indices`.*int32"),
        (
            {"k_cache": torch.zeros(2, 64, 1, 584, dtype=torch.uint8), "is_fp8_kvcache": True},
            ValueError,
            r"`k_cache`.*584.*656",
        ),
    ],
)
def test_what_is_wrong_or_not_implemented_is_refused(changes, error, message):
    arguments = {
        "q": normal(1, 1, 16, 576),
        "k_cache": normal(2, 64, 1, 576),
        "block_table": indices([1]),
        "cache_seqlens": indices(5),
        "head_dim_v": 512,
        "tile_scheduler_metadata": METADATA,
    }
    with pytest.raises(error, match=message):
        flash_mla_with_kvcache(**arguments | changes)
