"""The residual's way from the forward pass to the backward pass, on simulated GPUs."""

from types import SimpleNamespace

import exact
import pytest
import torch
from exact import assert_both_passes, assert_close, leaves, widened
from simulated import Array, Gpu, peek
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import flash_attn_hip as ours
from flash_attn_hip import _native
from flash_attn_hip._call import ARRAYS, Call
from flash_attn_hip._torch import autograd, operators


@pytest.fixture
def limit():
    yield ours.set_workspace_limit
    ours.set_workspace_limit(None)


def test_arrays_save_a_residual_unless_the_limit_is_zero(limit):
    gpu = Gpu("gfx90a")
    inputs = leaves((1, 640, 4, 128), (1, 640, 1, 128), (1, 640, 1, 128), dtype=torch.bfloat16)
    dout, wide = torch.randn_like(inputs[0]), [widened(x) for x in inputs]
    expected = torch.autograd.grad(exact.attention(*wide)[0], wide, dout.double())
    dqs = []
    for most, saves in ((None, True), (0, False)):
        limit(most)
        output = ours.forward(*(Array(gpu, x) for x in inputs))
        assert (output._residual is not None) == saves
        gradients = ours.backward(output, Array(gpu, dout))
        for got, wanted in zip((gradients.dq, gradients.dk, gradients.dv), expected, strict=True):
            assert_close(peek(got), wanted)
        dqs.append(peek(gradients.dq).clone())
    assert not torch.equal(*dqs)


@pytest.mark.parametrize("value", [-1, 0.5, "1 GiB"])
def test_a_limit_must_be_a_number_of_bytes(limit, value):
    with pytest.raises((TypeError, ValueError), match=r"`limit`.*number of bytes"):
        limit(value)


def test_pytorch_asks_the_plan_by_shapes_alone(limit):
    device = Gpu("sm_80").name

    def wants(shape, **options):
        with FakeTensorMode():
            x = torch.empty(shape, dtype=torch.bfloat16, device=device)
            apart = {"k": x, "v": x} if len(shape) == 4 else {}
            return operators.wants_residual(Call(q=x, **apart, **options))

    assert wants((2, 2048, 16, 128), causal=True) and wants((2, 2048, 3, 16, 128))
    assert not wants((1, 16, 1, 128)) and not wants((2, 2048, 16, 128), softcap=30.0)
    limit(0)
    assert not wants((2, 2048, 16, 128))


@pytest.fixture
def residuals(monkeypatch):
    """Sends the operators' work to a simulated GPU, and lists what their backward passes get."""
    gpu, seen = Gpu("gfx90a"), []
    queue = None, gpu.stream, lambda size: Array(gpu, torch.empty(size, dtype=torch.uint8))

    def on_gpu(native, call, *groups):
        copies = {}

        def lend(tensors):
            copies.update({id(x): (x, Array(gpu, x)) for x in tensors if x is not None})
            return tuple(None if x is None else copies[id(x)][1] for x in tensors)

        *groups, written, residual = groups
        lent = Call._make(lend(call[:ARRAYS]) + call[ARRAYS:])
        native(lent, *map(lend, groups), lend(written), queue, *lend(residual))
        gpu.call("synchronize", gpu.stream)
        for x in (*written, *residual * (native is _native.forward)):
            if x is not None:
                x.copy_(copies[id(x)][1].host)

    def forward(call, results, _, *residual):
        on_gpu(_native.forward, call, results, residual)

    def backward(call, saved, gradients, _, *residual):
        seen.append(residual)
        on_gpu(_native.backward, call, saved, gradients, residual)

    monkeypatch.setattr(operators, "_native", SimpleNamespace(forward=forward, backward=backward))
    monkeypatch.setattr(operators, "lend", tuple)
    monkeypatch.setattr(operators, "lend_call", lambda call: call)
    monkeypatch.setattr(autograd, "wants_residual", lambda _: True)
    return seen


WRAPPERS = {
    "eager": lambda function: function,
    "compiled": lambda function: torch.compile(function, backend="aot_eager", fullgraph=True),
    "checkpointed": lambda function: lambda *x: checkpoint(function, *x, use_reentrant=False),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_autograd_hands_the_residual_on(residuals, wrapper):
    inputs = leaves((1, 640, 4, 128), (1, 640, 1, 128), (1, 640, 1, 128), dtype=torch.bfloat16)
    attend = WRAPPERS[wrapper](lambda q, k, v: ours.flash_attn_func(q, k, v))
    assert_both_passes(attend, lambda *x: exact.attention(*x)[0], *inputs)
    ((residual,),) = residuals
    assert residual.shape == (1, 640, 4, 256) and residual.any()
