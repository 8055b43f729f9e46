"""`activate` reaches PyTorch's attention on every path, and changes no result."""

import contextlib
import copy
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.attention as pytorch_attention
from exact import assert_close, attention, indices, leaves, widened
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from watching import kernel_calls

import flash_attn_hip as ours

NAME = "flash_attn_hip"


@pytest.fixture(autouse=True)
def _switch_off_and_nothing_counted():
    ours.summary(reset=True)
    yield
    ours.deactivate()


def qkv(dtype=torch.float32, dim=16):
    return leaves((2, 4, 9, dim), (2, 4, 13, dim), (2, 4, 13, dim), dtype=dtype)


def both_passes(function, *inputs):
    out = function(*inputs)
    return out, *torch.autograd.grad(out.float().square().sum(), inputs)


def assert_same_either_way(run, **expected_calls):
    """Return the result with the switch on."""
    with kernel_calls() as calls:
        expected = run()
        assert not calls
        with ours.activate():
            got = run()
    assert calls == expected_calls
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
    return got


def test_it_reaches_a_reference_that_was_taken_earlier(device):
    inputs = qkv()
    assert_same_either_way(lambda: both_passes(sdpa, *inputs), forward=1, backward=1)
    assert ours.summary() == ours.Summary(taken=1, traced=0, passed_on={})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_with_every_option(device, mode):
    q, k, v = leaves((2, 4, 9, 16), (2, 2, 13, 16), (2, 2, 13, 8))
    bias = torch.randn(9, 13)
    with mode():
        assert_same_either_way(lambda: sdpa(q, k, v, bias, scale=0.3, enable_gqa=True), forward=1)
        assert_same_either_way(lambda: sdpa(q, k, v, is_causal=True, enable_gqa=True), forward=1)


def test_autocast_and_other_threads():
    inputs, results = qkv(), []

    def run():
        with torch.autocast("cpu", torch.bfloat16):
            results.append(sdpa(*inputs))

    with ours.activate(), kernel_calls() as calls:
        thread = threading.Thread(target=run)
        thread.start()
        thread.join()
    assert calls == {"forward": 1} and results[0].dtype == torch.bfloat16


def test_turning_it_on_and_off():
    def is_on():
        with kernel_calls() as calls:
            sdpa(*qkv())
        assert bool(calls) == (pytorch_attention.current_flash_attention_impl() == "flash_attn_hip")
        return bool(calls)

    assert "flash_attn_hip" in pytorch_attention.list_flash_attention_impls() and not is_on()
    with pytest.raises(KeyError), ours.activate():
        with ours.activate():
            assert is_on()
        assert is_on()
        raise KeyError
    assert not is_on()
    ours.deactivate()
    for on in (ours.activate, lambda: pytorch_attention.activate_flash_attention_impl(NAME)):
        for off in (ours.deactivate, pytorch_attention.restore_flash_attention_impl):
            on()
            assert is_on()
            off()
            assert not is_on()


def test_it_puts_back_the_implementation_that_it_displaced(monkeypatch):
    class Other:
        def remove(self):
            pass

    monkeypatch.setitem(pytorch_attention._registry._FLASH_ATTENTION_IMPLS, "other", Other)
    pytorch_attention.activate_flash_attention_impl("other")
    with ours.activate():
        assert pytorch_attention.current_flash_attention_impl() == NAME
    assert pytorch_attention.current_flash_attention_impl() == "other"
    pytorch_attention.restore_flash_attention_impl()


def test_the_backward_pass_may_come_after_the_switch_is_off():
    inputs = qkv()
    with ours.activate():
        out = sdpa(*inputs)
    with kernel_calls() as calls:
        out.sum().backward()
    assert calls == {"backward": 1}


