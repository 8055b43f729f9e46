"""Arrays of other libraries, on simulated GPUs. Those run work only when something waits for it."""

import gc
from types import SimpleNamespace

import exact
import numpy as np
import pytest
import torch
from exact import assert_close, indices, leaves, widened
from simulated import Array, Gpu, peek

import flash_attn_hip as ours
from flash_attn_hip import _native
from flash_attn_hip._call import Call


@pytest.fixture(params=["gfx90a", "gfx1101", "sm_80"])
def gpu(request):
    return Gpu(request.param)


def test_both_passes(gpu):
    inputs = leaves((1, 70, 4, 64), (1, 90, 2, 64), (1, 90, 2, 64), dtype=torch.bfloat16)
    dout, wide = torch.randn_like(inputs[0]), [widened(x) for x in inputs]
    expected = exact.attention(*wide, causal=True)[0]

    output = ours.forward(*(Array(gpu, x) for x in inputs), causal=True)
    assert (output.out.device, output.out.dtype) == (gpu.name, "bfloat16")
    assert output.out.__dlpack_device__() == (gpu.kind, gpu.index)
    assert_close(peek(output.out), expected)
    gradients = ours.backward(output, Array(gpu, dout))
    expected = torch.autograd.grad(expected, wide, dout.double())
    for got, wanted in zip((gradients.dq, gradients.dk, gradients.dv), expected, strict=True):
        assert_close(peek(got), wanted)


def test_block_lists(gpu):
    inputs = leaves(*[(1, 130, 2, 64)] * 3, dtype=torch.bfloat16)
    blocks = torch.tensor([[1, 0, 1], [0, 1, 0], [1, 1, 0]]).bool()
    lists = ours.BlockLists.from_blocks(blocks, 64)
    on_gpu = ours.BlockLists(64, Array(gpu, lists.offsets), Array(gpu, lists.indices))
    out = ours.flash_attn_func(*(Array(gpu, x) for x in inputs), block_lists=on_gpu)
    mask = blocks.repeat_interleave(64, 0).repeat_interleave(64, 1)[:130, :130]
    assert_close(peek(out), exact.attention(*map(widened, inputs), mask=mask)[0])


def test_packed_stacks(gpu):
    (stack,), starts = leaves((80, 3, 2, 64), dtype=torch.bfloat16), indices(0, 80)
    out = ours.flash_attn_varlen_qkvpacked_func(Array(gpu, stack), Array(gpu, starts), 80)
    assert_close(peek(out), exact.attention(*widened(stack)[None].unbind(2))[0][0])


def test_the_dropout_mask_of_packed_sequences(gpu, monkeypatch):
    def random_bytes(place):
        np.random.seed(0)
        arguments = *map(place, (stack, starts)), 30, 0.5
        return ours.flash_attn_varlen_qkvpacked_func(*arguments, return_attn_probs=True)[2]

    stack, starts = torch.randn(50, 3, 2, 64, dtype=torch.float16), indices(2, 32, 32, 45)
    # These arrays have no functions of their own, so their results become PyTorch's.
    library = SimpleNamespace(from_dlpack=peek, where=torch.where)
    monkeypatch.setattr(Array, "__array_namespace__", lambda _: library, raising=False)
    on_gpu = random_bytes(lambda x: Array(gpu, x))
    np.testing.assert_array_equal(on_gpu.numpy(), random_bytes(torch.Tensor.numpy), strict=True)


def test_a_step_of_decoding(gpu):
    q, k, v = (torch.randn(1, 20, heads, 64, dtype=torch.bfloat16) for heads in (4, 1, 1))
    caches = [Array(gpu, x.index_fill(1, torch.tensor(19), 0)) for x in (k, v)]
    query, *new = (Array(gpu, x[:, 19:]) for x in (q, k, v))
    out = ours.flash_attn_with_kvcache(query, *caches, *new, cache_seqlens=19)
    assert_close(peek(out), exact.attention(q[:, 19:].double(), k.double(), v.double())[0])
    assert torch.equal(caches[0].host, k)
    with pytest.raises(ValueError, match="`cache_seqlens`: the length is 20, and 1 more"):
        ours.flash_attn_with_kvcache(query, *caches, *new, cache_seqlens=20)


