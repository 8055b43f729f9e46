"""Trains a small transformer on sequences that are spread over all ranks.

    torchrun --standalone --nproc-per-node=2 examples/train_distributed.py

Each rank takes one GPU, or runs on the CPU if there are too few.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from flash_attn_hip.distributed import ring_attention, shard, ulysses_attention

VOCABULARY, HEADS, KV_HEADS, HEAD_DIM = 64, 8, 2, 16
WIDTH = HEADS * HEAD_DIM
METHODS = {"ring": ring_attention, "ulysses": ulysses_attention}


class Model(nn.Module):
    """One layer, in which only attention looks beyond a rank's own tokens."""

    def __init__(self, length: int, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self.attend = attend
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(length, WIDTH)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Return the logits of a shard."""
        qkv = self.qkv(self.tokens(tokens) + self.positions(positions))
        q, k, v = qkv.unflatten(2, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], 2)
        logits: Tensor = self.head(self.attend(q, k, v, causal=True).flatten(2))
        return logits


def main() -> None:
    """Train the model to name a sequence's first token, which only rank 0 holds."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--method", choices=METHODS, default="ring")
    parser.add_argument("--tokens", type=int, default=128, help="in a sequence, over all ranks")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    # With gloo beside RCCL or NCCL, the ranks compare their calls without waiting for a GPU.
    dist.init_process_group("gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl")
    print(f"rank {dist.get_rank()} runs on {device}")

    # The same seed gives every rank the same batches.
    torch.manual_seed(0)
    model = DistributedDataParallel(Model(arguments.tokens, METHODS[arguments.method]).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    positions = shard(torch.arange(arguments.tokens, device=device), dim=0)
    for step in range(1, arguments.steps + 1):
        tokens = torch.randint(VOCABULARY, (16, arguments.tokens)).to(device)
        labels = tokens[:, :1].expand_as(tokens)
        with torch.autocast(device.type, torch.bfloat16):
            logits = model(shard(tokens), positions)
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), shard(labels).flatten())
        # The wrapper averages the gradients over the ranks, as the mean over all tokens needs.
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        if step % 20 == 0 or step in (1, arguments.steps):
            total = loss.detach().clone()
            dist.all_reduce(total)
            if dist.get_rank() == 0:
                print(f"step {step:3}: loss {total.item() / dist.get_world_size():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
