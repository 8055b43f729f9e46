"""`attn_implementation="hip_attention"` against eager attention, in fp32."""

from contextlib import contextmanager

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import flash_attn_hip
from flash_attn_hip.transformers import _masks

flash_attn_hip.transformers.register()

TEXTS = [
    "The lighthouse keeper climbed the stairs each evening, and counted them as he went.",
    "Rain fell on the harbour.",
    "By morning the boats had left, all but one.",
]


@pytest.fixture(
    scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def pretrained(request):
    tokenizer = AutoTokenizer.from_pretrained(request.param)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(
        request.param, dtype=torch.float32, attn_implementation="hip_attention"
    )
    return model, tokenizer


@pytest.fixture(autouse=True)
def _no_mask_is_written_out(request, monkeypatch):
    """Except for one row, and for chunked attention, which is there to test that path."""

    def write_out(arguments, original=_masks.write_out):
        assert arguments["q_length"] == 1 or "chunks" in request.node.name
        return original(arguments)

    monkeypatch.setattr(_masks, "write_out", write_out)


@contextmanager
def eager(model):
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation("hip_attention")


def logits_and_gradients(model, batches):
    """Over the real tokens of all batches."""

    def real(batch):
        logits = model(**batch).logits
        is_real = batch.get("attention_mask", torch.ones(logits.shape[:2])).bool()
        return logits[is_real]

    logits = torch.cat([real(batch) for batch in batches])
    loss = logits.log_softmax(-1)[:, 1:9].sum()
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return logits.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def assert_matches_eager(model, batch, eager_batches=None):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = logits_and_gradients(model, [batch])
    assert any(
        event.name() == "flash_attn_hip::backward"
        for event in profile.profiler.kineto_results.events()
    )
    with eager(model):
        expected = logits_and_gradients(model, eager_batches or [batch])
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding(pretrained, side):
    model, tokenizer = pretrained
    assert_matches_eager(
        model, tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")
    )


@pytest.mark.parametrize("told_by", ["mask", "position_ids", "cu_seq_lens"])
def test_packing(pretrained, told_by):
    model, tokenizer = pretrained
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=told_by == "cu_seq_lens"
    )
    batch = collate([tokenizer(text) for text in TEXTS])
    del batch["labels"]
    # Only without a cache does `transformers` itself look for packed sequences.
    batch["use_cache"] = told_by != "mask"
    assert_matches_eager(model, batch, [tokenizer(text, return_tensors="pt") for text in TEXTS])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(pretrained, cache):
    model, tokenizer = pretrained
    options = {"max_new_tokens": 10, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    for texts in (TEXTS, TEXTS[:1]):
        batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
        tokens = model.generate(**batch, **options, cache_implementation=cache)
        with eager(model):
            assert torch.equal(tokens, model.generate(**batch, **options))


SIZES = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TINY = SIZES | HEADS | {"initializer_range": 0.3, "pad_token_id": 0, "eos_token_id": None}
DECODERS = {
    "window": lambda: transformers.MistralConfig(**TINY, sliding_window=5),
    "softcap": lambda: transformers.Gemma2Config(
        **TINY, sliding_window=5, attn_logit_softcapping=2.0
    ),
    "sinks": lambda: transformers.GptOssConfig(
        **TINY, sliding_window=5, num_local_experts=2, num_experts_per_tok=1
    ),
    "chunks": lambda: transformers.Llama4TextConfig(
        **TINY, attention_chunk_size=6, num_local_experts=2, intermediate_size_mlp=64
    ),
}


def padded(side):
    mask = torch.arange(16) < torch.tensor([[16], [9], [13]])
    mask = mask.flip(1) if side == "left" else mask
    mask[2, 5] = side != "holes"
    return {"input_ids": torch.randint(1, 50, (3, 16)), "attention_mask": mask.long()}


@pytest.mark.parametrize("feature", DECODERS)
def test_other_decoders(feature):
    model = AutoModelForCausalLM.from_config(
        DECODERS[feature](), attn_implementation="hip_attention"
    )
    model.eval()
    for side in ("left", "right", "holes"):
        assert_matches_eager(model, padded(side))
    positions = torch.tensor([[*range(9), *range(7)], [*range(16)], [*range(2), *range(14)]])
    tokens = padded("left")["input_ids"]
    assert_matches_eager(
        model, {"input_ids": tokens, "position_ids": positions, "use_cache": False}
    )

    batch, options = padded("left"), {"max_new_tokens": 8, "do_sample": False}
    with eager(model):
        expected = model.generate(**batch, **options)
    for cache in ("dynamic", "static"):
        assert torch.equal(model.generate(**batch, **options, cache_implementation=cache), expected)


@pytest.mark.parametrize("side", ["left", "right"])
def test_encoders(side):
    sizes = SIZES | {"num_attention_heads": 4, "initializer_range": 0.3, "pad_token_id": 0}
    for config in (
        transformers.BertConfig(**sizes),
        transformers.ModernBertConfig(**sizes, local_attention=6),
    ):
        model = transformers.AutoModelForMaskedLM.from_config(
            config, attn_implementation="hip_attention"
        )
        assert_matches_eager(model.eval(), padded(side))


def test_a_learned_position_bias_and_cross_attention():
    def build(implementation):
        torch.manual_seed(0)
        config = transformers.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=32, num_layers=2)
        return transformers.AutoModelForSeq2SeqLM.from_config(
            config, attn_implementation=implementation
        )

    batch = padded("right") | {"decoder_input_ids": torch.randint(1, 50, (3, 16))}
    batch["decoder_attention_mask"] = batch["attention_mask"]
    results = [
        logits_and_gradients(build(name).eval(), [batch]) for name in ("hip_attention", "eager")
    ]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_a_model_compiles_whole():
    model = AutoModelForCausalLM.from_config(
        DECODERS["window"](), attn_implementation="hip_attention"
    )
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    unpadded = {"input_ids": padded("left")["input_ids"]}
    packed = unpadded | {"position_ids": torch.tensor([[*range(9), *range(7)]])}
    for batch in (padded("left"), unpadded, packed):
        batch["use_cache"] = False
        torch.testing.assert_close(compiled(**batch).logits, model(**batch).logits)
