"""Block lists, and FlexAttention's `BlockMask`."""

import functools
import inspect
import math

import exact
import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as theirs
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, create_mask

import flash_attn_hip
from flash_attn_hip import BlockLists, flash_attn_func, flash_attn_varlen_func, flex_attention

QUERIES, KEYS = 300, 420
DOCUMENT = torch.tensor([0] * 150 + [1] * 20 + [2] * 250)
PREFIX = torch.tensor([10, 290])


def causal(b, h, q, kv):
    return q >= kv


MASK_MODS = {
    "causal": causal,
    # It would index past its tensor in the last blocks.
    "documents": lambda b, h, q, kv: DOCUMENT[q] == DOCUMENT[kv],
    "prefix": lambda b, h, q, kv: (kv < PREFIX[b]) | (q >= kv),
    "windows": lambda b, h, q, kv: (q - kv).abs() < 30 + 70 * h,
    "empty rows": lambda b, h, q, kv: (q > 200) & (kv % 3 == 0),
}


def block_mask(mask_mod, batch=2, heads=4, **options):
    return create_block_mask(mask_mod, batch, heads, QUERIES, KEYS, "cpu", **options)


def inputs(dtype=torch.float32):
    return exact.leaves((2, 4, QUERIES, 32), (2, 2, KEYS, 32), (2, 2, KEYS, 32), dtype=dtype)


def ours(mask, **options):
    return functools.partial(flex_attention, block_mask=mask, enable_gqa=True, **options)


def written_out(mask, **options):
    """Take a `mask_mod`, or a dense mask."""
    dense = create_mask(mask, 2, 4, QUERIES, KEYS, "cpu") if callable(mask) else mask

    def attend(*qkv):
        swapped = (x.transpose(1, 2) for x in qkv)
        out, _ = exact.attention(*swapped, mask=dense, alignment="top_left", **options)
        return out.transpose(1, 2)

    return attend


def spread(blocks, size, queries=QUERIES, keys=KEYS):
    return blocks.repeat_interleave(size, -2).repeat_interleave(size, -1)[..., :queries, :keys]


def test_it_has_the_arguments_of_pytorchs():
    own, wanted = (
        [(x.name, x.kind, x.default) for x in inspect.signature(f).parameters.values()]
        for f in (flex_attention, theirs.flex_attention)
    )
    assert own[: len(wanted)] == wanted


@pytest.mark.parametrize("size", [64, 128, (128, 64), 256])
@pytest.mark.parametrize("name", MASK_MODS)
def test_both_passes_are_exact(name, size):
    mask = block_mask(MASK_MODS[name], BLOCK_SIZE=size)
    dtype = torch.bfloat16 if size == 128 else torch.float32
    exact.assert_both_passes(ours(mask), written_out(MASK_MODS[name]), *inputs(dtype))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("mask", [None, "prefix", "empty rows"])
@torch.no_grad()
def test_the_results_are_those_of_pytorchs(mask):
    qkv, mask = [x.detach() for x in inputs()], mask and block_mask(MASK_MODS[mask])
    options = {"block_mask": mask, "scale": 0.3, "enable_gqa": True}
    got, aux = flex_attention(*qkv, **options, return_aux=AuxRequest(lse=True, max_scores=True))
    torch.testing.assert_close(got, theirs.flex_attention(*qkv, **options))
    scores = qkv[0] @ qkv[1].repeat_interleave(2, 1).mT * 0.3
    if mask is not None:
        visible = create_mask(mask.mask_mod, 2, 4, QUERIES, KEYS, "cpu")
        scores = scores.masked_fill(~visible, -math.inf)
    torch.testing.assert_close(tuple(aux), (scores.logsumexp(-1), scores.amax(-1)))
    torch.testing.assert_close(flex_attention(*qkv, **options, return_lse=True), (got, aux.lse))


def test_shared_tables_still_give_mask_mod_each_sequence_and_head():
    def mask_mod(b, h, q, kv):
        return (q + kv + b + 2 * h) % 5 > 1

    exact.assert_both_passes(ours(block_mask(mask_mod, 1, 1)), written_out(mask_mod), *inputs())
    mask = block_mask(causal, None, None)
    shared = BlockLists.from_block_mask(mask, 2, 4)
    assert shared.offsets.shape[:2] == (1, 1) and len(shared.bit_masks) == mask.kv_num_blocks.sum()


def test_the_tables_decide_outside_partial_blocks_and_may_be_in_any_order():
    counts, unsorted = exact.indices(2, 0, 1), exact.indices(3, 1, 7, -5, 9, 9, 0, 8, 8).view(3, 3)
    whole = exact.indices(0, 1, 1), exact.indices(-1, 3, 2).view(3, 1)
    tables = [x[None, None] for x in (counts, unsorted, *whole)]
    options = {"seq_lengths": (QUERIES, KEYS), "compute_q_blocks": False}
    mask = BlockMask.from_kv_blocks(*tables, mask_mod=lambda b, h, q, kv: kv % 2 == 0, **options)
    kinds = spread(torch.tensor([[0, 1, 0, 1], [0, 0, 0, 2], [1, 0, 2, 0]]), 128)
    dense = (kinds == 2) | ((kinds == 1) & (torch.arange(KEYS) % 2 == 0))
    exact.assert_both_passes(ours(mask), written_out(dense), *inputs())
    without_mask_mod = BlockMask.from_kv_blocks(*tables, **options)
    exact.assert_both_passes(ours(without_mask_mod), written_out(kinds > 0), *inputs())


