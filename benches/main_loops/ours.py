"""Models our plain kernels, and reads the figures that the manual gives for them."""

import re
import subprocess
import sys
from pathlib import Path

from .chips import CHIPS
from .model import Timing, time_kernels

# Their titles, and their names in a symbol.
KERNELS = {"Forward": "fwd", "dQ": "bwd_dq", "dK/dV": "bwd_dkv"}
MANUAL = Path(__file__).parents[2] / "docs/performance.md"

# A family, a dtype and a head dim.
Unit = tuple[str, str, int]
UNITS = [
    (family, dtype, dim) for family in CHIPS for dim in (128, 64) for dtype in ("bf16", "fp16")
]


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
    timings = time_kernels(min(folder.glob(f"{family}*-{dtype}_d{dim}.co")), family, "", changes)
    return [timings[f"flash_{name}_{dtype}_d{dim}"] for name in KERNELS.values()]


def stated() -> dict[Unit, list[int]]:
    """Read how busy the manual says that each of `KERNELS` is."""
    rows = re.findall(r"^\| (gfx\w+) \| (\w+), (\d+) \|[ \d]*\|(.*)\|$", MANUAL.read_text(), re.M)
    return {
        (family, dtype, int(dim)): [int(cell) for cell in cells.split("|")]
        for family, dtype, dim, cells in rows
    }
