"""Time block-sparse attention on the CPU: beside our dense pass, and beside compiled FlexAttention.

python benches/compare_sparse.py --threads 2
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as theirs

import flash_attn_hip
from flash_attn_hip import BlockLists

BLOCK, HEAD_DIM = 128, 128
Step = Callable[[], object]


def medians(steps: dict[str, Step], rounds: int) -> dict[str, float]:
    """Time the steps in turn, so that a busy spell of the machine slows them all."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(own[1:]) for name, own in times.items()}


def beside_dense(q: Tensor, k: Tensor, v: Tensor, rounds: int) -> None:
    """Print each way's share of the dense time, in both passes."""
    count = q.shape[1] // BLOCK
    ranks = torch.randperm(count * count).view(count, count)
    ways: dict[str, dict[str, Any]] = {"dense": {}}
    for name, blocks in ("a tenth", ranks < round(count * count / 10)), ("all", ranks >= 0):
        mask = blocks.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
        bias = torch.zeros(mask.shape, dtype=q.dtype).masked_fill(~mask, -torch.inf)
        ways[f"lists, {name}"] = {"block_lists": BlockLists.from_blocks(blocks)}
        ways[f"mask, {name}"] = {"mask": mask}
        ways[f"bias, {name}"] = {"bias": bias}
    forward = {name: partial(flash_attn_hip.forward, q, k, v, **x) for name, x in ways.items()}
    backward = {
        name: partial(flash_attn_hip.backward, step(), q, with_dbias=False)
        for name, step in forward.items()
    }
    for title, steps in ("forward", forward), ("backward", backward):
        times = medians(dict(steps), rounds)
        dense = times.pop("dense")
        shares = " | ".join(f"{name} {own / dense:.3f}" for name, own in times.items())
        print(f"{q.dtype} {title}: dense {dense * 1e3:.0f} ms | {shares}")


def masks(tokens: int) -> dict[str, Any]:
    """Three `mask_mod`s."""
    document = torch.randint(tokens, (7,)).sort().values
    document = torch.searchsorted(document, torch.arange(tokens))

    def documents(_b: Tensor, _h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (document[q] == document[kv]) & (q >= kv)

    def prefix(_b: Tensor, _h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (kv < tokens // 8 + 10) | (q >= kv)

    def sliding_tiles(_b: Tensor, _h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        # Tiles of one block each lie in rows of eight, and see their neighbours.
        own, other = q // BLOCK, kv // BLOCK
        return ((own // 8 - other // 8).abs() <= 1) & ((own % 8 - other % 8).abs() <= 1)

    return {"documents": documents, "prefix": prefix, "sliding tiles": sliding_tiles}


def beside_flex(q: Tensor, k: Tensor, v: Tensor, rounds: int) -> None:
    """Print the times of the forward pass. FlexAttention has no other on the CPU."""
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    tokens, compiled = q.shape[2], torch.compile(theirs.flex_attention, dynamic=False)
    for name, mask_mod in masks(tokens).items():
        mask = theirs.create_block_mask(mask_mod, None, None, tokens, tokens, device="cpu")
        steps: dict[str, Step] = {
            "ours": partial(flash_attn_hip.flex_attention, q, k, v, block_mask=mask),
            "theirs": partial(compiled, q, k, v, block_mask=mask),
        }
        torch.testing.assert_close(*(step() for step in steps.values()), atol=2e-2, rtol=2e-2)
        ours, other = medians(steps, rounds).values()
        print(f"{q.dtype} {name}: {other * 1e3:.0f} / {ours * 1e3:.0f} ms = {other / ours:.2f}")


def main() -> None:
    """Run both comparisons."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--tokens", type=int, default=8192, help=f"a multiple of {BLOCK}")
    parser.add_argument("--heads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-flex", action="store_true", help="do not compile FlexAttention")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    for dtype in torch.float32, torch.bfloat16:
        q, k, v = torch.randn(3, 1, arguments.tokens, arguments.heads, HEAD_DIM, dtype=dtype)
        beside_dense(q, k, v, arguments.rounds)
        if not arguments.no_flex:
            beside_flex(q, k, v, arguments.rounds)


if __name__ == "__main__":
    main()
