"""By the cycle model, no main loop falls back, and the forward pass stays ahead of Triton's."""

import os
import shutil
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "benches"))

from main_loops import decoding, ours, peer
from main_loops.chips import CHIPS, VARIATIONS

IS_FULL = bool(os.environ.get("FLASH_ATTN_HIP_TEST_FULL"))
UNITS = [x for x in ours.recorded() if IS_FULL or x[1:] in [("bf16", 128), ("fp16", 64)]]
# Another build of the same compiler may order a few instructions differently.
SLACK = 2
# The least that the forward pass and the five-product dK/dV kernel reach in bf16 at head dim 128.
TARGETS = {"gfx90a": (90, 80), "gfx942": (85, 65), "gfx950": (80, 62)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not shutil.which("llvm-objdump-22"):
        pytest.skip("install llvm-22")
    ours.dump(path := tmp_path_factory.mktemp("kernels"))
    return path


@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: "-".join(map(str, unit)))
def test_no_kernel_is_less_busy_than_the_table_says(folder, unit):
    timings = zip(
        ours.KERNELS, ours.time_unit(folder, unit, {}), ours.recorded()[unit], strict=True
    )
    assert [(name, x, least) for name, x, least in timings if x.busy < least - SLACK] == []


def test_the_table_has_every_plain_unit(folder):
    names = {path.name.replace("-generic", "") for path in folder.glob("gfx*_five_products.co")}
    assert names == {"{}-{}_d{}_five_products.co".format(*unit) for unit in ours.recorded()}


@pytest.mark.parametrize("family", TARGETS)
def test_the_targets_are_met(folder, family):
    forward, *_, band_dkv, _ = ours.time_unit(folder, (family, "bf16", 128), {})
    assert forward.busy >= TARGETS[family][0] and band_dkv.busy >= TARGETS[family][1]


@pytest.mark.parametrize("family", TARGETS)
def test_the_widest_forward_pass_keeps_the_matrix_unit_busy(folder, family):
    forward, *_ = ours.time_unit(folder, (family, "bf16", 512), {})
    assert forward.busy >= 55


@pytest.mark.parametrize(("family", "fp8"), [("gfx90a", 0.7), ("gfx942", 1.25), ("gfx950", 1.5)])
def test_decoding_keeps_up_with_memory(folder, family, fp8):
    wide, narrow = decoding.over_memory(folder, (family, "bf16", 128), {})
    assert wide >= 1.5 and narrow >= fp8


# Three quarters of what the plain forward, dQ and dK/dV kernels of the first release reached.
@pytest.mark.parametrize(
    ("family", "least"),
    [("gfx90a", (63, 64.5, 54.75)), ("gfx942", (52.5, 51.75, 40.5)), ("gfx950", (43.5, 45, 37.5))],
)
def test_a_prefetched_bias_or_mask_keeps_the_matrix_unit_busy(folder, family, least):
    found = ours.time_prefetching(folder, (family, "bf16", 128))
    for loops, own_least in zip(found, least, strict=True):
        assert len(loops) == 2 and min(x.busy for x in loops) >= own_least, found


@pytest.mark.parametrize(
    "unit", [x for x in UNITS if x[2] in (64, 128)], ids=lambda unit: "-".join(map(str, unit))
)
def test_the_loop_over_whole_listed_blocks_is_within_5_points_of_the_dense_one(folder, unit):
    pairs = ours.time_sparse(folder, unit)
    assert all(sparse.busy >= dense.busy - 5 for dense, sparse in pairs), pairs


# Triton takes half a minute to compile for each family.
@pytest.mark.parametrize("family", CHIPS if IS_FULL else ["gfx942"])
def test_the_forward_pass_is_busier_than_tritons(folder, family):
    for changes in [{}, *({name: value} for name, value in VARIATIONS.items() if IS_FULL)]:
        forward = ours.time_unit(folder, (family, "bf16", 128), changes)[0]
        assert forward.busy > peer.best_forward(family, folder, changes).busy, changes


def test_the_model_sees_a_slower_chip(folder):
    """A model that ignored its figures would pass the tests above for ever."""
    unit = "gfx942", "bf16", 128
    usual, slow = (ours.time_unit(folder, unit, x)[3] for x in ({}, {"load_latency": 20_000}))
    assert slow.busy < usual.busy / 2 and slow.idle["loads"] > 50
