"""The operators among PyTorch's other machinery."""

import pytest
import torch
from exact import indices, leaves, qkv
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import flash_attn_hip as ours
from flash_attn_hip import _call, flash_attn_func
from flash_attn_hip._call import Call
from flash_attn_hip._torch import operators

pytestmark = pytest.mark.usefixtures("device")


def call(q, k=None, v=None, **changes):
    return Call(q=q, k=k, v=v, causal=True, **changes)


CALLS = {
    "plain": lambda: call(*qkv(torch.bfloat16, 9, 11)),
    "heads first": lambda: call(*qkv(queries=9, keys=11), heads_first=True),
    "packed stack": lambda: call(
        *leaves((12, 3, 2, 8)), cu_seqlens_q=indices(0, 5, 12), cu_seqlens_k=indices(0, 5, 12)
    ),
    "options": lambda: call(
        *leaves((2, 9, 4, 8), (2, 11, 2, 2, 8)),
        bias=leaves((9, 11))[0],
        sinks=leaves(4)[0],
        seed=torch.tensor([7]),
        dropout_p=0.2,
        window_left=4,
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name):
    arguments = CALLS[name]()
    torch.library.opcheck(operators.forward, tuple(arguments))
    arguments = [x.detach() if isinstance(x, torch.Tensor) else x for x in arguments]
    out, lse, state = operators.forward(*arguments)
    saved = out, state, torch.randn_like(out), torch.randn_like(lse)
    torch.library.opcheck(operators.backward, (*saved, True, *arguments))


def test_arrays_come_first_in_a_call_and_those_with_gradients_first_of_all():
    """The package slices calls by these counts."""
    for declaration, arrays in (Call, _call.ARRAYS), (_call.Inference, _call.INFERENCE_ARRAYS):
        is_array = [x.startswith("Tensor") for x in _call.schema(declaration).split(", ")]
        assert is_array == [index < arrays for index in range(len(declaration._fields))]
    assert Call._fields[: _call.DIFFERENTIABLE] == ("q", "k", "v", "bias", "sinks")


def test_an_option_without_its_partner_is_not_ignored():
    x = torch.ones(4, 2, 8)
    with pytest.raises(TypeError, match="`seed`: it is None"):
        operators.forward(*call(*[x[None]] * 3, dropout_p=0.5))
    with pytest.raises(TypeError, match="`cu_seqlens_k`: it is None"):
        operators.forward(*call(x, x, x, cu_seqlens_q=indices(0, 4)))


def test_opcheck_of_the_mask():
    torch.library.opcheck(operators.dropout_mask, (torch.tensor([7]), 0.5, [2, 3, 4, 5]))
    packed = torch.tensor([7]), 0.5, [3, 9, 5], indices(0, 4, 9), True
    torch.library.opcheck(operators.dropout_mask, packed)


def test_the_compiled_dropout_mask_is_that_of_the_output():
    @torch.compile(fullgraph=True)
    def attend(q, v, starts):
        arguments = q, q, v, starts, starts, 8, 8, 0.5
        return ours.flash_attn_varlen_func(*arguments, return_attn_probs=True)

    v = torch.eye(8).repeat(2, 1)[:, None]
    out, _, random_bytes = attend(torch.zeros(16, 1, 8), v, indices(0, 8, 16))
    assert torch.equal(random_bytes[0].long(), (out[:, 0] == 0) * 255)


def results(function, *inputs, seed=0):
    torch.manual_seed(seed)
    outputs = function(*inputs)
    return *outputs, *torch.autograd.grad(outputs, inputs, [x.detach().cos() for x in outputs])


def assert_same(got, expected):
    assert [x.stride() for x in got] == [x.stride() for x in expected]
    assert all(map(torch.equal, got, expected))


def every_function(q, k, v):
    starts = torch.arange(3, dtype=torch.int32, device=q.device) * q.shape[1]
    packed = (x.flatten(0, 1) for x in (q, k, v))
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return (
        *flash_attn_func(q, k, v, causal=True, window_size=(q.shape[1] // 2, 0), return_lse=True),
        ours.flash_attn_varlen_func(*packed, starts, starts, q.shape[1], q.shape[1]),
        ours.scaled_dot_product_attention(*heads_first, enable_gqa=True),
    )


def test_compiling_the_whole_graph_with_changing_lengths():
    compiled = torch.compile(every_function, fullgraph=True)
    for length in (20, 31, 47):
        inputs = qkv(queries=length, keys=length)
        with torch.compiler.set_stance("fail_on_recompile" if length == 47 else "default"):
            got, expected = results(compiled, *inputs), results(every_function, *inputs)
        assert_same(got[:4], expected[:4])
        torch.testing.assert_close(got[4:], expected[4:])


def test_compiled_dropout_is_new_in_each_call_and_the_same_in_both_passes():
    @torch.compile(fullgraph=True)
    def twice(q, v):
        return flash_attn_func(q, q, v, 0.5), flash_attn_func(q, q, v, 0.5)

    q, v = torch.zeros(1, 32, 1, 32), torch.eye(32)[None, :, None].requires_grad_()
    first, second = twice(q, v)
    assert not torch.equal(first, second)
    (dv,) = torch.autograd.grad(first, v, v.detach())
    torch.testing.assert_close(dv[0, :, 0], first[0, :, 0].T)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(reentrant):
    def gradients(run):
        torch.manual_seed(0)
        inputs = qkv()
        run(*inputs).square().sum().backward()
        return [x.grad for x in inputs]

    def layer(*inputs):
        return flash_attn_func(*inputs, dropout_p=0.3)

    assert_same(
        gradients(lambda *x: checkpoint(layer, *x, use_reentrant=reentrant)), gradients(layer)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("needs_gradients", [False, True])
def test_autocast(device, dtype, needs_gradients):
    q, k, v = qkv()
    bias = torch.randn(70, 90)
    with torch.autocast(device.type, dtype), torch.set_grad_enabled(needs_gradients):
        out = flash_attn_func(q, k.to(dtype), v, bias=bias)
    expected = flash_attn_func(q.to(dtype), k.to(dtype), v.to(dtype), bias=bias)
    assert out.dtype == dtype and torch.equal(out, expected)
    if needs_gradients:
        assert_same(*(torch.autograd.grad(x.sum(), (q, k, v)) for x in (out, expected)))


def test_autocast_gives_each_repetition_of_an_expanded_input_its_own_gradient(device):
    q, k, v = qkv()
    k, bias = k[:1].expand(k.shape), leaves((70, 90), dtype=torch.float16)[0].expand(2, 4, 70, 90)

    def both_passes(*inputs):
        with torch.autocast(device.type, torch.bfloat16):
            out = flash_attn_func(*inputs[:3], bias=inputs[3])
        return out, *torch.autograd.grad(out.sum(), inputs)

    expected = both_passes(q, k.contiguous(), v, bias.contiguous())
    assert_same(both_passes(q, k, v, bias), expected)


def test_tracers_see_a_call_without_gradients():
    inputs, others = ([x.detach() for x in qkv()] for _ in range(2))
    traced = make_fx(lambda q, k, v: flash_attn_func(q, k, v))(*inputs)
    with torch.inference_mode():
        assert torch.equal(traced(*others), flash_attn_func(*others))


def test_derivatives_that_do_not_exist_are_errors():
    q, k, v = qkv()
    (dq,) = torch.autograd.grad(flash_attn_func(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (dq.square().sum() + q.sum()).backward()
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp"):
        flash_attn_func(forward_ad.make_dual(q.detach(), q.detach()), k.detach(), v.detach())


def test_the_explicit_passes_agree_with_autograd():
    inputs = qkv()
    output = ours.forward(*inputs, dropout_p=0.5, seed=2**64 - 1)
    dout = torch.randn_like(output.out)
    with torch.no_grad():
        got = ours.backward(output, dout)
        assert_same((got.dq, got.dk, got.dv), torch.autograd.grad(output.out, inputs, dout))


def test_calls_without_gradients_are_still_seen_by_whatever_watches():
    q, k, v = (x.detach() for x in qkv(queries=3, keys=5))
    expected = flash_attn_func(q, k, v)
    assert "flash_attn_hip.forward" in make_fx(lambda x: flash_attn_func(x, k, v))(q).code
    with torch.profiler.profile() as profile:
        flash_attn_func(q, k, v)
    assert any(event.name == "flash_attn_hip::forward_only" for event in profile.events())
    with torch.autocast(q.device.type, torch.bfloat16):
        assert flash_attn_func(q, k, v).dtype == torch.bfloat16
    assert torch.equal(flash_attn_func(q, k, torch._neg_view(-v)), expected)
    assert flash_attn_func(*(x.to("meta") for x in (q, k, v))).shape == expected.shape


def test_a_graph_that_was_traced_without_gradients_gives_them_later():
    q, k, v = qkv(queries=3, keys=5)
    graph = make_fx(lambda *x: flash_attn_func(*x))(q.detach(), k.detach(), v.detach())
    got, expected = (torch.autograd.grad(f(q, k, v).sum(), q) for f in (graph, flash_attn_func))
    assert_same(got, expected)


def test_eager_inference_skips_the_dispatcher(device, monkeypatch):
    def inference():
        cache = k.clone(), v.clone()
        return (
            flash_attn_func(q, k, v, causal=True),
            ours.scaled_dot_product_attention(k, k, v),
            ours.flash_attn_with_kvcache(q, *cache),
            ours.flash_attn_with_kvcache(q, *cache, v[:, :3], k[:, :3], cache_seqlens=9),
            *cache,
        )

    def counted(operator):
        return lambda *arguments: dispatched.append(operator) or operator(*arguments)

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    (q, k, v), dispatched = (x.detach() for x in qkv(torch.bfloat16, queries=3)), []
    for name in ("forward_only", "infer", "append"):
        monkeypatch.setattr(operators, name, counted(getattr(operators, name)))
    with Watcher():
        expected = inference()
    assert len(dispatched) == 4
    assert_same(inference(), expected)
    with device:
        assert_same(inference(), expected)
    assert len(dispatched) == 4
