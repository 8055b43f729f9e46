"""`generate_batch` with `hip_attention` gives the tokens of eager attention."""

import pytest
import tiny_models
import torch
from tiny_models import in_one_batch, language_model, one_at_a_time
from watching import kernel_calls

import flash_attn_hip


@pytest.mark.parametrize("name", tiny_models.LANGUAGE_MODELS)
def test_generate_batch(name):
    flash_attn_hip.transformers.register()
    model = language_model(name, "hip_attention")
    with kernel_calls() as calls:
        got = in_one_batch(model)
    assert got == one_at_a_time(language_model(name, "eager"))
    # transformers keeps a window's keys in a ring, which has no block table.
    has_windows = "sliding_window" in tiny_models.LANGUAGE_MODELS[name]
    assert calls["forward"] > 0 and (calls["cached"] > 0) != has_windows
    assert model.config._attn_implementation == "hip_attention"


@pytest.mark.parametrize("options", [{"page_size": 8}, {"max_blocks_per_request": 0}], ids=str)
def test_generate_batch_without_a_block_table(options):
    flash_attn_hip.transformers.register()
    with kernel_calls() as calls:
        got = in_one_batch(language_model("llama", "hip_attention"), **options)
    assert got == one_at_a_time(language_model("llama", "eager")) and set(calls) == {"forward"}


def test_a_step_that_is_padded_for_a_compiled_graph():
    q, (k, v) = torch.randn(1, 2, 3, 8), torch.zeros(2, 4, 16, 2, 8)
    step = {
        "write_index": [],
        "cu_seq_lens_k": torch.tensor([0, 1, 2, 2], dtype=torch.int32),
        "block_table": torch.tensor([[2], [0], [-1]], dtype=torch.int32),
    }
    layer = torch.nn.Identity().eval()
    out, _ = flash_attn_hip.transformers.attention(
        layer, q, q, q, None, k_cache=k, v_cache=v, **step
    )
    # A request's first token sees only itself.
    torch.testing.assert_close(out[0, :2], q[0].transpose(0, 1)[:2])
    assert not out[0, 2].any() and not v[[1, 3]].any()
