"""The rates and latencies of each family, with their sources."""

from dataclasses import dataclass, replace


# [calc]    ROCm/amd_matrix_instruction_calculator
# [sched]   LLVM, SISchedule.td          [hazard]  LLVM, GCNHazardRecognizer.cpp
# [coexec]  LLVM pull requests 233721 and 239095, from thread traces on gfx942 and gfx950
# [gluon]   ROCm/gfx950-gluon-tutorials: docs/lds_throughput.md, kernels/attention/README.md
# [ubench]  carlushuang/gcnasm, ubench/README.md, measured on gfx942
# [clrx]    CLRX, doc/GcnTimings.md, measured on GCN
@dataclass(frozen=True)
class Chip:
    """Times are in cycles. The defaults are gfx942's."""

    flops: int = 512  # Of one SIMD a cycle, on 16-bit operands [calc].
    lanes: int = 64
    slot: int = 4  # Between two turns of a SIMD to issue [gluon].
    registers: int = 512  # A lane, in blocks of `granule` [LLVM, AMDGPUBaseInfo.cpp].
    granule: int = 8
    most_waves: int = 8
    lds_bytes: int = 64 << 10
    overlaps: int = 1  # Whether vector instructions run beside a matrix one [calc].
    packed_wait: int = 8  # After an MFMA's end, before packed fp32 or a dot product [coexec].
    result_wait: int = 12  # After its end, before any use but accumulation [hazard].
    vector_latency: int = 4  # [sched]
    slow: int = 16  # A transcendental's turn on its unit [sched].
    slow_latency: int = 16
    to_scalar: int = 16  # From a vector result to a scalar instruction [clrx].
    jump: int = 20  # A taken branch [clrx].
    lds_rate: int = 128  # Bytes a cycle; each pair of SIMDs has a bus of half that [gluon, ubench].
    lds_queue: int = 8  # Requests of a pair of SIMDs [gluon].
    lds_latency: int = 48  # After the transfer: 50 to 70 in all [gluon].
    load_rate: int = 64  # Bytes a cycle through the L1 [gluon, its gfx942 notes].
    load_queue: int = 16  # Assumed.
    load_latency: int = 620  # A miss in L2 [ubench].
    barrier: int = 16  # From the last arrival to the release. Assumed.
    oldest_first: int = 1  # Among waves of one priority; 0 takes turns. Assumed.


# Latencies are from [sched]; the rates of LDS and loads are assumed. Smaller chips than gfx1100,
# gfx1101, gfx1151 and gfx12 have registers=1024 granule=16.
RDNA = Chip(
    lanes=32,
    slot=1,
    registers=1536,
    granule=24,
    most_waves=16,
    lds_bytes=128 << 10,
    overlaps=0,
    packed_wait=0,
    result_wait=5,
    vector_latency=5,
    slow=4,
    slow_latency=10,
    to_scalar=5,
    jump=32,
    lds_rate=256,
    lds_latency=20,
    load_rate=128,
    load_latency=320,
)
CHIPS = {
    # Its count of registers is the larger of its two files. It was not validated.
    "gfx908": Chip(flops=256, registers=256, granule=4, most_waves=10, result_wait=8),
    "gfx90a": Chip(flops=256),  # Only `flops` is its own, and it was not validated.
    "gfx942": Chip(),
    "gfx950": Chip(
        flops=1024,
        lds_bytes=160 << 10,
        lds_rate=256,
        packed_wait=12,
        result_wait=16,
        slow=8,
        slow_latency=8,
    ),  # [gluon, coexec, hazard]
    "gfx11": replace(RDNA, flops=256),
    "gfx12": replace(RDNA, flops=512),
}
# The least certain figures, each changed by itself. A gain counts only if it holds under all.
VARIATIONS = {"oldest_first": 0, "lds_latency": 100, "load_rate": 32}
