"""Print how many times the memory's bandwidth the decode loops could take, by the cycle model."""

import tempfile
from dataclasses import replace
from pathlib import Path

from . import ours
from .chips import CHIPS, VARIATIONS
from .flow import Flow, matrix_cycles
from .instructions import kernels
from .model import time_loop

# The peak of an MI250X's die, an MI300X and an MI355X, in bytes for each cycle of a compute unit.
MEMORY = {"gfx90a": 1600 / 110 / 1.7, "gfx942": 5300 / 304 / 2.1, "gfx950": 8000 / 256 / 2.4}
CACHES = "16 bits", "fp8"


def over_memory(folder: Path, unit: ours.Unit, changes: dict[str, int]) -> list[float]:
    """Model the one-wave kernel for each of `CACHES`, with no option and the chip's own fp8."""
    family, dtype, dim = unit
    chip = replace(CHIPS[family], **changes)
    path = folder / f"{family}-{dtype}_d{dim}_decode.co"
    [(_, notes, code)] = kernels(str(path), "one_wave", family, chip)
    # The loads of a bias are no part of the steady path, and those of the cache are on every path.
    flow = Flow(code, worth=lambda op: op.kind == "lds" and op.is_store)
    rates = {}
    for trip in flow.inner_loops():
        loaded = chip.lanes * sum(op.size for op in trip if op.kind == "load")
        trips_a_cycle = 4 * time_loop(notes, flow, [trip], chip).busy / 100 / matrix_cycles(trip)
        rates[loaded] = loaded * trips_a_cycle / MEMORY[family]
    return [rates[2 * 32 * dim * element_bytes] for element_bytes in (2, 1)]


def main() -> None:
    """Print a Markdown table, with the worst of the model's variations in brackets."""
    print(f"| Family | Queries | {' | '.join(f'A cache of {x}' for x in CACHES)} |")
    print("|---" * (2 + len(CACHES)) + "|")
    with tempfile.TemporaryDirectory() as name:
        ours.dump(folder := Path(name))
        for unit in ((x, *y) for x in MEMORY for y in [("bf16", 128), ("fp16", 128), ("bf16", 64)]):
            changes = [{}, *({key: value} for key, value in VARIATIONS.items())]
            columns = zip(*(over_memory(folder, unit, x) for x in changes), strict=True)
            cells = " | ".join(f"{x[0]:.1f} ({min(x):.1f})" for x in columns)
            print(f"| {unit[0]} | {unit[1]}, {unit[2]} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
