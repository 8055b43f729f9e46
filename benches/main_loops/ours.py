"""Models our plain kernels, and keeps the figures that the plan's estimate takes from that."""

import re
import subprocess
import sys
from pathlib import Path

from .chips import CHIPS
from .flow import Flow
from .instructions import kernels
from .model import Timing, time_kernels, time_loop

# In the order of `Busy` in `src/gpu/table/speeds.rs`: a symbol's start and its end.
KERNELS = {
    "Forward": ("fwd", ""),
    "with the residual": ("fwd", "_residual"),
    "Two phases: dQ": ("bwd_dq", ""),
    "dK/dV": ("bwd_dkv", ""),
    "Five products: dK/dV": ("bwd5_dkv", ""),
    "dQ": ("bwd5_dq", ""),
}
TABLE = Path(__file__).parents[2] / "src/gpu/table/busy.rs"
_ROW = re.compile(r"busy\(\[([\d, ]+)\]\), // (\w+), (\w+), (\d+)")

# A family, a dtype and a head dim.
Unit = tuple[str, str, int]


def dump(folder: Path) -> None:
    """Write the code objects of the installed package."""
    command = [sys.executable, "-m", "flash_attn_hip", "kernels", "--dump", str(folder)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    missing = [family for family in CHIPS if not list(folder.glob(f"{family}*"))]
    if missing:
        sys.exit(f"the package has no kernels for {missing}; set FLASH_ATTN_HIP_ARCHS=all")


def time_unit(folder: Path, unit: Unit, changes: dict[str, int]) -> list[Timing]:
    """Model each of `KERNELS`."""
    family, dtype, dim = unit
    timings: dict[str, Timing] = {}
    for end in ("", "_five_products"):
        path = min(folder.glob(f"{family}*-{dtype}_d{dim}{end}.co"))
        timings |= time_kernels(path, family, "fwd|dq|dkv", changes)
    return [timings[f"flash_{start}_{dtype}_d{dim}{end}"] for start, end in KERNELS.values()]


def time_prefetching(folder: Path, unit: Unit) -> list[list[Timing]]:
    """Model the loops for a bias and for a mask of the general forward, dQ and dK/dV kernels."""
    family, dtype, dim = unit
    path, chip = folder / f"{family}-{dtype}_d{dim}_general.co", CHIPS[family]
    found = kernels(str(path), "fwd|dq|dkv", family, chip)
    flows = [(notes, Flow(code)) for _, notes, code in found]
    return [[time_loop(notes, x, [trip], chip) for trip in x.inner_loops()] for notes, x in flows]


def time_sparse(folder: Path, unit: Unit) -> list[tuple[Timing, Timing]]:
    """Model the forward, dQ and dK/dV kernels for block lists, each after the dense one."""
    family, dtype, dim = unit
    paths = (min(folder.glob(f"{family}*-{dtype}_d{dim}{end}.co")) for end in ("", "_sparse"))
    dense, sparse = (time_kernels(path, family, "fwd|dq|dkv", {}) for path in paths)
    names = (f"flash_{start}_{dtype}_d{dim}" for start in ("fwd", "bwd_dq", "bwd_dkv"))
    return [(dense[name], sparse[f"{name}_sparse"]) for name in names]


def recorded() -> dict[Unit, list[int]]:
    """Read how busy the kernel table says that each kernel is."""
    return {
        (family, dtype, int(dim)): [int(figure) for figure in figures.split(",")]
        for figures, family, dtype, dim in _ROW.findall(TABLE.read_text())
    }


def record(timings: dict[Unit, list[Timing]]) -> None:
    """Write that."""

    def row(old: re.Match[str]) -> str:
        figures = ", ".join(f"{x.busy:.0f}" for x in timings[old[2], old[3], int(old[4])])
        return f"busy([{figures}]), // {old[2]}, {old[3]}, {old[4]}"

    TABLE.write_text(_ROW.sub(row, TABLE.read_text()))
