"""`scaled_dot_product_attention` against PyTorch's in float64."""

import random
import warnings
from functools import partial

import pytest
import torch
from exact import assert_both_passes, assert_close, leaves, widened
from seeds import seeds
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs

from flash_attn_hip import scaled_dot_product_attention as ours

pytestmark = pytest.mark.usefixtures("device")
# PyTorch 2.11 broadcasts inputs that have no values. We follow 2.16, which takes the query's shape.
needs_todays_empty_shapes = pytest.mark.skipif(
    theirs(torch.ones(2, 1), torch.ones(1, 0, 1), torch.ones(1, 0, 1)).ndim != 2,
    reason="this PyTorch is no reference for empty inputs, since it still broadcasts them",
)


@pytest.mark.parametrize(
    ("query", "key", "value", "options"),
    [
        ((2, 4), (2, 4), (2, 4), {}),
        ((2, 4), (2, 4), (2, 4), {"is_causal": True, "scale": 0.5}),
        ((2, 6), (2, 2), (2, 2), {"enable_gqa": True}),
        ((2, 6), (2, 2), (2, 3), {"enable_gqa": True}),
        ((2, 4), (1, 1), (4,), {}),
        ((1,), (3,), (3,), {}),
        ((), (), (), {"is_causal": True}),
        ((2, 3, 2), (3, 2), (2, 1, 2), {}),
    ],
    ids=str,
)
def test_leading_axes(query, key, value, options):
    inputs = leaves((*query, 20, 16), (*key, 33, 16), (*value, 33, 24))
    assert_both_passes(partial(ours, **options), partial(theirs, **options), *inputs)


@pytest.mark.parametrize(
    ("batch", "shape"),
    [
        ((2,), (20, 33)),
        ((2,), (2, 1, 1, 33)),
        ((2, 3), (3, 1, 20, 33)),
        ((2, 3), (1, 1, 4, 20, 33)),
    ],
)
def test_masks(batch, shape):
    inputs = leaves((*batch, 4, 20, 16), (*batch, 4, 33, 16), (*batch, 4, 33, 16), shape)
    assert_both_passes(ours, theirs, *inputs)
    mask = torch.rand(shape) < 0.7
    assert_both_passes(partial(ours, attn_mask=mask), partial(theirs, attn_mask=mask), *inputs[:3])


def test_pytorchs_lower_right_mask():
    with torch.device("cpu"):
        lazy = causal_lower_right(20, 33)
    assert_both_passes(
        partial(ours, attn_mask=lazy),
        partial(theirs, attn_mask=torch.ones(20, 33, dtype=torch.bool).tril(13)),
        *leaves((1, 2, 20, 16), (1, 2, 33, 16), (1, 2, 33, 16)),
    )


def causal_bias(make, sizes):
    with torch.device("cpu"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Lower right causal bias will produce NaNs")
        return make(*sizes)


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (causal_upper_left, (7, 50)),
        (causal_lower_right, (33, 33)),
        (causal_lower_right, (1, 33)),
        (causal_lower_right, (20, 1)),
    ],
)
def test_a_causal_bias_of_other_sizes(make, sizes):
    lazy = causal_bias(make, sizes)
    inputs = leaves((1, 2, 20, 16), (1, 2, 33, 16), (1, 2, 33, 16))
    assert_both_passes(partial(ours, attn_mask=lazy), partial(theirs, attn_mask=lazy), *inputs)


def test_a_causal_bias_that_does_not_broadcast():
    lazy = causal_bias(causal_lower_right, (21, 33))
    inputs = [torch.zeros(1, 2, tokens, 16) for tokens in (20, 33, 33)]
    with pytest.raises(RuntimeError, match="must match the size"):
        theirs(*(x.double() for x in inputs), lazy)
    with pytest.raises(ValueError, match=r"21 queries and 33 keys; .*right\(20, 33\)"):
        ours(*inputs, lazy)


@pytest.mark.parametrize(
    ("query", "key", "value", "options"),
    [
        ((2, 0, 3, 4), (2, 0, 5, 4), (2, 0, 5, 6), {}),
        ((0, 3, 4), (1, 5, 4), (1, 5, 4), {}),
        ((2, 1, 3, 4), (2, 0, 5, 4), (2, 1, 5, 4), {}),
        pytest.param((2, 2, 3, 4), (2, 0, 5, 4), (2, 0, 5, 4), {}, marks=needs_todays_empty_shapes),
        ((2, 0, 3, 4), (2, 2, 5, 4), (2, 2, 5, 4), {"enable_gqa": True}),
        ((3, 1, 0, 3, 4), (2, 1, 5, 4), (2, 1, 5, 4), {}),
        ((2, 2, 3, 0), (2, 2, 5, 0), (2, 2, 5, 6), {}),
        ((3, 0), (5, 0), (5, 6), {"scale": 2.0}),
        ((2, 2, 3, 0), (2, 2, 5, 0), (2, 2, 5, 0), {}),
        ((2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 0), {}),
        ((2, 2, 3, 4), (2, 2, 0, 4), (2, 2, 0, 4), {}),
        ((2, 0, 2, 3, 4), (2, 0, 2, 5, 4), (2, 0, 2, 5, 4), {}),
    ],
    ids=str,
)
def test_empty_axes(device, query, key, value, options):
    *inputs, bias = leaves(query, key, value, (3, key[-2]))
    for more in ({"is_causal": True}, {"attn_mask": bias > 0}):
        functions = (partial(function, **options, **more) for function in (ours, theirs))
        assert_both_passes(*functions, *inputs)

    def with_bias(*inputs):
        # PyTorch leaves a bias out of the graph if there are no values.
        return theirs(*inputs, **options) + 0 * inputs[3].sum()

    assert_both_passes(partial(ours, **options), with_bias, *inputs, bias)
    with torch.autocast(device.type, torch.bfloat16):
        assert ours(*inputs, **options).dtype == torch.bfloat16
    with pytest.raises(ValueError, match="`dropout_p`"):
        ours(*inputs, dropout_p=2, **options)


