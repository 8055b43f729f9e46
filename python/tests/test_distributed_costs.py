"""What a rank holds in memory, and when it waits."""

import weakref

import pytest
import torch
import torch.distributed as dist
from cluster import on_ranks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flash_attn_hip.distributed import _passes, ring_attention, shard, ulysses_attention
from flash_attn_hip.distributed._group import Group


class PeakMemory(TorchDispatchMode):
    """Counts the storage behind every tensor that an operator returns, workspaces included."""

    def __init__(self):
        super().__init__()
        self.storages, self.bytes = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
        results = operator(*arguments, **(keywords or {}))
        self.storages |= {x.untyped_storage() for x in tree_leaves(results) if torch.is_tensor(x)}
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self.storages))
        return results


def peak_bytes(attend, tokens, group):
    whole = torch.randn(3, 1, tokens, 16, 32, dtype=torch.bfloat16)
    shards = [shard(x, group).requires_grad_() for x in whole]
    with PeakMemory() as peak:
        attend(*shards, causal=True, group=group).sum().backward()
    return peak.bytes


@pytest.mark.parametrize("attend", [ring_attention, ulysses_attention])
@on_ranks(4)
def test_twice_the_ranks_need_about_half_the_memory(attend):
    pair, _ = dist.new_subgroups(2)
    assert peak_bytes(attend, 2048, None) <= 0.6 * peak_bytes(attend, 2048, pair)


@on_ranks(2, 4)
def test_the_ring_computes_while_it_sends():
    events, pass_on, run = [], Group.pass_on, _passes._run

    def logged_pass_on(group, tensors):
        wait, start = pass_on(group, tensors), len(events)
        return lambda: (events.append(f"waited after {events[start:].count('pass')}"), wait())[1]

    x = torch.randn(1, 32, 2, 8, requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Group, "pass_on", logged_pass_on)
        patch.setattr(_passes, "_run", lambda *call: (events.append("pass"), run(*call))[1])
        ring_attention(x, x, x, causal=True).sum().backward()
    waits = [event for event in events if event != "pass"]
    # Three rounds of the keys and values, and one of their gradients, whose last hop is alone.
    assert len(waits) == 4 * dist.get_world_size() - 3
    assert waits.index("waited after 0") == len(waits) - 1
