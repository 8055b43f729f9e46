"""Results and gradients over several processes, against one process in float64."""

import exact
import pytest
import simulated
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from cluster import on_ranks
from seeds import seeds
from torch.utils.checkpoint import checkpoint

from flash_attn_hip._call import ARRAYS, Call
from flash_attn_hip.distributed import _passes, ring_attention, shard, ulysses_attention, unshard

both = pytest.mark.parametrize("attend", [ring_attention, ulysses_attention])
DTYPES = torch.float32, torch.bfloat16, torch.float16
DROPOUT_SEED = seeds(1).start + 1


def inputs(dtype, queries=200, keys=200, heads=8, kv_heads=2, value_dim=32):
    shapes = (2, queries, heads, 32), (2, keys, kv_heads, 32), (2, keys, kv_heads, value_dim)
    return exact.leaves(*shapes, dtype=dtype)


def assert_matches(attend, whole, group=None, kept=None, floors=2, **options):
    """Hold every head of the output and of the gradients to the accuracy contract."""
    wide = [exact.widened(x) for x in whole]
    exact_options = {name: x for name, x in options.items() if name != "dropout_p"}
    expected, _ = exact.attention(*wide, kept=kept, **exact_options)
    dout = torch.randn_like(expected).to(whole[0].dtype)
    expected_gradients = torch.autograd.grad(expected, wide, dout.double())

    shards = [shard(x, group) for x in whole]
    torch.manual_seed(DROPOUT_SEED)
    out = attend(*shards, group=group, **options)
    gradients = torch.autograd.grad(out, shards, shard(dout, group))
    for got, wanted in zip((out, *gradients), (expected, *expected_gradients), strict=True):
        assert got.dtype == whole[0].dtype
        for pair in zip(unshard(got, group).unbind(2), wanted.unbind(2), strict=True):
            exact.assert_close(*pair, floors)


def with_offsets(dtype, **shape):
    """These punish a delta from the rounded output, and rows of dS that miss their sum."""
    q, k, v = inputs(dtype, **shape)
    return [x.detach().requires_grad_() for x in (q - q.mean(-1, keepdim=True), k + 64, v + 32)]


@both
@pytest.mark.parametrize("causal", [False, True])
@on_ranks(2, 4)
def test_both_passes_match_one_process(attend, causal):
    for dtype in DTYPES:
        assert_matches(attend, inputs(dtype), causal=causal)


@both
@on_ranks(2, 4)
def test_offsets_do_not_bring_back_the_error_of_a_rounded_output(attend):
    for dtype in DTYPES[1:]:
        assert_matches(attend, with_offsets(dtype), causal=True)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx950", "gfx1101", "sm_80"])
@on_ranks(2)
def test_the_ring_keeps_the_contract_on_the_gpu_kernels(arch):
    """Each pass gets copies of its tensors on a simulated GPU, and its results are copied back."""
    gpu, lent = simulated.Gpu(arch), []

    def lend(tensors):
        lent.append([None if x is None else simulated.Array(gpu, x) for x in tensors])
        return tuple(lent[-1])

    def run(*arguments, on_the_cpu=_passes._run):
        results = on_the_cpu(*arguments)
        return [x if x is None else x.copy_(y.host) for x, y in zip(results, lent[-1], strict=True)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_passes, "lend", lend)
        patch.setattr(_passes, "lend_call", lambda x: Call(*lend(x[:ARRAYS]), *x[ARRAYS:]))
        patch.setattr(_passes, "queue", lambda _: (None, None, None))
        patch.setattr(_passes, "_run", run)
        for dtype, window in ((torch.bfloat16, -1), (torch.float16, 70)):
            whole = with_offsets(dtype, heads=2, kv_heads=1)
            # The contract's limit for offsets. One call on these kernels is at 5 floors here.
            assert_matches(ring_attention, whole, floors=6, causal=True, window_size=(window, -1))
    assert lent


@both
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, {"causal": True, "window_size": (60, -1)}),
        ({}, {"window_size": (3, 77), "softmax_scale": -0.3}),
        ({}, {"window_size": (-1, 30), "softcap": 2.0}),
        ({"value_dim": 48, "heads": 12, "kv_heads": 3}, {"causal": True}),
        ({"heads": 4, "kv_heads": 4}, {}),
        ({"heads": 4, "kv_heads": 1}, {}),
        ({"queries": 36, "keys": 100}, {"causal": True}),
        ({"queries": 100, "keys": 36}, {"causal": True}),
        ({"queries": 100, "keys": 4}, {}),
        ({"queries": 0}, {"causal": True}),
        ({"keys": 0}, {}),
    ],
)
@on_ranks(2, 4)
def test_windows_and_shapes(attend, shape, options):
    assert_matches(attend, inputs(torch.float32, **shape), **options)


