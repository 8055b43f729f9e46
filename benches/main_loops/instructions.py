"""Reads the instructions of a code object."""

import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from itertools import chain

from .chips import Chip

KINDS = {  # The first match counts.
    "matrix": r"v_(mfma|wmma)",
    "slow": r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_",
    "packed": r"v_(pk_(add|mul|fma)_f32|pk_mov|dot)",
    "vector": r"v_",
    "lds": r"ds_",
    "load": r"(buffer|global|flat|scratch)_(load|store|atomic)",
    "wait": r"s_wait\w*cnt$",
    "barrier": r"s_barrier",
    "free": r"s_(delay_alu|clause)",
    "internal": r"s_(nop|setprio|sleep|wait|c?branch)|global_|buffer_",
    "scalar": r"",
}
# One instruction of each port issues in a slot, each from another wave [gluon].
PORTS = dict(matrix="v", slow="v", packed="v", vector="v", lds="m", load="m", scalar="s")


@dataclass(eq=False)
class Op:
    """One instruction."""

    address: int
    name: str
    text: str
    kind: str
    target: int | None = None  # Of a branch.
    reads: list[str] = field(default_factory=list)
    writes: list[str] = field(default_factory=list)
    cycles: int = 0  # Of the matrix pipe.
    hold: int = 0  # For which it keeps vector instructions out.
    size: int = 0  # Bytes a lane.
    is_store: bool = False
    counter: str = ""
    waits: dict[str, int] = field(default_factory=dict)


def registers_in(text: str) -> list[str]:
    """List each register of the operands by itself."""
    found = re.findall(r"\b([vas])(?:(\d+)\b|\[(\d+):(\d+)\])", text)
    names = [
        f"{bank}{n}"
        for bank, one, first, last in found
        for n in range(int(one or first), int(one or last) + 1)
    ]
    return names + re.findall(r"\bvcc", text)


def waits_of(name: str, text: str) -> dict[str, int]:
    """Say how many requests of each counter a wait leaves in flight."""
    counters = {"vm": "loads", "load": "loads", "lgkm": "lds", "ds": "lds", "km": "scalar"}
    if name == "s_waitcnt":
        found = [(key, int(count)) for key, count in re.findall(r"(\w+)cnt\((\d+)\)", text)]
    else:  # gfx12 has an instruction for each counter, or for two with a byte each.
        keys, count = re.findall(r"([a-z]+)cnt", name), int(text.split()[-1], 0)
        found = list(zip(keys, divmod(count, 256) if len(keys) == 2 else [count], strict=True))
    return {counters[key]: count for key, count in found if key in counters}


def decode(address: int, name: str, text: str, word: int, family: str, chip: Chip) -> Op:
    """Find what an instruction reads, writes and occupies. `word` is its first 32 bits."""
    op = Op(address, name, text, next(k for k, start in KINDS.items() if re.match(start, name)))
    op.is_store = bool(re.search(r"_(write|store|atomic)|^ds_(add|pk_add)", name))
    for half in text.split("::"):
        operands = [registers_in(operand) for operand in half.split(",")]
        only_reads = op.is_store or name.startswith("s_cmp") or text.endswith(" lds")
        op.writes += [] if only_reads else operands[0]
        op.reads += chain(*(operands if only_reads else operands[1:]))
    if re.match(r"s_c?branch", name):
        op.target = address + 4 + 4 * (((word & 0xFFFF) ^ 0x8000) - 0x8000)
        op.reads = re.findall("vcc", name)
    elif op.kind == "matrix":
        m, n, k = map(int, re.findall(r"(\d+)x(\d+)x(\d+)", name)[0])
        source = 4 * len(operands[1])  # Bytes a lane. gfx11 repeats them in both halves of a wave.
        bits = 8 * source * chip.lanes // (m * k) // (2 if family == "gfx11" else 1)
        rate = 64 if bits == 32 else chip.flops * 16 // bits
        rate //= 2 if family == "gfx950" and bits < 32 and source < 16 else 1  # Older shapes.
        rate //= 2 if name.endswith("x4bf16") else 1  # gfx908's.
        op.cycles = 2 * m * n * k // rate
        op.hold = 4 + source // 16 * 4 if chip.overlaps and bits < 32 else op.cycles  # [coexec]
    elif op.kind in ("lds", "load"):
        data = list(chain(*operands[1:])) if op.kind == "lds" else max(operands[:2], key=len)
        words = len([r for r in (data if op.is_store else op.writes) if r[0] != "s"])
        op.size = 4 * (words or int((re.findall(r"dwordx(\d)", name) or [1])[0]))
        is_apart = op.is_store and chip.lanes == 32  # RDNA counts stores to memory apart.
        op.counter = "lds" if op.kind == "lds" else "" if is_apart else "loads"
    elif op.kind == "wait":
        op.waits = waits_of(name, text)
    elif re.match(r"s_(buffer_)?load", name):
        op.counter = "scalar" if family == "gfx12" else "lds"
    return op


def llvm(tool: str, *args: str) -> str:
    """Run one of LLVM's tools."""
    path = shutil.which(f"{tool}-22") or shutil.which(tool) or sys.exit(f"{tool}-22 not found")
    done = subprocess.run([path, *args], capture_output=True, text=True, check=False)
    return done.stdout if done.returncode == 0 else sys.exit(done.stderr.strip())


def kernels(path: str, pattern: str, family: str, chip: Chip) -> list[tuple[str, str, list[Op]]]:
    """The name, metadata and code of each kernel that matches."""
    entries = re.split(r"\n  - (?=\.)", llvm("llvm-readelf", "--notes", path))
    notes = {m[1]: entry for entry in entries if (m := re.search(r"([\w.$]+)\.kd", entry))}
    found: list[tuple[str, str, list[Op]]] = []
    code: list[Op] | None = None
    for line in llvm("llvm-objdump", "-d", path).splitlines():
        if (label := re.match(r"[0-9a-f]+ <(.+)>:", line)) and label[1] in notes:
            code = [] if re.search(pattern, label[1]) else None
            found += [] if code is None else [(label[1], notes[label[1]], code)]
        elif code is not None and (m := re.match(r"\s+(\w+)(.*?)// (\w+): (\w{8})", line)):
            code.append(decode(int(m[3], 16), m[1], m[2].strip(), int(m[4], 16), family, chip))
    return found
