"""The names and the private functions of the stand-in."""

import importlib
import importlib.metadata
import importlib.util
import inspect

import pytest
import torch
from exact import assert_close, attention, indices, leaves, qkv, widened
from watching import kernel_calls

import flash_attn
import flash_attn_2_cuda
import flash_attn_hip
from flash_attn import flash_attn_interface as interface

PLAIN = {
    "dropout_p": 0.0,
    "softmax_scale": 32**-0.5,
    "causal": False,
    "window_size_left": -1,
    "window_size_right": -1,
    "softcap": 0.0,
    "alibi_slopes": None,
}


def forward(q, k, v, return_softmax=False, **options):
    return interface._flash_attn_forward(q, k, v, **PLAIN | options, return_softmax=return_softmax)


def backward(dout, q, k, v, out, lse, **options):
    gradients = [torch.full_like(x, torch.nan) for x in (q, k, v)]
    arrays = dout, q, k, v, out, lse, *gradients
    interface._flash_attn_backward(*arrays, **PLAIN | options, deterministic=False)
    return gradients


def exact_gradients(dout, inputs, **options):
    wide = [widened(x).requires_grad_() for x in inputs]
    return torch.autograd.grad(attention(*wide, **options)[0], wide, dout.double())


def test_the_metadata_says_what_it_is():
    metadata = importlib.metadata.metadata("flash-attn")
    assert metadata["Version"] == flash_attn.__version__ == "2.8.4+hip"
    assert metadata["Summary"].startswith("Not Dao-AILab's flash-attn")
    assert "Private :: Do Not Upload" in metadata.get_all("Classifier")
    assert importlib.metadata.packages_distributions()["flash_attn"] == ["flash-attn"]


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"flash_attn.flash_attn_interface.{wrapped}_flash_attn_{varlen}{direction}"
            for wrapped in ("", "_wrapped")
            for varlen in ("", "varlen_")
            for direction in ("forward", "backward")
        ),
        "flash_attn.bert_padding.unpad_input",
        "flash_attn.layers.rotary.RotaryEmbedding",
        "flash_attn.layers.rotary.apply_rotary_emb",
        "flash_attn.ops.triton.rotary.apply_rotary",
        "flash_attn_2_cuda.varlen_bwd",
    ],
)
def test_names_that_programs_import(name):
    module, _, function = name.rpartition(".")
    assert callable(getattr(importlib.import_module(module), function))


def test_what_it_lacks():
    assert interface.flash_attn_gpu is flash_attn_2_cuda
    # Wan prefers version 3's module, and misreads its result.
    assert importlib.util.find_spec("flash_attn_interface") is None
    assert importlib.util.find_spec("flash_attn.ops.rms_norm") is None
    for statement in ("import flash_attn.modules.mha", "from flash_attn.ops import rms_norm"):
        with pytest.raises(ModuleNotFoundError, match="stand-in of flash-attn-hip"):
            exec(statement)


@pytest.mark.parametrize("name", ["s_aux", "learnable_sink"])
def test_sinks_under_other_names(name):
    for function in flash_attn.__all__:
        assert name in inspect.signature(getattr(flash_attn, function)).parameters
    inputs, sinks = qkv(), torch.randn(4)
    expected = flash_attn_hip.flash_attn_func(*inputs, sinks=sinks)
    assert torch.equal(flash_attn.flash_attn_func(*inputs, **{name: sinks}), expected)
    with pytest.raises(ValueError, match="given twice"):
        flash_attn.flash_attn_func(*inputs, sinks=sinks, **{name: sinks})


@pytest.mark.parametrize("kind", [ValueError, RuntimeError])
@pytest.mark.parametrize("lengths", [16, indices(3, 16)])
def test_an_overflowing_cache(kind, lengths):
    new, (k, v) = torch.randn(2, 1, 2, 8), torch.zeros(2, 2, 16, 2, 8)
    with pytest.raises(kind, match="`cache_seqlens`"):
        flash_attn.flash_attn_with_kvcache(new, k, v, new, new, cache_seqlens=lengths)
    assert not k.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("queries", [70, 120])
def test_the_private_passes(dtype, queries):
    inputs, slopes = qkv(dtype, queries), torch.rand(4) / 8
    options = {"causal": True, "softcap": 20.0, "alibi_slopes": slopes}
    with kernel_calls() as calls, torch.autocast("cpu", torch.float16):
        out, lse, _, _ = forward(*inputs, **options, window_size_left=50)
        dout = torch.randn_like(out)
        gradients = backward(dout, *inputs, out, lse, **options, window_size_left=50)
    assert calls["backward"] == 1 and not out.requires_grad
    assert (lse[..., : max(queries - 90, 0)] == torch.inf).all()
    options["window_size"] = 50, -1
    assert_close(out, attention(*map(widened, inputs), **options)[0])
    for got, exact in zip(gradients, exact_gradients(dout, inputs, **options), strict=True):
        assert_close(got, exact)


