"""Models and arguments about which an adapter that guesses would be wrong."""

import pytest
import torch
import transformers
from transformers import AttentionInterface, masking_utils
from transformers_sweep import inputs
from transformers_sweep.compare import differences, infer, train, watching
from transformers_sweep.shrink import model_class, tiny_config, tiny_model

import flash_attn_hip
from flash_attn_hip.transformers import _attention

flash_attn_hip.transformers.register()

OURS = "hip_attention"
ATTENTIONS = AttentionInterface()


def build(model_type, implementation=OURS, **changes):
    return tiny_model(model_class(model_type), tiny_config(model_type, **changes), implementation)


def tokens(*shape):
    return torch.randint(110, 150, shape)


def assert_as_eager(model_type, batch, run=train, **changes):
    with watching() as watch:
        got = run(build(model_type, **changes), batch)
    assert watch.calls
    assert not differences(got, run(build(model_type, "eager", **changes), batch))


@pytest.mark.parametrize("model_type", ["pegasus_x", "nllb-moe"])
def test_a_decoder_whose_layers_deny_being_causal_does_not_see_the_future(model_type):
    batch = {"input_ids": tokens(1, 8), "decoder_input_ids": torch.tensor([[5, 6, 7, 8]])}
    changed = batch | {"decoder_input_ids": torch.tensor([[5, 6, 7, 9]])}
    model = build(model_type)
    before, after = model(**batch).logits, model(**changed).logits
    torch.testing.assert_close(before[:, :3], after[:, :3])
    assert not torch.allclose(before[:, 3], after[:, 3])
    assert_as_eager(model_type, batch)


def test_an_unpadded_encoder_whose_layers_have_no_flag():
    assert_as_eager("clap_text_model", {"input_ids": tokens(2, 9)})


def test_cross_attention_without_a_mask():
    batch = {"input_ids": tokens(2, 9), "cross_attention_states": torch.randn(2, 9, 64)}
    assert_as_eager("mllama_text_model", batch)


@pytest.mark.parametrize("pads", [0, 3])
def test_sparse_layers_see_only_the_blocks_that_they_select(pads):
    batch = {"input_ids": tokens(1, 32), "attention_mask": (torch.arange(32) >= pads)[None].long()}
    assert_as_eager("minimax_m3_vl_text", batch, index_block_size=4, index_topk_blocks=2)
    sparse, dense = (build("minimax_m3_vl_text", index_topk_blocks=x) for x in (2, 8))
    assert differences(infer(sparse, batch), infer(dense, batch))


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize(
    ("model_type", "first_position"),
    [("bert", 0), ("electra", 0), ("roberta", 2), ("llama", 1), ("mistral", 0)],
)
def test_sequences_packed_by_positions_alone_stay_apart(model_type, first_position, use_cache):
    assert_apart(model_type, inputs.packed([5, 7], first_position) | {"use_cache": use_cache})


@pytest.mark.parametrize("model_type", ["modernbert", "llama4_text"])
def test_lengths_part_the_sequences_of_a_model_that_keeps_its_positions_to_itself(model_type):
    assert_apart(model_type, inputs.packed([5, 7]) | inputs.boundaries([5, 7]))


def assert_apart(model_type, batch):
    parts = zip(
        *(batch[name].split([5, 7], 1) for name in ("input_ids", "position_ids")), strict=True
    )
    eager = build(model_type, "eager")
    apart = torch.cat([eager(input_ids=ids, position_ids=at)[0] for ids, at in parts], 1)
    torch.testing.assert_close(build(model_type)(**batch)[0], apart, rtol=1e-4, atol=1e-4)


def test_a_model_that_extends_its_mask():
    assert_as_eager("deepseek_v4", {"input_ids": tokens(2, 20)})


def test_a_model_that_slices_its_mask_for_layers_with_shared_keys():
    assert_as_eager("gemma4_text", {"input_ids": tokens(2, 12), "logits_to_keep": 3}, infer)


def test_a_model_that_asks_about_its_packed_mask():
    batch = inputs.packed([5, 7], first_position=1) | {"use_cache": False}
    assert_as_eager("paligemma", batch)
    assert_as_eager("paligemma", batch | {"token_type_ids": (batch["position_ids"] > 3).long()})


