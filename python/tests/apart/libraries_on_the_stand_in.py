"""Real libraries, unedited, on the stand-in.

The tests patch three checks of transformers, and nothing else. It uses flash attention only if it
finds a GPU, and hands out its block table only then. And its models with sinks list the kernels
that they trust to have sinks, without `flash_attention_2`.
"""

from unittest import mock

import pytest
import tiny_models
import torch
from tiny_models import assert_alike, both_passes, in_one_batch, language_model, one_at_a_time
from transformers.generation.continuous_batching import initialization
from transformers.models.gpt_oss import GptOssPreTrainedModel
from transformers.utils import import_utils
from watching import kernel_calls

import flash_attn_hip


@pytest.fixture(autouse=True, scope="module")
def _transformers_finds_a_gpu():
    with mock.patch.object(import_utils, "is_torch_cuda_available", return_value=True):
        import_utils.is_flash_attn_2_available.cache_clear()
        # It remembers the answer, so nothing else is told of a GPU.
        assert import_utils.is_flash_attn_2_available()
        assert import_utils.is_flash_attn_2_available(kernels_fallback_ok=True)


@pytest.fixture(autouse=True)
def _gpt_oss_takes_flash_attention_2(monkeypatch):
    monkeypatch.setattr(GptOssPreTrainedModel, "_compatible_flash_implementations", None)


def test_the_unet_of_diffusers_ignores_the_backend_and_needs_the_switch():
    model, run = tiny_models.unet()
    expected = both_passes(model, run)
    model.set_attention_backend("flash")
    with flash_attn_hip.activate(), kernel_calls() as calls:
        assert_alike(both_passes(model, run), expected)
    assert calls["forward"] == calls["backward"] == flash_attn_hip.summary(reset=True).taken > 0


@pytest.mark.parametrize("name", ["flux", "wan"])
def test_the_flash_backend_of_diffusers(name):
    model, run = getattr(tiny_models, name)()
    expected = both_passes(model, run)
    model.to(torch.bfloat16).set_attention_backend("flash")
    with kernel_calls() as calls:
        assert_alike(both_passes(model, run), expected, tolerance=0.03)
    assert calls["forward"] == calls["backward"] > 0


@pytest.mark.parametrize("name", tiny_models.LANGUAGE_MODELS)
def test_flash_attention_2_in_transformers(name):
    def results(implementation):
        model = language_model(name, implementation)
        return both_passes(model, lambda: model(tokens, attention_mask=mask).logits[mask])

    tokens, mask = torch.randint(2, 128, (2, 20)), torch.arange(20) < torch.tensor([[20], [13]])
    with kernel_calls() as calls:
        assert_alike(results("flash_attention_2"), results("eager"))
    assert calls == {"forward": 2, "backward": 2}


@pytest.mark.parametrize("name", ["llama", "gpt_oss without windows"])
def test_generate_batch(name):
    model = language_model(name, "flash_attention_2")
    with (
        kernel_calls() as calls,
        mock.patch.object(initialization, "is_torch_xpu_available", lambda: True),
    ):
        got = in_one_batch(model)
    assert got == one_at_a_time(language_model(name, "eager")) and calls["cached"] > 0
