"""Print how busy the AMD kernels keep the matrix pipe, by a cycle model, beside Triton's."""

import argparse
import tempfile
from pathlib import Path

from . import ours, peer
from .chips import VARIATIONS


def main() -> None:
    """Print a Markdown table, with a row for each family, dtype and head dim."""
    parser = argparse.ArgumentParser(prog="python -m benches.main_loops", description=__doc__)
    parser.add_argument("--idle", action="store_true", help="also say why the pipe is idle")
    parser.add_argument("--vary", choices=VARIATIONS, help="change one of the uncertain figures")
    arguments = parser.parse_args()
    changes = {arguments.vary: VARIATIONS[arguments.vary]} if arguments.vary else {}

    print(f"| Family | Kernels | Triton {peer.VERSION} | {' | '.join(ours.KERNELS)} |")
    print("|---" * (3 + len(ours.KERNELS)) + "|")
    with tempfile.TemporaryDirectory() as name:
        ours.dump(folder := Path(name))
        for unit in ours.UNITS:
            family, dtype, dim = unit
            has_peer = (dtype, dim) == ("bf16", 128)
            cells = [f"{peer.best_forward(family, folder, changes).busy:.0f}" if has_peer else ""]
            for timing in ours.time_unit(folder, unit, changes):
                idle = ", ".join(f"{cause} {x:.0f}" for cause, x in timing.idle.items() if x >= 1)
                cells.append(f"{timing.busy:.0f}" + (f" ({idle})" if arguments.idle else ""))
            print(f"| {family} | {dtype}, {dim} | {' | '.join(cells)} |", flush=True)


main()