@pytest.mark.parametrize("model_type", ["git", "deberta-v2", "bloom", "gpt_neo"])
def test_a_model_with_its_own_attention_is_refused_and_the_advice_works(model_type):
    message = f'{model_type} has attention code of its own; load this model with "eager"'
    with pytest.raises(ValueError, match=message):
        build(model_type)(tokens(1, 4))
    model = build(model_type, "eager")
    with pytest.raises(ValueError, match=message):
        model.set_attn_implementation(OURS)
    assert model(tokens(1, 4))[0].isfinite().all()


def test_a_part_with_its_own_attention_keeps_it_and_is_named():
    with pytest.warns(UserWarning, match="leaves out .*: sam_vision_model"):
        build("sam")


def test_a_head_dim_over_512_is_refused():
    with pytest.raises(ValueError, match=r'head dim of 528; .* up to 512, .* "eager"'):
        build("llama", head_dim=528)(tokens(1, 4))
    assert_as_eager("llama", {"input_ids": tokens(1, 4)}, head_dim=512)


@pytest.mark.parametrize(
    ("model_type", "sizes", "head_dims"),
    [
        (
            "gemma4_text",
            {"head_dim": 256, "per_layer_config": {1: {"head_dim": 512}, 3: {"head_dim": 512}}},
            {(256, 256), (512, 512)},
        ),
        (
            "deepseek_v32",
            {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
            | {"qk_head_dim": 192, "head_dim": 64, "index_head_dim": 128},
            {(192, 128)},
        ),
        ("deepseek_v4", {"head_dim": 512, "index_head_dim": 128}, {(512, 512)}),
    ],
)
def test_models_with_their_real_head_dims(model_type, sizes, head_dims, monkeypatch):
    seen, attend = set(), _attention.flash_attn_func

    def noting(q, k, v, **options):
        seen.add((q.shape[-1], v.shape[-1]))
        return attend(q, k, v, **options)

    monkeypatch.setattr(_attention, "flash_attn_func", noting)
    batch = {"input_ids": tokens(2, 30)}
    assert_as_eager(model_type, batch, **sizes)
    assert seen == head_dims
    ours, eager = (
        build(model_type, name, **sizes).eval().generate(**batch, max_new_tokens=4, do_sample=False)
        for name in (OURS, "eager")
    )
    assert torch.equal(ours, eager)


def test_a_packed_batch_that_the_mask_does_not_follow_is_refused():
    """DeepSeek V4 compresses its keys across the boundaries."""
    with pytest.raises(ValueError, match="pad the batch, since this model's mask does not follow"):
        build("deepseek_v4")(**inputs.packed([6, 7]), **inputs.boundaries([6, 7]))


def test_packed_lengths_that_leave_out_the_cache_are_refused():
    model = build("llama")
    cache = transformers.DynamicCache(config=model.config)
    model(tokens(1, 3), cache=cache)
    with pytest.raises(ValueError, match="layer of 15 keys does not follow packed sequences"):
        model(**inputs.packed([5, 7]), **inputs.boundaries([5, 7]), cache=cache)


def test_packed_lengths_that_fall_short_are_refused_even_after_a_change_in_place():
    model, batch = build("modernbert"), inputs.packed([5, 7]) | inputs.boundaries([5, 7])
    model(**batch)
    batch["cu_seq_lens_q"][-1] = 10
    with pytest.raises(ValueError, match="layer of 12 keys does not follow packed sequences"):
        model(**batch)


def test_packed_lengths_may_leave_out_padding_at_the_end():
    model, batch = build("llama"), inputs.packed([5, 7, 4])
    got = model(batch["input_ids"], **inputs.boundaries([5, 7])).logits
    expected = model(**batch).logits
    torch.testing.assert_close(got[:, :12], expected[:, :12], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(("lengths", "pads"), [([5, 7], 4), ([5, 7, 4], 4), ([5, 7, 4], 0)])
def test_packed_lengths_hold_beside_a_mask_of_padding(lengths, pads, is_compiled):
    model, batch = build("llama"), inputs.packed([5, 7, 4])
    mask = (torch.arange(16) < 16 - pads).long()[None]
    run = torch.compile(model, fullgraph=True, backend="eager") if is_compiled else model
    got = run(**batch, **inputs.boundaries(lengths), attention_mask=mask).logits
    torch.testing.assert_close(got[:, :12], model(**batch).logits[:, :12], rtol=1e-4, atol=1e-4)


def test_a_mask_from_the_caller_is_obeyed_though_positions_restart():
    mask = torch.randn(1, 1, 12, 12)
    assert_as_eager("llama", inputs.packed([5, 7]) | {"attention_mask": mask})


def test_packed_lengths_hold_beside_a_mask_from_the_caller():
    batch, model = inputs.packed([5, 7]), build("llama")
    causal = torch.ones(1, 1, 12, 12, dtype=torch.bool).tril()
    got = model(**batch, **inputs.boundaries([5, 7]), attention_mask=causal).logits
    torch.testing.assert_close(got, model(**batch).logits, rtol=1e-4, atol=1e-4)


def test_a_keyword_that_no_layer_knows_passes():
    assert_as_eager("llama", {"input_ids": tokens(1, 4), "num_items_in_batch": 4})


class Layer(torch.nn.Module):
    """As in a model from outside the library."""

    is_causal = True

    def forward(self, x, mask=None, **options):
        return ATTENTIONS[OURS](self, x, x, x, mask, **options)[0].transpose(1, 2)


def attend(x, mask=None, **options):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x, mask, **options)


def mask_for(create):
    class Config(transformers.PreTrainedConfig):
        pass

    return create(Config(attn_implementation=OURS), torch.zeros(1, 6, 8), None, cache=None)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_tower_takes_only_lengths_that_count_its_own_tokens(is_compiled):
    x, tower = torch.randn(2, 2, 8, 8), Layer()
    tower.is_causal = False
    run = torch.compile(tower, fullgraph=True, backend="eager") if is_compiled else tower
    torch.testing.assert_close(run(x, **inputs.boundaries([5, 4, 3])), attend(x))
    got = run(x, **inputs.boundaries([5, 3, 8]))
    torch.testing.assert_close(got[:1, :, :5], attend(x[:1, :, :5]))


def test_an_unknown_argument_is_refused():
    class Sparse(Layer):
        def forward(self, x):
            return super().forward(x, top_keys=torch.zeros(1, 6))

    with pytest.raises(ValueError, match="invalid `top_keys`: Sparse passes it"):
        Sparse()(torch.randn(1, 2, 6, 8))


def test_a_selection_of_keys_without_its_mask_is_refused():
    with pytest.raises(ValueError, match="invalid `block_indices`: Layer passes it"):
        Layer()(torch.randn(1, 2, 6, 8), block_indices=torch.zeros(1, 6))


def test_a_foreign_layer_is_taken_at_its_flag_only_if_it_asked_for_no_mask():
    x = torch.randn(1, 2, 6, 8)
    torch.testing.assert_close(Layer()(x), attend(x, is_causal=True))
    without_a_flag, _ = ATTENTIONS[OURS](torch.nn.Module(), x, x, x, None)
    torch.testing.assert_close(without_a_flag.transpose(1, 2), attend(x, is_causal=True))
    torch.testing.assert_close(
        Layer()(x, mask_for(masking_utils.create_bidirectional_mask)), attend(x)
    )
    causal = mask_for(masking_utils.create_causal_mask)
    torch.testing.assert_close(Layer()(x, causal, is_causal=False), attend(x, is_causal=True))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_foreign_layer_in_one_of_the_librarys_encoders_is_not_taken_at_its_flag(is_compiled):
    x, layer = torch.randn(1, 2, 6, 8), Layer()
    layer.config = transformers.BertConfig(attn_implementation=OURS)

    def encode(x):
        return layer(x, masking_utils.create_bidirectional_mask(layer.config, x[:, 0], None))

    run = torch.compile(encode, fullgraph=True, backend="eager") if is_compiled else encode
    torch.testing.assert_close(run(x), attend(x))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_change_to_the_mask_in_place_is_obeyed(mode):
    x = torch.randn(1, 2, 6, 8)
    allowed = torch.ones(6, 6, dtype=torch.bool).tril()
    allowed[:, 4] = True
    with mode():
        mask = mask_for(masking_utils.create_causal_mask)
        mask[..., 4] = 0
        torch.testing.assert_close(Layer()(x, mask), attend(x, allowed))


def test_dropout_applies_only_in_training():
    x, layer = torch.randn(1, 2, 6, 8), Layer()
    assert not torch.allclose(layer(x, dropout=0.5), layer(x))
    assert torch.equal(layer.eval()(x, dropout=0.5), layer(x))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_writes_no_mask(is_reentrant):
    batch = inputs.padded({"input_ids": tokens(2, 13)}, "right")
    models = build("mistral").train(), build("mistral", "eager").train()
    models[0].gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    with watching() as watch:
        for model in models:
            model(**batch, use_cache=False).logits[:, :8].square().mean().backward()
    assert watch.calls == 4 and not watch.square_masks
    ours, eager = ([x.grad for x in model.parameters()] for model in models)
    torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-5)