@needs_todays_empty_shapes
@pytest.mark.parametrize("seed", seeds(10))
def test_whatever_pytorch_takes_with_axes_of_0_or_1(seed):
    draw, compared = random.Random(seed), 0
    torch.manual_seed(seed)
    while compared < 30:
        *outer, queries, keys, dim, value_dim = draw.choices([0, 1, 2], k=draw.randint(4, 7))
        shapes = [
            (*[size if draw.random() < 0.8 else 1 for size in outer], *last)[draw.randint(0, 1) :]
            for last in ((queries, dim), (keys, dim), (keys, value_dim))
        ]
        inputs, options = leaves(*shapes), {"is_causal": draw.random() < 0.5}
        try:
            expected = theirs(*map(widened, inputs), **options)
        except RuntimeError:
            continue
        # Not a relative error: so few terms may cancel.
        torch.testing.assert_close(ours(*inputs, **options), expected.float(), msg=str(shapes))
        compared += 1


def laid_out_at_random(draw, shape, repeats_rows=True):
    """A tensor whose axes lie in any order, with gaps in some and others expanded."""
    order = draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.4 else range(len(shape))
    forms = draw.choices(["dense", "sliced", "expanded"], [8, 1, 1], k=len(shape) - 1)
    if forms[-1] == "expanded" and not repeats_rows:
        forms[-1] = "sliced"
    stored = [
        {"sliced": n + 1, "expanded": 1}.get(f, n) for n, f in zip(shape, forms, strict=False)
    ]
    tensor = torch.empty_permuted([*stored, shape[-1]], list(order)).normal_()
    return tensor[tuple(map(slice, shape))].expand(shape)


@pytest.mark.parametrize("seed", seeds(150))
def test_any_broadcast_and_layout_of_a_mask(seed):
    def some_of(sizes, share):
        return [size if draw.random() < share else 1 for size in sizes]

    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch = draw.choices([1, 2, 3], k=draw.randint(2, 3))
    heads, kv_heads = draw.choice([(1, 1), (2, 2), (4, 2), (3, 1)])
    shapes = [(*some_of(batch, 0.9), kv_heads, 9, 8) for _ in range(2)]
    # With all keys or all values equal, the exact dq is 0, and there is no relative error.
    key, value = (laid_out_at_random(draw, x, repeats_rows=False) for x in shapes)
    query = laid_out_at_random(draw, (*batch, heads, 7, 8))
    inputs = [x.requires_grad_() for x in (query, key, value)]
    shape = [*some_of([*batch, heads], 0.5), *some_of([7], 0.8), 9][draw.randint(0, 1) :]
    mask = laid_out_at_random(draw, shape)
    functions = [partial(function, enable_gqa=True) for function in (ours, theirs)]
    assert_both_passes(*functions, *inputs, mask.detach().requires_grad_())
    for ours_mask, their_mask in ((mask, mask.double()), (mask > -1, mask > -1)):
        out = functions[0](*inputs, ours_mask)
        assert_close(out, functions[1](*map(widened, inputs), their_mask))
        assert out.is_contiguous() or not inputs[0].is_contiguous()


def test_compiling_five_axes():
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for tokens in (7, 9):
        *inputs, bias = leaves(*[(2, 3, 2, tokens, 8)] * 3, (2, 1, tokens, tokens, 2))
        for mask in (bias.movedim(-1, 2), bias.movedim(-1, 2).contiguous().detach()):
            assert torch.equal(compiled(*inputs, mask), ours(*inputs, mask))


def test_the_output_is_laid_out_like_the_query():
    x = torch.randn(2, 4, 20, 16)
    assert ours(x, x, x).is_contiguous()
    x = x.transpose(1, 2)
    assert ours(x, x, x).transpose(1, 2).is_contiguous()


def test_dropout():
    ones = torch.ones(1, 2, 64, 8)
    out = ours(ones, ones, ones, dropout_p=0.5)
    assert out.std() > 0.05 and abs(out.mean() - 1) < 0.05


def test_errors():
    x = torch.zeros(2, 4, 5, 8)
    with pytest.raises(ValueError, match=r"`key`: it has 2 heads.*enable_gqa=True"):
        ours(x, x[:, :2], x[:, :2])
    with pytest.raises(ValueError, match="`key`: the batch axes"):
        ours(x, x.repeat(2, 1, 1, 1), x)
    with pytest.raises(ValueError, match="`value`: its shape is"):
        ours(x, x, x.flatten())
    with pytest.raises(ValueError, match=r"`attn_mask`: its shape is \[3, 1, 1, 5, 5\]"):
        ours(*[x.expand(2, -1, -1, -1, -1)] * 3, torch.zeros(1, 1, 1, 5, 5).expand(3, -1, -1, 5, 5))
    with pytest.raises(ValueError, match="`key`: its seq is 5, and that of `value` 0"):
        ours(x[0], x[0], x[0, :, :0])
    with pytest.raises(TypeError, match="`attn_mask`: it is a float"):
        ours(x, x, x, 0.1)