def test_a_bias_a_softcap_and_alibi_stand_in_for_a_score_mod():
    options = {"softcap": 3.0, "alibi_slopes": torch.rand(4) / 10}
    exact.assert_both_passes(
        lambda q, k, v, bias: ours(block_mask(causal), bias=bias, **options)(q, k, v),
        lambda q, k, v, bias: written_out(causal, bias=bias, **options)(q, k, v),
        *inputs(),
        *exact.leaves((4, QUERIES, KEYS)),
    )


def test_keys_that_the_batch_shares_are_broadcast():
    q, k, v = inputs()
    attend = written_out(causal)
    exact.assert_both_passes(
        ours(block_mask(causal)),
        lambda q, k, v: attend(q, k.expand(2, -1, -1, -1), v.expand(2, -1, -1, -1)),
        *(q, k[:1], v[:1]),
    )


def test_mask_mod_is_evaluated_once_and_only_on_partial_blocks(monkeypatch):
    from flash_attn_hip._torch.sparse import block_mask as conversion

    sizes = []

    def recording(mask_mod, *sizes_and_device):
        sizes.append(math.prod(sizes_and_device[:4]))
        return create_mask(mask_mod, *sizes_and_device)

    monkeypatch.setattr(conversion, "create_mask", recording)
    mask = block_mask(MASK_MODS["documents"])
    with torch.inference_mode():
        ours(mask)(*inputs())
    for _layer in range(3):
        ours(mask)(*inputs()).sum().backward()
    assert sum(sizes) == mask.kv_num_blocks.sum() * 128**2


class Sliding(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.tensor(0))
        self.width = 400

    def sees(self, b, h, q, kv):
        return (kv <= q + self.offset) & self.is_near(q, kv)

    def is_near(self, q, kv):
        return q - kv < self.width


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_in_what_mask_mod_reads_is_noticed(mode):
    with mode():
        qkv, state, step = [x.detach() for x in inputs()], Sliding(), 1
        everything = block_mask(lambda b, h, q, kv: (q + kv) % 2 == 0, None, None)
        tables = everything.kv_num_blocks, everything.kv_indices
        mask_mod = theirs.and_masks(state.sees, lambda b, h, q, kv: kv % step == 0)
        mask = BlockMask.from_kv_blocks(*tables, mask_mod=mask_mod, seq_lengths=(QUERIES, KEYS))

        def check(dense=None):
            attend = written_out(mask.mask_mod if dense is None else dense)
            exact.assert_close(ours(mask)(*qkv), attend(*map(exact.widened, qkv)))

        check()
        state.offset += 50
        check()
        state.offset = torch.tensor(7)
        check()
        state.width = 20
        check()
        step = 2
        check()
        mask.mask_mod = causal
        check()
        mask.kv_num_blocks.clamp_(max=1)
        check(create_mask(causal, 1, 1, QUERIES, KEYS, "cpu") & (torch.arange(KEYS) < 128))


def test_autocast_casts_the_inputs():
    qkv, attend = inputs(), ours(block_mask(causal))
    with torch.autocast("cpu", torch.bfloat16):
        out = attend(*qkv)
    assert torch.equal(out, attend(*(x.bfloat16() for x in qkv)))
    assert torch.autograd.grad(out.sum(), qkv[0])[0].dtype == torch.float32


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_code_follows_each_new_mask(fullgraph):
    def model(mask, q, k, v):
        return flex_attention(q * 2, k, v, block_mask=mask, enable_gqa=True) / 2

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=fullgraph)
    for cut in (100, 256):
        document = (torch.arange(KEYS) >= cut).int()

        def mask_mod(b, h, q, kv, *, document=document):
            return document[q] == document[kv]

        attend = written_out(mask_mod)
        exact.assert_both_passes(
            functools.partial(compiled, block_mask(mask_mod, None, None)),
            lambda q, k, v, attend=attend: attend(q * 2, k, v) / 2,
            *inputs(),
        )


