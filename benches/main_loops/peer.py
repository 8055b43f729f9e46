"""Compiles the Triton kernel for a chip, which needs no GPU, and models it like ours."""

from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from .chips import CHIPS
from .model import Timing, time_kernels
from .triton_kernel import forward

# Triton has no generic targets.
ARCHS = {"gfx11": "gfx1100", "gfx12": "gfx1201"}
# Block M, block N, waves and stages.
CONFIGURATIONS = [
    (128, 32, 4, 1), (128, 32, 4, 2), (128, 32, 8, 1), (128, 32, 8, 2),
    (128, 64, 4, 1), (128, 64, 4, 2), (256, 64, 8, 1), (256, 64, 8, 2),
]  # fmt: skip
VERSION = triton.__version__


def best_forward(family: str, folder: Path, changes: dict[str, int]) -> Timing:
    """Model it in bf16 at head dim 128, in its busiest configuration that does not spill."""
    target = GPUTarget("hip", ARCHS.get(family, family), CHIPS[family].lanes)
    signature = dict.fromkeys(["q_base", "k_base", "v_base", "out_base"], "*bf16")
    signature |= {"length": "i32", "scale_log2": "fp32"}
    # What Triton's launcher finds for aligned tensors under 2 GiB, and a length that 16 divides.
    hints = {(n,): [["tt.divisibility", 16], ["tt.pointer_range", 32]] for n in range(4)}
    hints[(4,)] = [["tt.divisibility", 16]]
    timings: list[Timing] = []
    for block_m, block_n, waves, stages in CONFIGURATIONS:
        sizes = {"block_m": block_m, "block_n": block_n, "dim": 128}
        source = ASTSource(forward, signature | dict.fromkeys(sizes, "constexpr"), sizes, hints)
        options = {"num_warps": waves, "num_stages": stages, "enable_fp_fusion": True}
        kernel = triton.compile(source, target=target, options=options)
        if kernel.metadata.shared <= (160 if family == "gfx950" else 64) << 10:
            path = folder / f"{family}-triton.co"
            path.write_bytes(kernel.asm["hsaco"])
            timings += time_kernels(path, family, "", changes, kernel.metadata.shared).values()
    return max((timing for timing in timings if not timing.spills), key=lambda timing: timing.busy)
