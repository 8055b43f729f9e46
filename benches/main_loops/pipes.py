"""Runs waves against the pipes of a compute unit, cycle by cycle."""

import sys
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from .chips import Chip
from .instructions import PORTS, Op

WARM_TRIPS, TRIPS, NEVER = 4, 12, 1 << 60


@dataclass(eq=False)
class Wave:
    """A wave on its way round the loop."""

    trip: list[Op]
    priority: int
    block: list["Wave"]
    wake: int  # It cannot issue before then, because of `cause`.
    arrivals: int = 0  # At barriers.
    cause: str = "issue"
    steps: int = 0  # Instructions issued.
    issued: int = 0
    ready: dict[str, int] = field(default_factory=dict)
    pending: dict[str, deque[int]] = field(default_factory=dict)

    def op(self, back: int = 0) -> Op:
        return self.trip[(self.steps - back) % len(self.trip)]


@dataclass
class Simd:
    """The waves that share one matrix pipe and one vector pipe."""

    waves: list[Wave] = field(default_factory=list)
    wake: int = 0
    seen: int = 0
    free: Counter[str] = field(default_factory=Counter)  # When each kind may issue again.
    busy: int = 0  # Until then, a vector instruction runs.


class Unit:
    """Four SIMDs, with their LDS and their path to memory."""

    def __init__(self, chip: Chip) -> None:
        self.chip, self.simds, self.free = chip, [Simd() for _ in range(4)], Counter[str]()
        depths = {"lds0": chip.lds_queue, "lds1": chip.lds_queue, "load": chip.load_queue}
        self.queues = {name: deque[int](maxlen=depth) for name, depth in depths.items()}
        self.spent: dict[tuple[str, Op | None], float] = defaultdict(float)

    def occupy(self, resource: str, start: int, cycles: int) -> int:
        """Queue for a resource, and return when the turn ends."""
        self.free[resource] = max(self.free[resource], start) + cycles
        return self.free[resource]

    def obstacle(self, wave: Wave, op: Op, index: int, now: int) -> tuple[int, str]:
        """When `op` may issue, as far as is known now, and why no sooner."""
        if op.kind == "wait":
            return max(
                (
                    (wave.pending[key][-left - 1], "loads" if key == "loads" else "lds")
                    for key, left in op.waits.items()
                    if len(wave.pending.get(key, ())) > left
                ),
                default=(now, ""),
            )
        # An accumulator passes straight from one product to the next [hazard].
        reads = op.reads[: -len(op.writes)] if op.cycles and op.writes[0] in op.reads else op.reads
        ready = max([wave.ready.get(name, 0) for name in reads], default=0)
        if ready and op.kind in ("scalar", "internal"):
            ready += self.chip.to_scalar - self.chip.vector_latency
        if ready > now:
            return ready, "depend"
        if op.kind in ("lds", "load"):
            queue = self.queues["load" if op.kind == "load" else f"lds{index // 2}"]
            full_until = queue[0] if len(queue) == queue.maxlen else 0
            return max((full_until, op.counter or "loads"), (self.simds[index].free["m"], "issue"))
        free = self.simds[index].free
        return max(free[op.kind], free[PORTS.get(op.kind, "")]), "issue"

    def move(self, op: Op, index: int, now: int) -> int:
        """Sends a request to LDS or memory, and returns when it is complete."""
        chip, size = self.chip, op.size * self.chip.lanes
        if op.kind == "load":
            sent = self.occupy("load", now, size // chip.load_rate)
            self.queues["load"].append(sent)
            if op.text.endswith(" lds") or "_lds_" in op.name:
                self.occupy("banks", now, size // chip.lds_rate)
            return sent + chip.load_latency
        pair, bus = index // 2, chip.lds_rate // 2
        outward = 4 * chip.lanes + (size if op.is_store else 0)  # Addresses, then data.
        sent = self.occupy(f"to{pair}", now, max(outward // bus, 1))
        done = max(sent, self.occupy("banks", now, max(size // chip.lds_rate, 1)))
        if not op.is_store:
            done = max(done, self.occupy(f"from{pair}", now, size // bus))
        self.queues[f"lds{pair}"].append(done)
        return done + chip.lds_latency

    def arrive(self, wave: Wave, op: Op, now: int) -> None:
        """Bring a wave to a barrier, and release its block if it is the last."""
        wave.arrivals += op.name != "s_barrier_wait"
        if op.name != "s_barrier_signal":
            wave.wake, wave.cause = NEVER, "barrier"
        passed = min(other.arrivals for other in wave.block)
        for other in wave.block:
            if other.wake == NEVER and other.arrivals <= passed:
                other.wake = now + self.chip.barrier
        for simd in self.simds:
            simd.wake = min(simd.wake, now + self.chip.barrier)

    def issue(self, wave: Wave, op: Op, index: int, now: int) -> None:
        """Start an instruction on SIMD number `index`."""
        chip, simd, took, latency = self.chip, self.simds[index], self.chip.slot, 0
        if op.kind in PORTS:
            simd.free[PORTS[op.kind]] = now + chip.slot
        if op.kind == "matrix":
            simd.free["matrix"], simd.free["v"] = now + op.cycles, now + op.hold
            simd.free["packed"] = now + op.cycles + chip.packed_wait
            if op.hold == 8:  # gfx950's wide operands keep memory instructions out too [coexec].
                simd.free["m"] = now + op.hold
            latency = op.cycles + chip.result_wait
        elif PORTS.get(op.kind) == "v":
            latency = chip.slow_latency if op.kind == "slow" else chip.vector_latency
            if op.kind == "slow":  # RDNA has a unit for these, and goes on meanwhile [sched].
                simd.free["v" if chip.overlaps else "slow"] = now + chip.slow
            simd.busy = simd.free["v"]
        elif op.kind == "lds" and op.is_store:
            took = chip.slot * (1 + op.size // 4)  # [clrx]; Tensile and [ubench] agree.
        elif op.name == "s_nop":
            took = chip.slot * (1 + int(op.text, 0))
        elif op.name == "s_setprio":
            wave.priority = int(op.text, 0)
        done = self.move(op, index, now) if op.size else now + chip.lds_latency
        if op.counter:
            queue = wave.pending.setdefault(op.counter, deque([0], maxlen=64))
            queue.append(max(done, queue[-1]))  # Counters fall in order.
        wave.ready.update(dict.fromkeys(op.writes, now + latency if latency else 0))
        wave.steps += 1
        took = chip.jump if op.target == wave.op().address else took
        wave.wake, wave.cause, wave.issued = now + took, "issue", now
        if op.kind == "barrier":
            self.arrive(wave, op, now)

    def account(self, simd: Simd, now: int) -> None:
        """Books the time since this SIMD's last turn. Waves that are not at a barrier share it."""
        matrix_end = min(max(simd.free["matrix"], simd.seen), now)
        vector_end = min(max(simd.busy, matrix_end), now)
        self.spent["matrix", None] += matrix_end - simd.seen
        waves = [wave for wave in simd.waves if wave.cause != "barrier"] or simd.waves
        for wave in waves if matrix_end < now else []:
            op = wave.op(back=wave.cause == "barrier")
            self.spent["vector", op] += (vector_end - matrix_end) / len(waves)
            self.spent[wave.cause, op] += (now - vector_end) / len(waves)
        simd.seen = now

    def run(self) -> None:
        """Run some trips to warm up, and then book where the time of a few more goes."""
        first, slot, is_warm, turn = self.simds[0].waves[0], self.chip.slot, False, 0
        while (trips := first.steps // len(first.trip)) < WARM_TRIPS + TRIPS:
            if trips == WARM_TRIPS and not is_warm:
                self.spent, is_warm = defaultdict(float), True
            if (now := min(simd.wake for simd in self.simds)) >= NEVER:
                sys.exit("the waves of the model wait for each other")
            now, turn = -(-now // slot) * slot, turn + 1
            for index in (i % 4 for i in range(turn, turn + 4) if self.simds[i % 4].wake <= now):
                self.account(simd := self.simds[index], now)
                awake = [wave for wave in simd.waves if wave.wake <= now]
                awake.sort(key=lambda w: (-w.priority, 0 if self.chip.oldest_first else w.issued))
                for wave in awake:
                    wave.wake, wave.cause = self.obstacle(wave, op := wave.op(), index, now)
                    if wave.wake <= now:
                        self.issue(wave, op, index, now)
                simd.wake = min(wave.wake for wave in simd.waves)
