"""A tiny random model of every model type in `transformers`, against eager attention.

`transformers_sweep/outcomes.txt` says which checks each type must pass, so none can drop out
unnoticed.
"""

import os
import re
from collections import Counter
from pathlib import Path

import pytest
from seeds import seeds
from transformers import CONFIG_MAPPING
from transformers_sweep.compare import outcome

import flash_attn_hip

flash_attn_hip.transformers.register()

IS_FULL = os.environ.get("FLASH_ATTN_HIP_TEST_FULL", "") not in ("", "0")
WELL_KNOWN = """
    llama llama4_text mistral mixtral qwen2 qwen3 qwen3_moe qwen3_next gemma2 gemma3 gemma4_text
    phi3 gpt2 gpt_neox gptj gpt_oss opt falcon olmo2 granite cohere2 glm4_moe starcoder2 jamba doge
    deepseek_v3 deepseek_v32 deepseek_v4 minimax_m3_vl_text inkling2_text
    bert roberta distilbert modernbert esm clap_text_model t5 t5gemma bart pegasus_x nllb-moe
    vit dinov2 swin detr clip siglip2 llava paligemma mllama qwen2_5_vl qwen2_5_vl_vision
    whisper wav2vec2 bloom deberta-v2 git mamba
""".split()  # noqa: SIM905


def pinned():
    text = (Path(__file__).parent / "transformers_sweep/outcomes.txt").read_text()
    groups = re.findall(r"^\[(.+)\]\n([^[]*)", text, re.M)
    return [(model_type, name) for name, types in groups for model_type in types.split()]


OUTCOMES = dict(pinned())


def test_every_model_type_is_listed_once():
    assert sorted(model_type for model_type, _ in pinned()) == sorted(CONFIG_MAPPING.keys())


def test_the_manual_has_the_counts():
    page = (Path(__file__).parents[2] / "docs/transformers.md").read_text()
    counts = Counter("compared" if x.startswith("plain") else x for x in OUTCOMES.values())
    stated = re.findall(r"^\| (\d+) \| ([a-z ]+) \|", page, re.M)
    assert {name: int(count) for count, name in stated} == counts


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", OUTCOMES if IS_FULL else WELL_KNOWN)
def test_against_eager(model_type):
    for seed in seeds(1):
        assert outcome(model_type, seed) == OUTCOMES[model_type], f"seed {seed}"