@pytest.mark.parametrize("order", ["bhsd", "bshd", "sbhd"])
@pytest.mark.parametrize("is_sliced", [False, True])
def test_the_result_lies_in_memory_as_pytorchs_does(order, is_sliced):
    sizes = {"b": 2, "h": 3, "s": 5, "d": 16}
    x = torch.einsum(f"{order}->bhsd", torch.randn([sizes[axis] for axis in order]))
    x = x[:, :, 1:, :8] if is_sliced else x
    assert (
        assert_same_either_way(lambda: sdpa(x, x, x), forward=1).stride() == sdpa(x, x, x).stride()
    )


@pytest.mark.parametrize(
    ("reason", "inputs", "context"),
    [
        ("the dtype is float64", lambda: qkv(torch.float64), contextlib.nullcontext),
        ("the head dim is 4104", lambda: qkv(dim=4104), contextlib.nullcontext),
        (r"sdpa_kernel(MATH)", qkv, lambda: sdpa_kernel(SDPBackend.MATH)),
    ],
)
def test_what_we_cannot_run_goes_to_pytorch(device, reason, inputs, context):
    inputs = inputs()
    with context():
        got = assert_same_either_way(lambda: both_passes(sdpa, *inputs))
    counts = ours.summary()
    ((said, count),) = counts.passed_on.items()
    assert reason in said and count == 1 and counts.taken == 0 and got[0].device == inputs[0].device
    assert str(counts).endswith(f"0 taken by flash_attn_hip, 1 passed on to PyTorch\n  1: {said}")


def test_a_chip_without_kernels_is_a_reason():
    ask = "import flash_attn_hip; print(flash_attn_hip._native.refusal('hip:0', 'float16', 64, 64))"
    sim = Path(__file__).resolve().parents[2] / "scripts/sim"
    assert "gfx701" in subprocess.check_output(
        [sim, "gfx701", sys.executable, "-c", ask], text=True
    )
    assert ours._native.refusal("cpu", "float16", 64, 64) is None


def test_a_wrong_call_gets_pytorchs_own_error():
    q, k, v = qkv()
    with pytest.raises(RuntimeError) as expected:
        sdpa(q, k[..., :8], v)
    with ours.activate(), pytest.raises(RuntimeError) as got:
        sdpa(q, k[..., :8], v)
    assert str(got.value) == str(expected.value) and got.value.__context__ is None


def test_tensors_with_rules_of_their_own_go_to_pytorch():
    from torch.testing._internal.two_tensor import TwoTensor

    x = TwoTensor(torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 8))
    assert_same_either_way(lambda: sdpa(x, x, x).b)
    nested = torch.nested.nested_tensor([torch.randn(2, 5, 8), torch.randn(2, 3, 8)])
    assert_same_either_way(lambda: sdpa(nested, nested, nested).unbind())
    assert sum(ours.summary().passed_on.values()) == 2


def test_forward_mode_goes_to_pytorch():
    # PyTorch's fused kernel has no forward mode, and takes no other head dim for the values.
    q, k, v = (x.detach() for x in leaves((2, 4, 9, 16), (2, 4, 13, 16), (2, 4, 13, 8)))
    assert_same_either_way(lambda: torch.func.jvp(lambda x: sdpa(x, k, v), (q,), (q,)))


@pytest.mark.parametrize("option", ["bias", "mask", "causal"])
def test_a_second_derivative_that_worked_by_luck_still_works(option):
    q, k, v, bias = leaves((2, 4, 9, 16), (2, 2, 13, 16), (2, 2, 13, 8), (4, 9, 13))
    mask = {"bias": bias, "mask": (bias > 0) & (torch.arange(9) > 0)[:, None]}.get(option)
    inputs = (q, k, v, bias) if option == "bias" else (q, k, v)

    def penalty():
        out = sdpa(q, k, v, mask, is_causal=option == "causal", enable_gqa=True)
        gradients = torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(x.square().mean() for x in gradients), inputs)

    assert_same_either_way(penalty, forward=1, backward=2)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_an_output_that_is_changed_in_place(is_checkpointed):
    def attend(*inputs):
        return sdpa(*inputs).mul_(3).sin()

    # With another head dim for the values, PyTorch's attention is unfused.
    inputs = leaves((2, 4, 9, 16), (2, 4, 13, 16), (2, 4, 13, 8))
    run = partial(checkpoint, attend, use_reentrant=False) if is_checkpointed else attend
    forwards = 3 if is_checkpointed else 2
    assert_same_either_way(lambda: both_passes(run, *inputs), forward=forwards, backward=1)


