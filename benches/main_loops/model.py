"""Fills a compute unit with a kernel's waves, and says where its time goes."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from .chips import CHIPS, Chip
from .flow import Flow, matrix_cycles
from .instructions import Op, kernels
from .pipes import NEVER, Unit, Wave

# Why the matrix pipe is idle: a vector instruction runs; waves wait for LDS, loads, a barrier or a
# register; or scalar work, `s_nop` and branches take the turn.
CAUSES = "vector", "lds", "loads", "barrier", "depend", "issue"


@dataclass
class Timing:
    """The shares of the main loop's cycles, in percent."""

    busy: float
    idle: dict[str, float]
    waves_per_simd: float
    spills: bool


def time_kernels(
    path: Path, family: str, pattern: str, changes: dict[str, int], dynamic_lds: int = 0
) -> dict[str, Timing]:
    """Model the kernels of a code object whose symbols match, with some figures changed."""
    chip = replace(CHIPS[family], **changes)
    found = kernels(str(path), pattern, family, chip)
    flows = [(symbol, notes, Flow(code)) for symbol, notes, code in found]
    return {
        symbol: time_loop(notes, flow, flow.main_loops(), chip, dynamic_lds)
        for symbol, notes, flow in flows
    }


def time_loop(
    notes: str, flow: Flow, trips: list[list[Op]], chip: Chip, dynamic_lds: int = 0
) -> Timing:
    """Model one loop of the kernel that has this metadata."""

    def note(key: str) -> int:
        return int(re.findall(rf"\.{key}: +(\d+)", notes)[0])

    size = note("max_flat_workgroup_size") // chip.lanes
    lds = note("group_segment_fixed_size") + dynamic_lds
    room = chip.registers // chip.granule // -(-note("vgpr_count") // chip.granule)
    blocks = min(4 * min(room, chip.most_waves) // size, chip.lds_bytes // max(lds, 1))
    unit = _fill(chip, flow, trips, blocks, size)
    unit.run()

    def share(cause: str) -> float:
        spent = sum(cycles for (own, _), cycles in unit.spent.items() if own == cause)
        return 100 * spent / sum(unit.spent.values())

    idle = {cause: share(cause) for cause in CAUSES}
    return Timing(share("matrix"), idle, blocks * size / 4, note("private_segment_fixed_size") > 0)


def _fill(chip: Chip, flow: Flow, trips: list[list[Op]], blocks: int, size: int) -> Unit:
    """Place blocks of `size` waves. The halves of a block may run out of step, as Triton's can."""
    code = flow.code
    is_staggered = len(trips) == 1 and flow.is_staggered(trips[0][0])
    priorities = [
        [int(op.text, 0) for op in flow.path(code[0], trip[:1]) if op.name == "s_setprio"]
        for trip in trips
    ]
    trips = [[op for op in trip if op.kind != "free"] for trip in trips]
    work, unit = matrix_cycles(trips[0]), Unit(chip)
    for number in range(blocks):  # Blocks start at different times.
        block: list[Wave] = []
        for n in range(size):
            role, start = 2 * n // size % len(trips), number * work // blocks
            wave = Wave(trips[role], [0, *priorities[role]][-1], block, start)
            if is_staggered and 2 * n >= size:
                wave.wake, wave.arrivals, wave.cause = NEVER, 1, "barrier"
            block.append(wave)
            unit.simds[(number * size + n) % 4].waves.append(wave)
    return unit
