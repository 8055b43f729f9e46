"""Our functions under `torch.func` and `FlopCounterMode`, and on jagged tensors."""

import pytest
import torch
from exact import assert_close, attention, indices, leaves, qkv, widened
from torch.func import grad, jacrev, vmap
from torch.utils.flop_counter import FlopCounterMode
from watching import kernel_calls

import flash_attn_hip as ours
from flash_attn_hip import flash_attn_func
from flash_attn_hip import scaled_dot_product_attention as sdpa

SHAPES = {
    "q": (2, 5, 4, 8),
    "k": (2, 7, 2, 8),
    "v": (2, 7, 2, 8),
    "bias": (4, 5, 7),
    "mask": (2, 1, 1, 7),
    "sinks": (4,),
}


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize(
    ("mapped", "shared", "calls"),
    [
        ("q k v", "", 1),
        ("q", "k v mask", 1),
        ("v mask", "q k", 1),
        ("bias", "q k v", 3),
        ("q", "k v bias", 3),
        ("k sinks", "q v", 3),
    ],
)
def test_gradients_for_each_entry(device, mapped, shared, calls, axis):
    def draw(name, *entries):
        x = torch.randn(*entries, *SHAPES[name])
        return x > -1 if name == "mask" else x

    def gradients(attend, own, common):
        def loss(floats):
            return attend(**own | common | floats, causal=True).sin().sum()

        return grad(loss)({name: x for name, x in (own | common).items() if name != "mask"})

    own = {name: draw(name, 3).movedim(0, axis) for name in mapped.split()}
    common = {name: draw(name) for name in shared.split()}
    with kernel_calls() as made:
        got = vmap(lambda own: gradients(flash_attn_func, own, common), axis)(own)
    assert made["backward"] == calls
    for n in range(3):
        entry = {name: x.select(axis, n) for name, x in own.items()}
        wide = [
            {k: x if k == "mask" else x.double() for k, x in d.items()} for d in (entry, common)
        ]
        for name, exact in gradients(lambda **x: attention(**x)[0], *wide).items():
            assert_close(got[name][n], exact)


def test_autograd_around_vmap():
    q, k, v = leaves((3, 2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8))
    outs = vmap(sdpa, (0, None, None))(q, k, v), sdpa(q, k, v)
    torch.testing.assert_close(*[(x, *torch.autograd.grad(x.sum(), (q, k, v))) for x in outs])


def test_autograd_around_grad_sees_the_output():
    q, k, v = qkv()
    _, value = torch.func.grad_and_value(lambda x: flash_attn_func(x, k, v).sum())(q)
    expected = torch.autograd.grad(flash_attn_func(q, k, v).sum(), k)
    torch.testing.assert_close(torch.autograd.grad(value, k), expected)


def test_a_jacobian_of_packed_sequences():
    def attend(q):
        return ours.flash_attn_varlen_func(q, k, k, starts, starts, 2, 2)

    (q, k), starts = torch.randn(2, 3, 1, 2), indices(0, 1, 3)
    torch.testing.assert_close(jacrev(attend)(q), torch.autograd.functional.jacobian(attend, q))