def test_the_fp8_forward_pass_and_its_refusal():
    x, gpu = (torch.randn(1, 70, 1, 64) * 8).to(torch.float8_e4m3fn), Gpu("gfx950")
    descales = dict.fromkeys(
        ["q_descale", "k_descale", "v_descale"], Array(gpu, torch.tensor([0.05]))
    )
    out = peek(ours.flash_attn_func(*[Array(gpu, x)] * 3, **descales))
    expected = exact.attention(*[x.double() * 0.05] * 3)[0]
    assert out.dtype == torch.bfloat16 and (out - expected).norm() < 0.035 * expected.norm()
    output = ours.forward(*[Array(gpu, x)] * 3)
    with pytest.raises(ValueError, match="`output`: its inputs are in fp8; to train"):
        ours.backward(output, output.out)
    with pytest.raises(RuntimeError, match="not gfx1101"):
        ours.flash_attn_func(*[Array(Gpu("gfx1101"), x)] * 3)


def test_the_producers_pending_work_comes_first(gpu):
    q, v = (Array(gpu, torch.zeros(1, 8, 1, 64, dtype=torch.bfloat16)) for _ in range(2))
    gpu.call("fill", v.host.data_ptr(), 0x40, v.host.nbytes, gpu.stream)
    assert not v.host.any()
    assert (peek(ours.flash_attn_func(q, q, v)).view(torch.int16) == 0x4040).all()


def test_a_lent_stream_and_allocator_are_all_that_a_call_uses(gpu):
    """This is how the operators call for PyTorch's tensors on a GPU."""
    x = torch.randn(1, 40, 2, 59, dtype=torch.bfloat16)
    results = [Array(gpu, y) for y in (x * 0, torch.zeros(1, 2, 40), torch.zeros(1, 2, 40, 2))]
    q, spare, sizes = Array(gpu, x), Array(gpu, torch.zeros(1 << 20, dtype=torch.uint8)), []
    ours.forward(q, q, q)

    def allocate(size):
        sizes.append(size)
        return spare.__dlpack__()

    blocking_calls = gpu.runtime.flashSimBlockingCalls()
    _native.forward(
        Call(*(q.__dlpack__() for _ in range(3))),
        tuple(result.__dlpack__() for result in results),
        (None, gpu.stream, allocate),
    )
    assert gpu.runtime.flashSimBlockingCalls() == blocking_calls
    assert len(sizes) == 1 and not results[0].host.any()
    gpu.call("synchronize", gpu.stream)
    assert_close(results[0].host, exact.attention(*[x.double()] * 3)[0])


def test_devices_must_agree_and_exist():
    gpu, x = Gpu("gfx90a"), torch.zeros(1, 4, 1, 8)
    array = Array(gpu, x)
    with pytest.raises(ValueError, match=f"`k`: it is on cpu and `q` on {gpu.name}"):
        ours.forward(array, x.numpy(), array)
    gpu.index = 99
    with pytest.raises(ValueError, match="there is no hip:99"):
        ours.forward(array, array, array)
    gpu.kind = 8
    with pytest.raises(ValueError, match="`q`: it is on a device of DLPack's type 8"):
        ours.forward(array, array, array)


def test_results_go_to_the_arrays_own_library_and_outlive_the_call():
    x = np.random.randn(1, 9, 2, 8).astype(np.float32)
    foreign = SimpleNamespace(
        __dlpack__=x.__dlpack__,
        __dlpack_device__=x.__dlpack_device__,
        __array_namespace__=lambda: np,
    )
    out = ours.flash_attn_func(foreign, foreign, foreign)
    gc.collect()
    np.testing.assert_array_equal(out, ours.flash_attn_func(x, x, x), strict=True)


def test_a_cache_whose_buffer_is_read_only_is_not_written():
    k, v = np.zeros((2, 1, 4, 2, 8), np.float32)

    class Frozen(bytes):
        """Like an array whose capsule is too old to have a flag for that."""

        __dlpack__, __dlpack_device__ = map(staticmethod, (k.__dlpack__, k.__dlpack_device__))

    x = np.ones((1, 1, 2, 8), np.float32)
    with pytest.raises(ValueError, match="`k_cache`: its library does not let it change"):
        ours.flash_attn_with_kvcache(x, Frozen(), v, x, x, cache_seqlens=0)
    assert not k.any() and not v.any()
