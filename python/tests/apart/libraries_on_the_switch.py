"""Real libraries, unedited, give through the switch what they give with their default attention."""

import pytest
import tiny_models
from tiny_models import assert_alike, both_passes, language_model, one_at_a_time
from watching import kernel_calls

import flash_attn_hip


@pytest.mark.parametrize(
    ("name", "layers"),
    [("vit", 2), ("unet", 8), ("flux", 2), ("wan", 4), ("image_vae", 2), ("video_vae", 2)],
)
def test_both_passes(name, layers):
    model, run = getattr(tiny_models, name)()
    expected = both_passes(model, run)
    flash_attn_hip.summary(reset=True)
    with flash_attn_hip.activate(), kernel_calls() as calls:
        assert_alike(both_passes(model, run), expected)
    assert calls == {"forward": layers, "backward": layers}
    assert flash_attn_hip.summary() == flash_attn_hip.Summary(taken=layers, traced=0, passed_on={})


def test_generating_with_transformers():
    model = language_model("llama", "sdpa")
    expected = one_at_a_time(model)
    with flash_attn_hip.activate(), kernel_calls() as calls:
        assert one_at_a_time(model) == expected
    assert calls == {"forward": 2 * 12 * len(expected)}