def test_a_checkpoint_still_frees_the_output():
    def attend(*inputs):
        out = sdpa(*inputs)
        memory.append(StorageWeakRef(out.untyped_storage()))
        return out.sin()

    memory = []
    with ours.activate():
        result = checkpoint(attend, *qkv(), use_reentrant=False)
    assert result.requires_grad and memory[0].expired()


def test_the_second_derivative_sees_the_same_dropout():
    q, k, v = qkv()
    with ours.activate():
        out = sdpa(q, k, v, dropout_p=0.5)
    dout = torch.zeros_like(out, requires_grad=True)
    (dv,) = torch.autograd.grad(out, v, dout, create_graph=True)
    # The output is linear in v, so this is the output again.
    torch.testing.assert_close(torch.autograd.grad(dv, dout, v)[0], out)


def test_torch_func():
    def loss(q, k, v):
        return sdpa(q, k, v, is_causal=True).square().sum()

    q, k, v = (x.detach() for x in qkv())
    per_sample = torch.vmap(torch.func.grad(loss, (0, 1)), (0, None, None))
    assert_same_either_way(lambda: per_sample(torch.stack([q, 2 * q]), k, v), forward=1, backward=1)
    assert_same_either_way(lambda: torch.vmap(sdpa)(q, k, v), forward=1)


def test_a_call_in_the_uncompiled_part_of_a_compiled_function():
    def skipped(x):
        return sdpa(x, x, x)

    x, uncompiled = qkv()[0], torch.compiler.disable(skipped, recursive=False)
    compiled = torch.compile(lambda x: uncompiled(x.sin()), backend="eager")
    assert_same_either_way(lambda: compiled(x), forward=1)
    assert ours.summary() == ours.Summary(taken=1, traced=0, passed_on={})


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_code_follows_the_switch(mode):
    inputs = qkv()
    compiled = torch.compile(lambda *x: sdpa(*x).sin(), backend="aot_eager", fullgraph=True)
    with mode():
        for _ in range(2):
            assert_same_either_way(lambda: compiled(*inputs), forward=1)
    assert ours.summary().traced > 0 and not ours.summary().passed_on


def test_inductor_with_changing_lengths():
    compiled = torch.compile(sdpa, dynamic=True, fullgraph=True)
    batches = [leaves(*[(2, 4, tokens, 16)] * 3) for tokens in (9, 20)]
    assert_same_either_way(
        lambda: [both_passes(compiled, *x) for x in batches], forward=2, backward=2
    )


def test_an_exported_model_keeps_pytorchs_operator():
    class Model(nn.Module):
        def forward(self, x):
            return sdpa(x, x, x)

    with ours.activate():
        graph = str(torch.export.export(Model(), (torch.randn(1, 2, 5, 8),)).graph)
    assert "aten.scaled_dot_product_attention" in graph and NAME not in graph


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_flops_are_counted_as_pytorch_counts_its_own(mode):
    def count():
        with mode(), FlopCounterMode(display=False) as counter:
            out = sdpa(*inputs)
            if out.requires_grad:
                out.sum().backward()
        return counter.get_total_flops()

    inputs = qkv()
    with ours.activate(), kernel_calls() as calls:
        products = 7 if mode is torch.enable_grad else 2
        assert count() == products * 2 * 2 * 4 * 9 * 13 * 16 and calls["forward"] == 1


MASKS = {
    "none": {},
    "padding": {"key_padding_mask": torch.arange(7) >= torch.tensor([[7], [4]])},
    "causal": {"attn_mask": torch.ones(7, 7, dtype=torch.bool).triu(1)},
}
MASKS["both"] = MASKS["padding"] | MASKS["causal"]


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_multihead_attention(device, masks, mode):
    layer, x = nn.MultiheadAttention(32, 4, batch_first=True).eval(), torch.randn(2, 7, 32)
    masks = {name: mask.to(device) for name, mask in MASKS[masks].items()}
    with mode():
        assert_same_either_way(lambda: layer(x, x, x, need_weights=False, **masks), forward=1)
        assert_same_either_way(lambda: layer(x, x, x, **masks))


