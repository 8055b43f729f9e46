"""What only PyTorch on a real GPU can show. `scripts/gpu-check` names this file."""

import pytest
import torch
from exact import indices, qkv

import flash_attn_hip as ours
from flash_attn_hip import flash_attn_func


@pytest.fixture(autouse=True)
def _on_a_gpu(device):
    if device.type == "cpu":
        pytest.skip("it needs PyTorch's tensors on a real GPU")


def test_a_call_is_ordered_on_the_current_stream():
    q, k, v = (x.detach() for x in qkv(torch.bfloat16))
    expected, late = flash_attn_func(q, k, v), torch.zeros_like(v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert torch.equal(flash_attn_func(q, k, late.copy_(v)), expected)


def test_a_graph_replays_both_passes_with_new_dropout():
    def step():
        inputs = q.requires_grad_(), q, v.requires_grad_()
        out = flash_attn_func(*inputs, 0.5)
        return out.detach(), torch.autograd.grad(out, v, v.detach())[0]

    q, v = torch.zeros(1, 32, 1, 32), torch.eye(32)[None, :, None]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        out, dv = step()
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)
    torch.testing.assert_close(dv[0, :, 0], out[0, :, 0].T)


def test_a_graph_replays_decoding_at_any_length():
    def step():
        return ours.flash_attn_with_kvcache(q, *cache, k, v, cache_seqlens=lengths)

    q, k, v = (torch.randn(2, 1, heads, 128, dtype=torch.bfloat16) for heads in (8, 2, 2))
    cache = torch.randn(2, 2, 4096, 2, 128, dtype=torch.bfloat16)
    lengths, graph = torch.zeros(2, dtype=torch.int32), torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        out = step()
    for length in (5, 4000):
        lengths.fill_(length)
        graph.replay()
        assert torch.equal(cache[0, :, length], k[:, 0]) and torch.equal(out, step())


def test_a_foreign_array_on_the_gpu():
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    inputs = [x.detach() for x in qkv(torch.float16)]
    out = ours.forward(*map(Foreign, inputs)).out
    assert torch.equal(torch.from_dlpack(out), flash_attn_func(*inputs))


def test_a_tensor_left_on_the_cpu():
    q, k, v = qkv()
    with pytest.raises(ValueError, match="`v`: it is on cpu"):
        flash_attn_func(q, k, v.cpu())


def test_the_packed_dropout_mask_costs_only_itself():
    x = torch.randn(4096, 1, 8, dtype=torch.bfloat16)
    starts = indices(0, *range(2048, 4097, 16))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours.flash_attn_varlen_func(x, x, x, starts, starts, 2048, 2048, 0.1, return_attn_probs=True)
    assert 8 * 2**20 <= torch.cuda.max_memory_allocated() - before < 10 * 2**20