@on_ranks(4)
def test_ulysses_takes_alibi():
    for shape in (8,), (2, 8):
        assert_matches(ulysses_attention, inputs(torch.float32), alibi_slopes=torch.rand(shape) / 8)


@both
@on_ranks(2, 4)
def test_sinks_and_the_lse_have_gradients(attend):
    whole = [*inputs(torch.float32), *exact.leaves(8)]
    wide = [exact.widened(x) for x in whole]
    expected = exact.attention(*wide[:3], sinks=wide[3], causal=True)
    out, lse = attend(*map(shard, whole[:3]), sinks=whole[3], causal=True, return_lse=True)
    got = unshard(out), unshard(lse, dim=-1)

    weights = [torch.randn_like(x) for x in got]
    gradients = torch.autograd.grad(got, whole, weights)
    for gradient in gradients:
        dist.all_reduce(gradient)
    expected_gradients = torch.autograd.grad(expected, wide, [x.double() for x in weights])
    for pair in zip((*got, *gradients), (*expected, *expected_gradients), strict=True):
        exact.assert_close(*pair)


@both
@on_ranks(2, 4)
def test_dropout_has_one_mask_in_both_passes_that_does_not_repeat(attend):
    whole = inputs(torch.float32, queries=128, keys=128, heads=4)
    # With these values, the output is the matrix of weights.
    zeros, identity = torch.zeros(2, 128, 4, 8), torch.eye(128)[:, None].expand(2, 128, 4, 128)
    torch.manual_seed(DROPOUT_SEED)
    weights = attend(*map(shard, (zeros, zeros, identity)), dropout_p=0.5, window_size=(128, 128))
    kept = unshard(weights).transpose(1, 2) * 128
    assert kept.round().unique().tolist() == [0, 2]
    assert kept.mean() == pytest.approx(1, abs=0.02)
    patches = kept.round().unfold(2, 16, 16).unfold(3, 16, 16).reshape(-1, 256)
    assert len(patches.unique(dim=0)) == len(patches)
    assert_matches(attend, whole, kept=kept.round(), dropout_p=0.5, window_size=(128, 128))


@both
@on_ranks(4)
def test_groups_run_side_by_side(attend):
    groups = [dist.new_group(ranks) for ranks in ([0, 2, 3], [1])]
    whole = inputs(torch.bfloat16, queries=201, keys=201, heads=6)
    assert_matches(attend, whole, groups[dist.get_rank() == 1], causal=True)


@both
@on_ranks(2)
def test_autocast_checkpoints_and_compiling_change_no_bit(attend):
    shards = [shard(x) for x in inputs(torch.float32)]

    def layer(*qkv):
        return attend(*qkv, causal=True, dropout_p=0.1)

    def under_autocast(*qkv):
        with torch.autocast("cpu"):
            return layer(*qkv)

    def both_passes(function):
        torch.manual_seed(DROPOUT_SEED)
        out = function(*shards)
        return out, *torch.autograd.grad(out.square().sum(), shards)

    expected = both_passes(lambda *qkv: layer(*(x.bfloat16() for x in qkv)))
    for function in (
        under_autocast,
        lambda *qkv: checkpoint(under_autocast, *qkv, use_reentrant=False),
        torch.compile(under_autocast, backend="aot_eager"),
    ):
        assert all(map(torch.equal, both_passes(function), expected))


@both
@on_ranks(2)
def test_results_of_asynchronous_collectives_are_taken(attend):
    def both_passes(prepare):
        x = torch.randn(1, 8, 2, 8, generator=torch.Generator().manual_seed(seeds(1).start))
        q = prepare(x).requires_grad_()
        out = attend(q, prepare(x), prepare(x), causal=True)
        return out, *torch.autograd.grad(out, q, prepare(x))

    lazy = both_passes(lambda x: collectives.all_reduce(x, "max", dist.group.WORLD))
    assert all(map(torch.equal, lazy, both_passes(torch.clone)))


@on_ranks(2, 4)
def test_shards_balance_causal_work_and_come_back_in_order():
    positions = torch.arange(48)
    work = unshard(shard(positions, dim=0).sum()[None], dim=0)
    assert len(work.unique()) == 1
    for whole in positions[None] % 3 == 0, positions[None, :44].short(), torch.randn(2, 4, 3):
        assert torch.equal(unshard(shard(whole)), whole)


@both
def test_one_rank_on_the_device(attend, device):
    backend = "gloo" if device.type == "cpu" else "nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        exact.assert_both_passes(
            lambda *qkv: unshard(attend(*map(shard, qkv), causal=True)),
            lambda *qkv: exact.attention(*qkv, causal=True)[0],
            *inputs(torch.bfloat16),
        )
    finally:
        dist.destroy_process_group()