def test_dropout_obeys_the_randomness_of_vmap():
    def drop(randomness):
        return vmap(lambda x: sdpa(x, x, x, dropout_p=0.5), randomness=randomness)(twins)

    twins = torch.randn(1, 2, 9, 8).expand(2, -1, -1, -1, -1)
    assert torch.equal(*drop("same")) and not torch.equal(*drop("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        drop("error")


def test_autocast_with_an_expanded_input():
    def loss(q):
        with torch.autocast("cpu", torch.bfloat16):
            return sdpa(q, k, k).sum()

    q, k = torch.randn(2, 1, 2, 5, 8), torch.randn(1, 1, 5, 8).expand(1, 2, 5, 8)
    torch.testing.assert_close(vmap(grad(loss))(q), torch.stack([grad(loss)(x) for x in q]))


def test_higher_derivatives_are_errors_and_never_zeros():
    def loss(x):
        return sdpa(x, x, x).square().sum()

    x = torch.randn(1, 1, 3, 4)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad(lambda y: grad(loss)(y).sum())(x)
    with pytest.raises(RuntimeError, match="jvp"):
        torch.func.hessian(loss)(x)


def test_flops_of_packed_and_cached_calls():
    def count(function, *arguments, **options):
        with FlopCounterMode(display=False) as counter:
            function(*arguments, **options)
        return counter.get_total_flops() // (2 * 2 * 4 * 8)

    x, starts = torch.randn(10, 4, 8), indices(0, 3, 10)
    assert count(ours.flash_attn_varlen_func, x, x, x, starts, starts, 7, 7) == 3 * 3 + 7 * 7
    assert count(ours.flash_attn_qkvpacked_func, torch.randn(2, 5, 3, 4, 8)) == 2 * 5 * 5
    new, (k, v) = torch.randn(2, 1, 4, 8), torch.randn(2, 2, 16, 4, 8)
    assert count(ours.flash_attn_with_kvcache, new, k, v) == 2 * 16
    assert count(ours.flash_attn_with_kvcache, new, k, v, new, new, None, None, indices(2, 6)) == 10


def jagged(values, offsets, lengths=None):
    lengths = None if lengths is None else torch.tensor(lengths)
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor(offsets), lengths).transpose(
        1, 2
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("has_holes", [False, True])
def test_jagged_tensors_are_packed_sequences(device, dtype, has_holes):
    inputs = leaves((90, 4, 32), (120, 2, 32), (120, 2, 32), dtype=dtype)
    starts = [0, 60, 60, 90], [0, 50, 70, 120], [0, 50, 70, 120]
    lengths = ([55, 0, 30], [40, 20, 49], [40, 20, 49]) if has_holes else (None,) * 3
    query, key, value = map(jagged, inputs, starts, lengths)
    with kernel_calls() as calls:
        out = sdpa(query, key, value, is_causal=True, enable_gqa=True)
    assert calls == {"forward": 1} and out.shape == query.shape

    wide, expected = [widened(x) for x in inputs], torch.zeros(90, 4, 32, dtype=torch.float64)
    for n in (0, 2):
        ends = [s[n] + own[n] if own else s[n + 1] for s, own in zip(starts, lengths, strict=True)]
        rows = [slice(s[n], end) for s, end in zip(starts, ends, strict=True)]
        pieces = [x[None, own] for x, own in zip(wide, rows, strict=True)]
        expected[rows[0]] = attention(*pieces, causal=True, alignment="top_left")[0][0]
    got, dout = out.transpose(1, 2).values(), torch.randn(90, 4, 32, dtype=dtype)
    assert_close(got, expected)
    wanted = torch.autograd.grad(expected, wide, dout.double())
    for gradient, exact in zip(torch.autograd.grad(got, inputs, dout), wanted, strict=True):
        assert_close(gradient, exact)


def test_jagged_tensors_compile():
    x = jagged(torch.randn(5, 2, 8), [0, 2, 5])
    compiled = torch.compile(sdpa, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, x, x).values(), sdpa(x, x, x).values())


@pytest.mark.parametrize("is_compiled", [False, True])
def test_keys_and_values_that_were_built_apart_must_agree(is_compiled):
    attend = torch.compile(sdpa, backend="aot_eager", fullgraph=True) if is_compiled else sdpa
    values = torch.randn(5, 2, 8)
    x, same, other = (jagged(values, [0, middle, 5]) for middle in (2, 2, 3))
    torch.testing.assert_close(attend(x, x, same).values(), sdpa(x, x, x).values())
    for value in (other, jagged(values, [0, 2, 5], [2, 1])):
        with pytest.raises(ValueError, match="`value`: its sequences are not those of `key`"):
            attend(x, x, value)


def test_other_jagged_axes():
    offsets = torch.tensor([0, 2, 5])
    values = torch.randn(5, 3, 8)
    x = torch.nested.nested_tensor_from_jagged(values, offsets)
    torch.testing.assert_close(sdpa(x, x, x).values(), sdpa(values, values, values))
    x = torch.nested.nested_tensor_from_jagged(values[:, 0], offsets)
    for got, own in zip(sdpa(x, x, x).unbind(), x.unbind(), strict=True):
        torch.testing.assert_close(got, sdpa(own, own, own))


def test_wrong_jagged_calls_are_named():
    x = jagged(torch.randn(5, 2, 8), [0, 2, 5])
    with pytest.raises(ValueError, match=r"`key`: its layout is torch\.strided"):
        sdpa(x, torch.randn(2, 2, 5, 8), x)
    with pytest.raises(ValueError, match="`attn_mask`"):
        sdpa(x, x, x, torch.ones(5, 5, dtype=torch.bool))
