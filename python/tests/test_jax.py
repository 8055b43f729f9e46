"""JAX's arrays, which cannot change, and which have no memory while a function is traced."""

import numpy as np
import pytest

import flash_attn_hip as ours

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def x():
    return np.random.randn(1, 4, 2, 8).astype(np.float32)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", ["k_cache", "v_cache"])
def test_a_cache_is_never_written(x, name, dtype):
    x = x.astype(dtype)
    caches = {"k_cache": np.zeros_like(x), "v_cache": np.zeros_like(x), name: jnp.zeros_like(x)}
    new = jnp.asarray(x)
    with pytest.raises(ValueError, match=f"`{name}`: its library .* leave out `k` and `v`"):
        ours.flash_attn_with_kvcache(new, **caches, k=new, v=new, cache_seqlens=0)
    assert not any(cache.any() for cache in caches.values())


def test_a_cache_that_the_caller_has_updated_is_read(x):
    cache = jnp.zeros((1, 8, 2, 8)).at[:, :4].set(x)
    out = ours.flash_attn_with_kvcache(jnp.asarray(x), cache, cache, cache_seqlens=4)
    assert isinstance(out, jax.Array)
    np.testing.assert_allclose(out, ours.flash_attn_func(x, x, x), atol=1e-6)


def test_the_dropout_mask_is_numpys(x):
    def random_bytes(library):
        np.random.seed(0)
        arguments = *[library.asarray(x[0])] * 3, *[library.asarray([0, 1, 4], np.int32)] * 2, 3, 3
        return ours.flash_attn_varlen_func(*arguments, 0.5, return_attn_probs=True)[2]

    np.testing.assert_array_equal(random_bytes(jnp), random_bytes(np), strict=True)


STARTS = np.array([0, 4], np.int32)
# Each gets a traced array and a real one, and is listed with the argument that is to blame.
TRACED = [
    ("q", lambda y, x: ours.flash_attn_func(y, y, y)),
    ("v", lambda y, x: ours.flash_attn_func(x, x, y, return_attn_probs=True)),
    ("bias", lambda y, x: ours.flash_attn_func(x, x, x, bias=y[0, :, 0, :4])),
    ("qkv", lambda y, x: ours.flash_attn_qkvpacked_func(jnp.stack([y] * 3, 2))),
    ("kv", lambda y, x: ours.flash_attn_kvpacked_func(x, jnp.stack([y] * 2, 2))),
    ("q", lambda y, x: ours.flash_attn_varlen_func(*[y[0]] * 3, STARTS, STARTS, 4, 4)),
    ("k_cache", lambda y, x: ours.flash_attn_with_kvcache(x, y, y)),
    ("k_cache", lambda y, x: ours.flash_attn_with_kvcache(x, y, y, x, x, cache_seqlens=0)),
    ("cache_seqlens", lambda y, x: ours.flash_attn_with_kvcache(x, x, x, cache_seqlens=y[0, 0, 0])),
    ("q", lambda y, x: ours.forward(y, y, y)),
    ("dout", lambda y, x: ours.backward(ours.forward(x, x, x), y)),
    ("like", lambda y, x: ours.dropout_mask(y, (1, 1, 1, 1), 0.5, 0)),
]


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.vmap], ids=["jit", "grad", "vmap"])
@pytest.mark.parametrize(("name", "call"), TRACED)
def test_a_traced_array_is_refused_with_advice(x, transform, name, call):
    with pytest.raises(TypeError, match=rf"`{name}`: it is traced by .*`jax\.pure_callback`"):
        transform(lambda y: call(y, x))(x[None] if transform is jax.vmap else x)


@pytest.mark.parametrize("name", ["softmax_scale", "dropout_p", "softcap", "window_size"])
def test_a_traced_option_is_named(x, name):
    value = (1, 1) if name == "window_size" else 0.5
    with pytest.raises(TypeError, match=f"`{name}`: it is .*; pass"):
        jax.jit(lambda value: ours.flash_attn_func(x, x, x, **{name: value}))(value)


def test_the_advice_works(x):
    @jax.jit
    def attend(y):
        return jax.pure_callback(
            ours.flash_attn_func, jax.ShapeDtypeStruct(y.shape, y.dtype), y, y, y
        )

    np.testing.assert_array_equal(attend(x), ours.flash_attn_func(x, x, x))