def test_offsets_in_keys_and_values_keep_the_contract():
    q, k, v = (x.detach() for x in qkv(torch.bfloat16))
    inputs, dout = (q, k + 64, v + 32), torch.randn_like(q)
    gradients = backward(dout, *inputs, *forward(*inputs)[:2])
    for got, exact in zip(gradients, exact_gradients(dout, inputs), strict=True):
        assert_close(got, exact, floors=6)


@pytest.mark.parametrize(("dtype", "floors"), [(torch.bfloat16, 3), (torch.float32, None)])
def test_parts_of_the_keys_with_the_output_of_all_as_in_ring_attention(dtype, floors):
    q, k, v = inputs = qkv(dtype)
    (out, lse, _, _), dout = forward(*inputs), torch.randn_like(q)
    parts = zip(k.split(30, 1), v.split(30, 1), strict=True)
    dq, dk, dv = zip(*(backward(dout, q, *part, out, lse) for part in parts), strict=True)
    gradients = sum(x.float() for x in dq).to(dtype), torch.cat(dk, 1), torch.cat(dv, 1)
    for got, exact in zip(gradients, exact_gradients(dout, inputs), strict=True):
        assert_close(got, exact, floors)


def test_dropout_is_repeated_from_the_returned_state():
    inputs = qkv()
    out, lse, mask, state = forward(*inputs, return_softmax=True, dropout_p=0.25)
    dout, kept = torch.randn_like(out), (mask == 0) / 0.75
    gradients = backward(dout, *inputs, out, lse, dropout_p=0.25, rng_state=state)
    for got, exact in zip(
        gradients, exact_gradients(dout, inputs, kept=kept.double()), strict=True
    ):
        assert_close(got, exact)
    with pytest.raises(ValueError, match="`rng_state`: it is None"):
        backward(dout, *inputs, out, lse, dropout_p=0.25)


def test_packed_sequences_agree_with_the_public_function():
    inputs = leaves((100, 4, 32), (110, 2, 32), (110, 2, 32))
    packing, options = (
        (indices(0, 70, 100), indices(0, 50, 110), 70, 60),
        PLAIN | {"dropout_p": 0.3},
    )
    torch.manual_seed(1)
    expected = flash_attn.flash_attn_varlen_func(*inputs, *packing, 0.3, return_attn_probs=True)
    torch.manual_seed(1)
    out, lse, mask, state = interface._flash_attn_varlen_forward(
        *inputs, *packing, **options, return_softmax=True
    )
    torch.testing.assert_close((out, lse, mask), expected)

    dout, stack = torch.randn_like(out), torch.zeros(110, 2, 2, 32)
    gradients = torch.empty_like(out), *stack.unbind(1)
    delta = interface._flash_attn_varlen_backward(
        dout,
        *inputs,
        out,
        lse,
        *gradients,
        *packing,
        **options,
        deterministic=True,
        rng_state=state,
    )
    torch.testing.assert_close(gradients, torch.autograd.grad(expected[0], inputs, dout))
    torch.testing.assert_close(delta, (dout * out).sum(-1).T)


def test_caches_through_the_compiled_modules_functions():
    q, (k, v), pages = torch.randn(1, 3, 2, 32), torch.randn(2, 4, 16, 2, 32), indices(2, 0)[None]
    expected = attention(q.double(), *(x[pages].flatten(1, 2)[:, :20].double() for x in (k, v)))[0]
    packing = indices(0, 3), indices(0, 20), 3, 20
    packed = interface._flash_attn_varlen_forward(q[0], k, v, *packing, **PLAIN, block_table=pages)
    assert_close(packed[0], expected[0])
    out, lengths = torch.empty_like(q), indices(20)
    arrays = q, k, v, None, None, lengths, None, None, None, None, pages, None, out
    flash_attn_2_cuda.fwd_kvcache(*arrays, 32**-0.5, False, -1, -1, 0.0, True, 0)
    assert_close(out, expected)


def test_a_wrong_destination_is_refused_before_anything_is_written():
    q, k, v = inputs = qkv()
    out, lse, _, _ = forward(*inputs)
    dq, dk = torch.zeros_like(q), torch.zeros_like(k, dtype=torch.float16)
    with pytest.raises(ValueError, match=r"`dk`: it is torch\.float16"):
        arrays = out, q, k, v, out, lse, dq, dk, None
        interface._flash_attn_backward(*arrays, **PLAIN, deterministic=False)
    assert not dq.any()


def test_the_public_and_the_wrapped_functions_compile():
    def run(q, k, v):
        out, lse, _, _ = forward(q, k, v)
        return flash_attn.flash_attn_func(q, k, v, s_aux=q[0, 0, :, 0]), backward(
            q, q, k, v, out, lse
        )

    inputs = [x.detach() for x in qkv()]
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), run(*inputs))
