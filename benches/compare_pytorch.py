#!/usr/bin/env python3
"""Time PyTorch's CPU attention beside flash-attn-hip's, and print a Markdown table.

Both are called from Python in this process, on the same threads and (batch, seq, heads, dim)
tensors, and both allocate their results. A figure is the best of several rounds, each the median of
a few calls; rounds alternate, so that a busy spell on the machine hits both. Needs torch and this
package, and for --plot matplotlib.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import torch

from flash_attn_hip import flash_attn_func

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The customary count of matrix products in each pass.
PRODUCTS = {"forward": 2, "backward": 5}
SECONDS_PER_ROUND = 0.2
Call = Callable[[], object]
# By dtype and pass, for each shape.
SpeedUps = dict[tuple[str, str], list[float]]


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
LONG_HEAD = Shape(4096, 128, heads=1, kv_heads=1)
# The attention of an image's VAE, and a global layer of Gemma 4.
WIDE = (
    Shape(4096, 512, heads=1, kv_heads=1),
    Shape(4096, 384, heads=1, kv_heads=1),
    Shape(2048, 512, kv_heads=2, causal=True),
)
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


def pytorch(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    """Call `scaled_dot_product_attention` as `flash_attn_func` is called."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=causal, enable_gqa=k.shape[1] < q.shape[1]
    )
    return out.transpose(1, 2)


def prepare(
    attention: Callable[..., torch.Tensor], shape: Shape, dtype: str, pass_name: str
) -> Call:
    """Prepare one pass on random tensors."""

    def random(heads: int) -> torch.Tensor:
        return torch.randn(1, shape.tokens, heads, shape.head_dim, dtype=DTYPES[dtype])

    inputs = [random(heads) for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
    forward = partial(attention, *inputs, causal=shape.causal)
    if pass_name == "forward":
        return forward
    for tensor in inputs:
        tensor.requires_grad_()
    out, dout = forward(), random(shape.heads)
    return lambda: torch.autograd.grad(out, inputs, dout, retain_graph=True)


def median_seconds(call: Call) -> float:
    """Time one round of `call`. A first call is a warm-up, unless it alone takes many rounds."""

    def once() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    first = once()
    if first > 5 * SECONDS_PER_ROUND:
        return first
    return statistics.median(once() for _ in range(max(3, int(SECONDS_PER_ROUND / first))))


def best_seconds(calls: list[Call], rounds: int) -> list[float]:
    """Time the calls in turns, and return the best round of each."""
    times = [[median_seconds(call) for call in calls] for _ in range(rounds)]
    return [min(own) for own in zip(*times, strict=True)]


def print_row(*cells: object, is_title: bool = False) -> None:
    """Print one line of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    if is_title:
        print("|---" * len(cells) + "|")


def compare(shapes: tuple[Shape, ...], dtypes: list[str], rounds: int) -> SpeedUps:
    """Print a row per shape, with a column per dtype and pass."""
    speed_ups: SpeedUps = {(dtype, pass_name): [] for dtype in dtypes for pass_name in PRODUCTS}

    def cell(shape: Shape, dtype: str, pass_name: str) -> str:
        calls = [prepare(x, shape, dtype, pass_name) for x in (flash_attn_func, pytorch)]
        ours, theirs = best_seconds(calls, rounds)
        speed_ups[dtype, pass_name].append(theirs / ours)
        work = shape.gigaflop(pass_name)
        return f"{work / ours:.0f} / {work / theirs:.0f} = {theirs / ours:.2f}"

    print_row("Heads x tokens x dim", *map(" ".join, speed_ups), is_title=True)
    for shape in shapes:
        print_row(shape, *(cell(shape, *column) for column in speed_ups))
    if len(shapes) > 1:
        means = map(statistics.geometric_mean, speed_ups.values())
        print_row("Geometric mean", *(f"{mean:.2f}" for mean in means))
    return speed_ups


def scale(dtypes: list[str], threads: int, rounds: int) -> None:
    """Print how our time for one long head follows the threads and the mask."""

    def on_threads(count: int, call: Call) -> object:
        torch.set_num_threads(count)
        return call()

    widths = (1024, 512, 256)
    # A width of 0 makes -1, which is no window.
    masks = [partial(flash_attn_func, window_size=(width - 1, 0)) for width in (0, *widths)]
    titles = ["Speed-up over one thread", "Causal", *(f"Window of {x}" for x in widths)]
    print_row(f"{LONG_HEAD}", "ms", *titles, is_title=True)
    for dtype, pass_name in product(dtypes, PRODUCTS):
        full = prepare(flash_attn_func, LONG_HEAD, dtype, pass_name)
        causal = replace(LONG_HEAD, causal=True)
        masked = [prepare(x, causal, dtype, pass_name) for x in masks]
        calls: list[Call] = [partial(on_threads, 1, full)]
        calls += [partial(on_threads, threads, call) for call in (full, *masked)]
        alone, whole, *parts = best_seconds(calls, rounds)
        ratios = [f"{time / whole:.2f}" for time in (alone, *parts)]
        print_row(f"{dtype} {pass_name}", f"{whole * 1e3:.1f}", *ratios)


def plot(shapes: tuple[Shape, ...], speed_ups: SpeedUps, path: Path) -> None:
    """Draw each speed-up as a dot, on a logarithmic axis."""
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.6), sharex=True, sharey=True)
    for panel, title in zip(panels, PRODUCTS, strict=True):
        for ((dtype, _), values), marker in zip(
            (item for item in speed_ups.items() if item[0][1] == title), "os^", strict=False
        ):
            panel.plot(values, [str(shape) for shape in shapes], marker, label=dtype)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:g}")
        panel.set(title=title, xlabel="times as fast as PyTorch, on the CPU")
        panel.grid(alpha=0.3)
    panels[0].invert_yaxis()
    panels[0].legend()
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    """Measure and print."""
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--suite", action="store_true", help=f"ten shapes, not only {HEADLINE}")
    choice.add_argument("--wide", action="store_true", help="head dims of 384 and 512")
    parser.add_argument("--scaling", action="store_true", help="also threads, masks and windows")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, help="an SVG or PNG file for the speed-ups")
    arguments = parser.parse_args()
    if arguments.threads < 1 or arguments.rounds < 1:
        parser.error("--threads and --rounds must be at least 1")

    torch.set_num_threads(arguments.threads)
    print(f"GFLOP/s, ours / PyTorch {torch.__version__}, threads: {arguments.threads}\n")
    shapes = SUITE if arguments.suite else WIDE if arguments.wide else (HEADLINE,)
    speed_ups = compare(shapes, arguments.dtype, arguments.rounds)
    if arguments.scaling:
        print()
        scale(arguments.dtype, arguments.threads, arguments.rounds)
    if arguments.plot:
        plot(shapes, speed_ups, arguments.plot)


if __name__ == "__main__":
    main()
