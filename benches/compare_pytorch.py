#!/usr/bin/env python3
"""Time PyTorch's CPU attention beside flash-attn-hip's, and print a Markdown table.

Both get the same threads and (batch, seq, heads, dim) tensors. A figure is the best of several
rounds, each the median of a few calls; rounds alternate between the two, so that a busy spell on
the machine hits both. Needs torch, and `cargo build --release`.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The customary count of matrix products in each pass.
PRODUCTS = {"forward": 2, "backward": 5}
SECONDS_PER_ROUND = 0.4


@dataclass(frozen=True)
class Shape:
    """One sequence, with as many keys as queries."""

    tokens: int
    head_dim: int
    heads: int = 8
    kv_heads: int = 8
    causal: bool = False

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads}" if self.kv_heads < self.heads else self.heads
        return f"{heads} x {self.tokens} x {self.head_dim}" + (", causal" if self.causal else "")

    def gigaflop(self, pass_name: str) -> float:
        """Count the operations of one call, over the unmasked half if it is causal."""
        scores = self.heads * self.tokens**2 / (2 if self.causal else 1)
        return PRODUCTS[pass_name] * 2 * scores * self.head_dim / 1e9


HEADLINE = Shape(2048, 128)
SUITE = (
    Shape(128, 64),
    Shape(128, 128, causal=True),
    Shape(512, 64, causal=True),
    Shape(512, 128),
    Shape(2048, 64),
    HEADLINE,
    Shape(2048, 128, causal=True),
    Shape(2048, 128, kv_heads=2, causal=True),
    Shape(4096, 128, heads=2, kv_heads=2),
    Shape(8192, 64, heads=1, kv_heads=1),
)


def our_seconds(binary: Path, threads: int, shape: Shape, dtype: str, pass_name: str) -> float:
    """Time one round of `flash-attn-hip bench`."""
    options = {
        "device": "cpu",
        "threads": threads,
        "batch": 1,
        "seq": shape.tokens,
        "heads": shape.heads,
        "kv-heads": shape.kv_heads,
        "head-dim": shape.head_dim,
        "dtype": dtype,
        "pass": pass_name,
    }
    command = [str(binary), "bench", "--json", "--no-baseline", "--no-error"]
    command += [f"--{name}={value}" for name, value in options.items()]
    command += ["--causal"] if shape.causal else []
    (result,) = json.loads(subprocess.check_output(command))["results"]
    return float(result["seconds"])


def pytorch_call(shape: Shape, dtype: str, pass_name: str) -> Callable[[], object]:
    """Prepare one pass of `scaled_dot_product_attention` on random tensors."""

    def random(heads: int) -> torch.Tensor:
        size = (1, shape.tokens, heads, shape.head_dim)
        return torch.randn(size, dtype=DTYPES[dtype]).transpose(1, 2)

    q, k, v = inputs = [random(heads) for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]

    def forward() -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=shape.causal, enable_gqa=shape.kv_heads < shape.heads
        )

    if pass_name == "forward":
        return forward
    for tensor in inputs:
        tensor.requires_grad_()
    out, dout = forward(), random(shape.heads)
    return lambda: torch.autograd.grad(out, inputs, dout, retain_graph=True)


def median_seconds(call: Callable[[], object]) -> float:
    """Time one round of `call`. A first call is a warm-up, unless it alone takes many rounds."""

    def once() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    first = once()
    if first > 5 * SECONDS_PER_ROUND:
        return first
    return statistics.median(once() for _ in range(max(3, int(SECONDS_PER_ROUND / first))))


def parse_arguments() -> argparse.Namespace:
    """Read the command line."""
    built = Path(__file__).resolve().parent.parent / "target/release/flash-attn-hip"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", action="store_true", help=f"all shapes, not only {HEADLINE}")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--binary", type=Path, default=built, help="default: the release build")
    arguments = parser.parse_args()
    if arguments.threads < 1 or arguments.rounds < 1:
        parser.error("--threads and --rounds must be at least 1")
    if not arguments.binary.is_file():
        parser.error(f"{arguments.binary} is missing; run `cargo build --release`")
    return arguments


def print_row(*cells: object) -> None:
    """Print one line of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    """Measure and print a row per shape, with a column per dtype and pass."""
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    columns = [(dtype, pass_name) for dtype in arguments.dtype for pass_name in PRODUCTS]
    speed_ups: dict[tuple[str, str], list[float]] = {column: [] for column in columns}

    def compare(shape: Shape, dtype: str, pass_name: str) -> str:
        call = pytorch_call(shape, dtype, pass_name)
        ours = theirs = float("inf")
        for _ in range(arguments.rounds):
            theirs = min(theirs, median_seconds(call))
            seconds = our_seconds(arguments.binary, arguments.threads, shape, dtype, pass_name)
            ours = min(ours, seconds)
        speed_ups[dtype, pass_name].append(theirs / ours)
        work = shape.gigaflop(pass_name)
        return f"{work / ours:.0f} / {work / theirs:.0f} = {theirs / ours:.2f}"

    print(f"GFLOP/s, ours / PyTorch {torch.__version__}, threads: {arguments.threads}\n")
    print_row("Heads x tokens x dim", *(" ".join(column) for column in columns))
    print_row(*["---"] * (1 + len(columns)))
    for shape in SUITE if arguments.suite else [HEADLINE]:
        print_row(shape, *(compare(shape, *column) for column in columns))
    if arguments.suite:
        means = (statistics.geometric_mean(speed_ups[column]) for column in columns)
        print_row("Geometric mean", *(f"{mean:.2f}" for mean in means))


if __name__ == "__main__":
    main()
