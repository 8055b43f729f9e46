"""Calls that do not fit together fail on every rank, and leave the group usable."""

import re

import pytest
import torch
import torch.distributed as dist
from cluster import on_ranks
from torch._subclasses import FakeTensorMode

from flash_attn_hip.distributed import ring_attention, shard, ulysses_attention, unshard


def ones(tokens=8, heads=4, dim=16, **options):
    return torch.ones(1, tokens, heads, dim, **options)


def raises(kind, text):
    return pytest.raises(kind, match=re.escape(text))


@pytest.mark.parametrize("attend", [ring_attention, ulysses_attention])
@on_ranks(2, 4)
def test_one_odd_rank_is_an_error_on_all(attend):
    plain = {"q": ones(), "k": ones(), "v": ones()}
    in_bf16 = {name: x.bfloat16() for name, x in plain.items()}
    for change, kind, text in [
        ({"q": ones(6)}, ValueError, "[1, 8, 4, 16] on cpu on rank 0, and torch.float32 [1, 6, 4"),
        ({"k": ones(10), "v": ones(10)}, ValueError, "invalid `k`: it is torch.float32 [1, 8"),
        ({"k": ones(heads=2), "v": ones(heads=2)}, ValueError, "[1, 8, 2, 16] on cpu on rank 1"),
        ({"v": ones(dim=8)}, ValueError, "invalid `v`"),
        (in_bf16, ValueError, "and torch.bfloat16"),
        ({"causal": True}, ValueError, "`causal`: it is False on rank 0, and True on rank 1; make"),
        ({"softmax_scale": 0.5}, ValueError, "`softmax_scale`: it is None on rank 0, and 0.5"),
        ({"window_size": (-1, 4)}, ValueError, "`window_size[1]`: it is -1 on rank 0, and 4"),
        ({"sinks": torch.ones(4)}, ValueError, "`sinks`: it is None on rank 0"),
        ({"v": ones(requires_grad=True)}, ValueError, "`requires_grad`: it is False on rank 0"),
        # The rest are wrong whatever the other ranks do.
        ({"v": ones(6)}, ValueError, "invalid `v`: its shape is [1, 6, 4, 16]"),
        ({"q": ones()[0]}, ValueError, "invalid `q`: its shape is [8, 4, 16]"),
        ({"q": ones(dim=600), "k": ones(dim=600)}, RuntimeError, "the head dim is 600"),
        ({"k": ones().numpy()}, TypeError, "invalid `k`: it is a ndarray"),
        ({"k": FakeTensorMode().from_tensor(ones())}, TypeError, "`k`: it is a FakeTensor; pass"),
        ({"k": ones().double()}, TypeError, "invalid `k`: it is float64"),
        ({"q": ones().to(torch.float8_e4m3fn)}, TypeError, "`q`: it is torch.float8_e4m3fn"),
        ({"q": ones(device="meta")}, ValueError, "invalid `q`: it is on meta, and the group has"),
        ({"dropout_p": 2}, ValueError, "invalid `dropout_p`"),
        ({"softcap": "\N{ROCKET}" * 5000}, TypeError, "invalid `softcap`"),
    ]:
        with raises(kind, text):
            attend(**(plain | change if dist.get_rank() == 1 else plain))
    assert torch.allclose(attend(**plain), ones())


@on_ranks(2)
def test_the_ranks_must_call_one_function():
    with raises(ValueError, "it is ring_attention on rank 0, and unshard on rank 1"):
        unshard(ones()) if dist.get_rank() else ring_attention(ones(), ones(), ones())


@on_ranks(4)
def test_what_cannot_be_shared_evenly_is_refused():
    with raises(ValueError, "4 ranks cannot share the 10 tokens of its axis 1 evenly; pad it"):
        shard(ones(10))
    with raises(ValueError, "invalid `dim`: it is 4"):
        shard(ones(), dim=4)
    with raises(ValueError, "and torch.float32 [1, 9, 4, 16] on cpu on rank 3"):
        unshard(ones(9 if dist.get_rank() == 3 else 8))
    with raises(ValueError, "4 ranks cannot share its 6 heads evenly; use `ring_attention`"):
        ulysses_attention(*[ones(heads=6)] * 3)


@on_ranks(2)
def test_a_foreign_group_and_a_second_derivative_are_refused():
    groups = [dist.new_group([rank]) for rank in range(2)]
    with raises(ValueError, f"rank {dist.get_rank()} is not in it"):
        shard(ones(), groups[1 - dist.get_rank()])
    with raises(TypeError, "invalid `group`: it is a list"):
        shard(ones(), [0, 1])
    x = ones(requires_grad=True)
    for attend in ring_attention, ulysses_attention:
        with raises(RuntimeError, "no second derivative"):
            torch.autograd.grad(attend(x, x, x).sum(), x, create_graph=True)


def test_without_a_process_group_the_error_says_how_to_make_one():
    with raises(RuntimeError, "call `torch.distributed.init_process_group` first"):
        ring_attention(ones(), ones(), ones())
