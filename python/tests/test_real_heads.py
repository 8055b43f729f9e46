"""Over all heads of two real models, five products keep tighter limits than the contract's."""

import functools
import os
import sys
from pathlib import Path

import pytest
import torch
from simulated import Gpu

sys.path.append(str(Path(__file__).parents[2] / "benches"))

from compare_accuracy import MODELS, Case, model_inputs, ours, pytorch, worst_head

IS_FULL = bool(os.environ.get("FLASH_ATTN_HIP_TEST_FULL"))
ARCHS = (
    ["gfx908", "gfx90a", "gfx942", "gfx950", "gfx1101", "gfx1201", "sm_80"]
    if IS_FULL
    else ["gfx950"]
)


@functools.cache
def recorded(model):
    case = Case(model, model_inputs(MODELS[model]), causal=True)
    return case, pytorch(case, torch.float64)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("model", MODELS)
def test_the_worst_head(model, arch):
    device, (case, exact) = Gpu(arch).name, recorded(model)
    got = ours(case, "flash-attn-hip", device, "five-products")[1]
    assert worst_head(got, exact, "dq") <= 2.5
    assert worst_head(got, exact, "dk") <= 3.5