@pytest.mark.parametrize("shape", [(5, 7), (4, 5, 7), (2, 1, 5, 7), (2, 2, 5, 7), (2, 4, 5, 7)])
def test_lists_from_a_tensor_of_blocks_are_exact(device, shape):
    blocks = torch.rand(shape) < 0.4
    dense = spread(blocks.repeat_interleave(2, 1) if shape[1] == 2 else blocks, 64)
    exact.assert_both_passes(
        ours(BlockLists.from_blocks(blocks, 64)), written_out(dense), *inputs()
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_block_mask_on_the_device(device, dtype):
    mask = create_block_mask(MASK_MODS["windows"], 2, 4, QUERIES, KEYS, device)
    dense = create_mask(mask.mask_mod, 2, 4, QUERIES, KEYS, device)
    exact.assert_both_passes(ours(mask), written_out(dense), *inputs(dtype))


def test_making_them_never_waits_for_a_value():
    """A meta tensor has none."""
    assert BlockLists.from_blocks(
        torch.ones(3, 4, 5, dtype=torch.bool, device="meta")
    ).offsets.is_meta

    def step(q, k, v, scores):
        return ours(BlockLists.from_blocks(scores > 0))(q, k, v)

    qkv, scores = inputs(), torch.randn(2, 4, 3, 4)
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(*qkv, scores), step(*qkv, scores))


def test_flash_attns_functions_take_lists_beside_their_other_options(device):
    blocks, options = torch.rand(5, 7) < 0.6, {"causal": True, "window_size": (200, -1)}
    lists, qkv = BlockLists.from_blocks(blocks, 64), exact.qkv(queries=QUERIES, keys=KEYS)

    def expected(*qkv):
        return exact.attention(*qkv, mask=spread(blocks, 64), **options)[0]

    def packed(*qkv):
        starts = exact.indices(0, QUERIES, 2 * QUERIES), exact.indices(0, KEYS, 2 * KEYS)
        flat = (x.flatten(0, 1) for x in qkv)
        out = flash_attn_varlen_func(*flat, *starts, QUERIES, KEYS, block_lists=lists, **options)
        return out.unflatten(0, (2, QUERIES))

    batched = functools.partial(flash_attn_func, block_lists=lists, **options)
    exact.assert_both_passes(batched, expected, *qkv)
    exact.assert_both_passes(packed, expected, *qkv)
    mapped = torch.vmap(batched)(*(torch.stack([x, x]) for x in qkv))
    assert torch.equal(mapped[1], batched(*qkv))


def test_numpy_arrays_take_bit_masks_from_packbits():
    q, k, v = np.random.randn(3, 1, 64, 1, 8).astype(np.float32)
    visible = np.random.rand(1, 64, 64) < 0.5
    bits, zero = np.packbits(visible, -1, bitorder="little"), np.zeros(1, np.int32)
    lists = BlockLists(64, np.array([0, 1], np.int32), zero, zero, bits)
    got, wanted = (
        flash_attn_hip.backward(flash_attn_hip.forward(q, k, v, **options), q).dk
        for options in ({"block_lists": lists}, {"mask": visible})
    )
    np.testing.assert_array_equal(got, wanted)


def with_index(index, size):
    tables = exact.indices(1).expand(1, 1, 3), exact.indices(index).expand(1, 1, 3, 1)
    options = {"seq_lengths": (QUERIES, KEYS), "compute_q_blocks": False}
    return BlockMask.from_kv_blocks(*tables, BLOCK_SIZE=(128, size), **options)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (
            lambda: {"score_mod": lambda *x: x[0]},
            ValueError,
            "`score_mod`.*bias.*softcap.*alibi_sl",
        ),
        (lambda: {"kernel_options": {"BLOCK_M": 64}}, ValueError, "`kernel_options`.*BLOCK_M"),
        (lambda: {"return_lse": True, "return_aux": AuxRequest()}, ValueError, "`return_lse`"),
        (lambda: {"enable_gqa": False}, ValueError, "`key`: it has 2 heads.*enable_gqa"),
        (lambda: {"block_mask": torch.ones(3, 4)}, TypeError, "`block_mask`: it is a Tensor"),
        (lambda: {"block_mask": block_mask(causal, 3)}, ValueError, "`block_mask`.*B=2 and H=4"),
        (lambda: {"block_mask": block_mask(causal, BLOCK_SIZE=32)}, ValueError, r"\(32, 32\).*64"),
        (
            lambda: {"block_mask": create_block_mask(causal, 1, 1, 384, KEYS, "cpu")},
            ValueError,
            "`block_mask`: it is for 384 queries.*300",
        ),
        (lambda: {"block_mask": with_index(4, 128)}, ValueError, "`block_indices`.* is 4"),
        (lambda: {"block_mask": with_index(2, 256)}, ValueError, "`block_indices`.* is 4"),
        (lambda: {"block_mask": with_index(-1, 128)}, ValueError, "`block_indices`.* is -1"),
        (lambda: {"block_mask": BlockLists.from_blocks(torch.ones(3, 4))}, TypeError, "`blocks`"),
        (
            lambda: {"block_mask": BlockLists.from_blocks(torch.ones(3, 4) > 0, 64)},
            ValueError,
            "`block_offsets`.*for blocks of 64",
        ),
        (
            lambda: {"block_mask": BlockLists(128, *[exact.indices(0, 0, 0, 0)] * 3)},
            TypeError,
            "`bit_masks`: it is None",
        ),
    ],
)
def test_what_it_cannot_do_is_refused(options, error, words):
    with pytest.raises(error, match=words):
        flex_attention(*inputs(), **{"enable_gqa": True} | options())
