"""Numbers that fp32 cannot hold, and sizes past the limits, get our own refusal."""

import numpy as np
import pytest
import torch
from exact import indices

import flash_attn_hip as ours
from flash_attn_hip._shapes import MAX_AXIS, MAX_HEAD_DIM, MAX_ROWS

X = torch.zeros(1, 4, 2, 8)
STARTS = indices(0, 4)


def packed(x, **options):
    return ours.flash_attn_varlen_func(x[0], x[0], x[0], STARTS, STARTS, 4, 4, **options)


def compiled(x, **options):
    return torch.compile(ours.flash_attn_func, backend="eager")(x, x, x, **options)


# Each takes `(batch, seq, heads, dim)`.
CALLS = {
    "batched": lambda x, **options: ours.flash_attn_func(x, x, x, **options),
    "packed": packed,
    "explicit": lambda x, **options: ours.forward(x, x, x, **options),
    "cached": lambda x, **options: ours.flash_attn_with_kvcache(x, x, x, **options),
    "appending": lambda x, **options: ours.flash_attn_with_kvcache(
        x, X.clone(), X.clone(), x, x, cache_seqlens=0, **options
    ),
    "stacked": lambda x, **options: ours.flash_attn_qkvpacked_func(
        x[:, :, None].expand(-1, -1, 3, -1, -1), **options
    ),
    "numpy": lambda x, **options: ours.flash_attn_func(*[x.detach().numpy()] * 3, **options),
    "numpy, cached": lambda x, **options: ours.flash_attn_with_kvcache(
        *[x.detach().numpy()] * 3, **options
    ),
}


def refusal(call, *arguments, **options):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        call(*arguments, **options)
    return caught.type, *str(caught.value).split("; ")


def expanded(*shape):
    return torch.zeros(()).expand(shape)


@pytest.mark.parametrize("call", [*CALLS.values(), compiled], ids=[*CALLS, "compiled"])
@pytest.mark.parametrize("name", ["softcap", "softmax_scale"])
def test_a_float_that_fp32_cannot_hold_is_refused_like_any_other_out_of_range(call, name):
    *_, fix = refusal(call, X, **{name: 1e-35})
    for text in ("1e-50", "-1e-50", "1e50", "-1e300"):
        expected = ValueError, f"invalid `{name}`: it is {text}", fix
        assert refusal(call, X, **{name: float(text)}) == expected


def test_pytorchs_function_and_the_mask_refuse_such_floats_too():
    with pytest.raises(ValueError, match="`scale`: it is 1e-50"):
        ours.scaled_dot_product_attention(X, X, X, scale=1e-50)
    with pytest.raises(ValueError, match="`dropout_p`: its probability is -1e-50"):
        ours.dropout_mask(X, (1, 1, 1, 1), -1e-50, 0)


def test_a_tiny_probability_drops_nothing():
    x = torch.randn(X.shape)
    assert torch.equal(ours.flash_attn_func(x, x, x, 1e-50), ours.flash_attn_func(x, x, x))


# No machine has the memory for a result of any of these shapes.
TOO_LARGE = [
    ((1, 2**44, 2, 8), ValueError, f"keep each axis to {MAX_AXIS}"),
    ((1, 2**24, 2**24, 8), ValueError, f"heads to {MAX_ROWS}"),
    ((1, 2**20, 2, 2**28), RuntimeError, f"use a head dim from 1 to {MAX_HEAD_DIM}"),
    ((1, 2**24, 2**24, 0), ValueError, f"heads to {MAX_ROWS}"),
]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("shape", "error", "text"), TOO_LARGE)
def test_a_size_past_the_limits_is_refused_before_the_results_are_allocated(
    name, shape, error, text
):
    with pytest.raises(error, match=text):
        CALLS[name](expanded(*shape))
    with torch.autocast("cpu"), pytest.raises(error, match=text):
        CALLS[name](expanded(*shape).requires_grad_())


@pytest.mark.parametrize(
    ("query", "key", "value"),
    [
        ((1, 2, 2**44, 8), (1, 2, 4, 8), (1, 2, 4, 8)),
        ((2**22, 1, 2, 4, 8), (1, 2**22, 2, 4, 8), (2, 4, 8)),
        ((1, 6, 4, 8), (1, 2, 2**44, 8), (1, 3, 2**44, 8)),
        ((1, 2, 2**44, 0), (1, 2, 4, 0), (1, 2, 4, 8)),
    ],
)
def test_pytorchs_function_refuses_them_before_it_copies(query, key, value):
    inputs = [expanded(*shape) for shape in (query, key, value)]
    with pytest.raises(ValueError, match=r"`(query|key)`: its shape is .*; keep each axis"):
        ours.scaled_dot_product_attention(*inputs, enable_gqa=True)


def test_other_arguments_past_the_limits():
    for like in (X, X.numpy()):
        with pytest.raises(ValueError, match=r"`shape`: .*; keep each axis"):
            ours.dropout_mask(like, (1, 1, 4, 2**50), 0.5, 0)
    with pytest.raises(ValueError, match=r"`sinks`: .*; keep each axis"):
        ours.flash_attn_func(X, X, X, sinks=torch.zeros((), dtype=torch.float16).expand(2**50))
    x, many = X[0], STARTS[:1].expand(2**50)
    with pytest.raises(ValueError, match=f"`max_seqlen_k`: it is {2**50}"):
        ours.flash_attn_varlen_func(x, x, x, STARTS, STARTS, 4, 2**50, 0.5, return_attn_probs=True)
    for convert in (lambda x: x, np.asarray):
        with pytest.raises(ValueError, match="`cu_seqlens_q`: its shape is"):
            ours.flash_attn_varlen_func(*map(convert, (x, x, x, many, many)), 4, 4)


def test_the_limits_are_those_of_the_library():
    """With a small query, it is the library that refuses the same sizes in the keys."""
    for shape in (1, MAX_AXIS + 1, 1, 8), (1, MAX_ROWS // 256 + 1, 256, 8):
        x = expanded(*shape)
        _, reason, fix = refusal(ours.flash_attn_func, x, X, X)
        _, its_reason, its_fix = refusal(ours.flash_attn_func, X, x, x)
        assert (reason.replace("`q`", "`k`"), fix) == (its_reason, its_fix)
    small, large = (expanded(1, queries, 1, MAX_HEAD_DIM + 1) for queries in (1, 2**20))
    assert refusal(CALLS["batched"], small)[::2] == refusal(CALLS["batched"], large)[::2]
