"""Masks without options of their own, and selected blocks, reach the kernels as block lists."""

from unittest import mock

import pytest
import torch
from test_transformers_guesses import assert_as_eager, build, tokens
from transformers import masking_utils
from transformers.models.minimax_m3_vl import modeling_minimax_m3_vl as minimax
from transformers_sweep import inputs
from transformers_sweep.compare import differences, infer, train, watching

from flash_attn_hip._torch.sparse import strips
from flash_attn_hip.transformers import _attention, _masks, _sparse

LENGTH = 400
LONG = {"max_position_embeddings": 1024}
CHUNKS = LONG | {"attention_chunk_size": 150}
SELECTING = LONG | {"index_block_size": 32, "index_topk_blocks": 3}
BATCHES = {
    "plain": lambda: {"input_ids": tokens(2, LENGTH)},
    "left": lambda: inputs.padded({"input_ids": tokens(2, LENGTH)}, "left"),
    "right": lambda: inputs.padded({"input_ids": tokens(2, LENGTH)}, "right"),
}


def spying(module, name):
    return mock.patch.object(module, name, wraps=getattr(module, name))


@pytest.mark.parametrize("kind", BATCHES)
def test_chunks_are_listed_once_and_never_written(kind):
    batch = BATCHES[kind]()
    with watching() as watch, spying(_sparse, "list_strips") as listing:
        got = train(build("llama4_text", **CHUNKS), batch)
    assert (watch.square_masks, listing.call_count) == (0, 1)
    expected = train(build("llama4_text", "eager", **CHUNKS), batch)
    assert not differences(got, expected)


def test_chunks_start_anew_in_each_packed_sequence():
    lengths = [170, 30, 200]
    batch, model = (
        inputs.packed(lengths) | inputs.boundaries(lengths),
        build("llama4_text", **CHUNKS),
    )
    with watching() as watch:
        got = model(**batch).logits
    eager = build("llama4_text", "eager", **CHUNKS)
    expected = [eager(part).logits for part in batch["input_ids"].split(lengths, 1)]
    assert not watch.square_masks
    torch.testing.assert_close(got, torch.cat(expected, 1), rtol=1e-4, atol=1e-5)


def test_a_long_prompt_after_a_cache():
    ids, logits = tokens(1, LENGTH), []
    for model in (build("llama4_text", x, **CHUNKS) for x in ("hip_attention", "eager")):
        cache = model(ids[:, :170], use_cache=True).past_key_values
        logits.append(model(ids[:, 170:], cache=cache).logits)
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-5)


def attend_under(function, x):
    shape = {"batch_size": x.shape[0], "q_length": x.shape[2], "kv_length": x.shape[2]}
    mask = _masks.make_mask(mask_function=function, **shape)
    with watching() as watch:
        got, _ = _attention.attention(torch.nn.Module(), x, x, x, mask)
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x, mask.dense())
    torch.testing.assert_close(got.transpose(1, 2), expected)
    return watch.square_masks


@pytest.mark.parametrize("elements", [1, 1 << 22])
def test_image_blocks_and_a_prefix_in_any_number_of_strips(elements):
    block = torch.full((2, LENGTH), -1)
    block[0, :140], block[1, 100:300], block[1, 350:360] = 0, 0, 1
    function = masking_utils.or_masks(
        masking_utils.causal_mask_function, masking_utils.blockwise_overlay(block)
    )
    with mock.patch.object(strips, "_ELEMENTS_AT_A_TIME", elements):
        assert attend_under(function, torch.randn(2, 2, LENGTH, 8)) == 0


def test_a_real_token_that_sees_no_key_gets_eagers_mean():
    assert attend_under(lambda b, h, q, kv: kv < q, torch.randn(1, 2, LENGTH, 8)) == 1


@pytest.mark.parametrize("kind", BATCHES)
def test_selected_blocks_make_no_square_mask(kind):
    batch = BATCHES[kind]()
    assert_as_eager("minimax_m3_vl_text", batch, **SELECTING)
    model = build("minimax_m3_vl_text", **SELECTING)
    with spying(minimax, "build_attention_mask_from_topk") as writing:
        ours = infer(model, batch)
        assert not writing.called
        model.set_attn_implementation("eager")
        assert not differences(ours, infer(model, batch))
        assert writing.called
