"""By the cycle model, no main loop falls back, and the forward pass keeps up with Triton's."""

import os
import shutil
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "benches"))

from main_loops import ours, peer
from main_loops.chips import CHIPS

IS_FULL = os.environ.get("FLASH_ATTN_HIP_TEST_FULL", "") not in ("", "0")
# Another build of the same compiler may order a few instructions differently.
SLACK = 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not shutil.which("llvm-objdump-22"):
        pytest.skip("install llvm-22")
    ours.dump(path := tmp_path_factory.mktemp("kernels"))
    return path


@pytest.mark.parametrize("unit", ours.UNITS, ids=lambda unit: "-".join(map(str, unit)))
def test_no_kernel_is_less_busy_than_the_manual_says(folder, unit):
    rows = zip(ours.KERNELS, ours.time_unit(folder, unit, {}), ours.stated()[unit], strict=True)
    assert [(name, x, stated) for name, x, stated in rows if x.busy < stated - SLACK] == []


# Triton takes half a minute to compile for each family.
@pytest.mark.parametrize("family", CHIPS if IS_FULL else ["gfx942"])
def test_the_forward_pass_keeps_up_with_tritons(folder, family):
    forward = ours.time_unit(folder, (family, "bf16", 128), {})[0]
    assert forward.busy >= peer.best_forward(family, folder, {}).busy - SLACK


def test_the_model_sees_a_slower_chip(folder):
    """A model that ignored its figures would pass the tests above for ever."""
    unit = "gfx942", "bf16", 128
    usual, slow = (ours.time_unit(folder, unit, x)[2] for x in ({}, {"load_latency": 20_000}))
    assert slow.busy < usual.busy / 2 and slow.idle["loads"] > 50
