"""Times both passes of causal attention over all ranks, and finds a rank's peak memory.

torchrun --standalone --nproc-per-node=2 benches/distributed.py
"""

from __future__ import annotations

import argparse
import ctypes
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from flash_attn_hip.distributed import ring_attention, ulysses_attention

HEADS, KV_HEADS, HEAD_DIM = 16, 4, 128
M_MMAP_THRESHOLD = -3


def host_bytes(field: str) -> int:
    """Read a size from the kernel's account of this process."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes(run: Callable[[], None], on_gpu: bool) -> int:
    """Return the most memory that `run` adds."""
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    Path("/proc/self/clear_refs").write_text("5")
    before = host_bytes("VmRSS")
    run()
    return host_bytes("VmHWM") - before


def measure(attend: Callable[..., Tensor], tokens: int, on_gpu: bool) -> tuple[float, int]:
    """Return the median seconds, and the peak bytes with the inputs."""

    def both_passes(length: int = tokens // dist.get_world_size()) -> None:
        q, k, v = (
            torch.randn(1, length, heads, HEAD_DIM, dtype=torch.bfloat16, requires_grad=True)
            for heads in (HEADS, KV_HEADS, KV_HEADS)
        )
        dout = torch.randn_like(q)
        dist.barrier()
        if on_gpu:
            torch.cuda.synchronize()
        start = time.perf_counter()
        attend(q, k, v, causal=True).backward(dout)
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)

    seconds: list[float] = []
    both_passes(64)
    peak = max(peak_bytes(both_passes, on_gpu) for _ in range(3))
    return statistics.median(seconds[1:]), peak


def main() -> None:
    """Print rank 0's figures."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=8192, help="default: %(default)s")
    tokens = parser.parse_args().tokens
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.set_default_device("cuda")
    else:
        torch.set_num_threads(1)
        # So that a freed tensor leaves the process at once.
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    for attend in ring_attention, ulysses_attention:
        seconds, peak = measure(attend, tokens, on_gpu)
        if dist.get_rank() == 0:
            device = "GPUs" if on_gpu else "the CPU"
            print(f"{attend.__name__} on {device}: {seconds:.3g} s, {peak / 2**20:.0f} MiB")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
