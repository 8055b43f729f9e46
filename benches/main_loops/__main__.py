"""Print how busy the AMD kernels keep the matrix pipe, by a cycle model, beside Triton's."""

import argparse
import tempfile
from pathlib import Path

from . import ours, peer
from .chips import VARIATIONS


def main() -> None:
    """Print a Markdown table, with a row for each family, dtype and head dim."""
    parser = argparse.ArgumentParser(prog="python -m benches.main_loops", description=__doc__)
    parser.add_argument("--all", action="store_true", help="every head dim, not only 64 and 128")
    parser.add_argument("--idle", action="store_true", help="also say why the pipe is idle")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--vary", choices=VARIATIONS, help="change one of the uncertain figures")
    choice.add_argument("--record", action="store_true", help="rewrite src/gpu/table/busy.rs")
    arguments = parser.parse_args()
    changes = {arguments.vary: VARIATIONS[arguments.vary]} if arguments.vary else {}
    has_all = arguments.all or arguments.record

    print(f"| Family | Kernels | Triton {peer.VERSION} | {' | '.join(ours.KERNELS)} |")
    print("|---" * (3 + len(ours.KERNELS)) + "|")
    timings = {}
    with tempfile.TemporaryDirectory() as name:
        ours.dump(folder := Path(name))
        for unit in (unit for unit in ours.recorded() if has_all or unit[2] in (64, 128)):
            family, dtype, dim = unit
            timings[unit] = ours.time_unit(folder, unit, changes)
            has_peer = (dtype, dim) == ("bf16", 128)
            cells = [f"{peer.best_forward(family, folder, changes).busy:.0f}" if has_peer else ""]
            for timing in timings[unit]:
                idle = ", ".join(f"{cause} {x:.0f}" for cause, x in timing.idle.items() if x >= 1)
                cells.append(f"{timing.busy:.0f}" + (f" ({idle})" if arguments.idle else ""))
            print(f"| {family} | {dtype}, {dim} | {' | '.join(cells)} |", flush=True)
    if arguments.record:
        ours.record(timings)


main()