@pytest.mark.parametrize("masks", MASKS)
def test_a_transformer_encoder_in_inference(device, masks):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 7, 32)
    masks = copy.copy(MASKS[masks])
    masks = [masks[n].to(device) if n in masks else None for n in ("attn_mask", "key_padding_mask")]
    with torch.no_grad():
        assert_same_either_way(lambda: encoder(x, *masks), forward=2)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_jagged_tensors(is_compiled):
    def attend(values):
        x = torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=5, max_seqlen=7)
        x = x.transpose(1, 2)
        return (sdpa(x, x, x) + x).values()

    (values,), offsets = leaves((12, 2, 8)), torch.tensor([0, 5, 12])
    run = torch.compile(attend, backend="aot_eager") if is_compiled else attend
    assert_same_either_way(lambda: both_passes(run, values), forward=1, backward=1)


@pytest.fixture
def varlen():
    """`scripts/gpu-check` runs this file with whatever PyTorch a machine has."""
    module = pytest.importorskip("torch.nn.attention.varlen")
    if not hasattr(module, "varlen_attn_out"):
        pytest.skip("this PyTorch has an earlier form of `varlen_attn`")
    return module


@pytest.mark.parametrize("is_compiled", [False, True])
def test_varlen_attn(device, varlen, is_compiled):
    def attend(q, k, v):
        options = {
            "window_size": (-1, 0),
            "enable_gqa": True,
            "return_aux": varlen.AuxRequest(lse=True),
        }
        return varlen.varlen_attn(q, k, v, starts, starts, 70, 70, **options)

    def exact(*inputs):
        pieces = zip(*(x[None].split([70, 30], 1) for x in inputs), strict=True)
        outs, lses = zip(*(attention(*piece, causal=True) for piece in pieces), strict=True)
        return torch.cat(outs, 1)[0], torch.cat(lses, 2)[0]

    inputs = leaves((100, 4, 32), (100, 2, 32), (100, 2, 32), dtype=torch.bfloat16)
    starts, wide = indices(0, 70, 100), [widened(x) for x in inputs]
    run = torch.compile(attend, backend="aot_eager", fullgraph=True) if is_compiled else attend
    with ours.activate(), kernel_calls() as calls:
        got, expected = run(*inputs), exact(*wide)
        douts = [torch.randn_like(x) for x in got]
        got += torch.autograd.grad(got, inputs, douts)
    expected += torch.autograd.grad(expected, wide, [x.double() for x in douts])
    assert calls == {"forward": 1, "backward": 1}
    for result, wanted in zip(got, expected, strict=True):
        assert_close(result, wanted)


def test_varlen_attn_out_over_pages(device, varlen):
    q, (k, v) = torch.randn(3, 2, 32), torch.randn(2, 4, 16, 2, 32)
    out, pages = torch.empty_like(q), indices(2, 0)[None]
    with ours.activate(), kernel_calls() as calls:
        cache = {"seqused_k": indices(20), "block_table": pages}
        varlen.varlen_attn_out(out, q, k, v, indices(0, 3), None, 3, 20, **cache)
    keys, values = (x[pages].flatten(1, 2)[:, :20].double() for x in (k, v))
    assert_close(out, attention(q[None].double(), keys, values)[0][0])
    assert calls == {"cached": 1}


def test_varlen_attn_is_passed_on_once(varlen):
    x, starts = torch.randn(5, 2, 8, dtype=torch.float64, requires_grad=True), indices(0, 5)
    with ours.activate(), pytest.raises(NotImplementedError, match="_flash_attention_forward"):
        varlen.varlen_attn(x, x, x, starts, starts, 5, 5)
    assert ours.summary().passed_on == {"the dtype is float64": 1}
