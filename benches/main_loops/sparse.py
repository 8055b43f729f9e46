"""Print how busy the loops over whole listed blocks keep the matrix pipe, by the cycle model."""

import tempfile
from pathlib import Path

from . import ours


def main() -> None:
    """Print a Markdown table, with the dense kernels' figures in brackets."""
    print("| Family | Kernels | Forward | dQ | dK/dV |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as name:
        ours.dump(folder := Path(name))
        for unit in (unit for unit in ours.recorded() if unit[2] in (64, 128)):
            pairs = ours.time_sparse(folder, unit)
            cells = " | ".join(f"{sparse.busy:.0f} ({dense.busy:.0f})" for dense, sparse in pairs)
            print(f"| {unit[0]} | {unit[1]}, {unit[2]} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
