"""Both passes as plain functions, for arrays without autograd."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ._arguments import Alignment, count, invalid, number, require
from ._backend import backend_for
from ._block_lists import BlockLists
from ._call import Call, make_call
from ._shapes import check_size

Array = TypeVar("Array")


@dataclass(frozen=True, eq=False, kw_only=True)
class Output(Generic[Array]):
    """The results of `forward`. It holds on to the inputs: leave them unchanged until `backward`.

    Attributes:
        out: Like `q`, with the head dim of `v`.
        lse: float32, `(batch, heads, queries)`, or `(heads, total_q)`. It is -inf for an empty row.
    """

    out: Array
    lse: Array
    _state: Any = field(repr=False)
    _residual: Any = field(repr=False)
    _call: Call = field(repr=False)

    @property
    def seed(self) -> Any:
        """The seed of the dropout, as `dropout_mask` takes it; None without dropout."""
        return self._call.seed


@dataclass(frozen=True, eq=False, kw_only=True)
class Gradients(Generic[Array]):
    """The results of `backward`, each like its input, except that `dsinks` is always float32."""

    dq: Array
    dk: Array
    dv: Array
    dbias: Array | None
    dsinks: Array | None


def forward(
    q: Array,
    k: Array,
    v: Array,
    *,
    dropout_p: float = 0.0,
    seed: int | Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    block_lists: BlockLists | None = None,
    sinks: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    alignment: Alignment = "bottom_right",
) -> Output[Array]:
    """Run the forward pass, and keep what `backward` needs.

    The arguments are those of `flash_attn_func`, or with `cu_seqlens_q` and `cu_seqlens_k` those of
    `flash_attn_varlen_func`. `seed` is an integer below 2**64, or one int64 on the device. By
    default it is drawn from PyTorch's generator for tensors, and otherwise from `numpy.random`.
    """
    require(("q", "k", "v"), (q, k, v))
    if cu_seqlens_q is not None or cu_seqlens_k is not None:
        require(("cu_seqlens_q", "cu_seqlens_k"), (cu_seqlens_q, cu_seqlens_k))
    call = make_call(
        q=q,
        k=k,
        v=v,
        dropout_p=dropout_p,
        # Without dropout every seed gives the same.
        seed=seed if number("dropout_p", dropout_p) != 0 else None,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        bias=bias,
        mask=mask,
        block_lists=block_lists,
        sinks=sinks,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        alignment=alignment,
    )
    backend = backend_for(q)
    call = backend.prepare(call)
    out, lse, state, residual = backend.forward_saving(call)
    return Output(out=out, lse=lse, _state=state, _residual=residual, _call=call)


def backward(
    output: Output[Array], dout: Array, *, dlse: Array | None = None, with_dbias: bool = True
) -> Gradients[Array]:
    """Run the backward pass.

    Args:
        output: What `forward` returned.
        dout: The gradient of `output.out`.
        dlse: The gradient of `output.lse`, if it has one.
        with_dbias: False saves the work of the bias's gradient.
    """
    if not isinstance(output, Output):
        reason = f"it is a {type(output).__name__}"
        raise TypeError(invalid("output", reason, "pass the whole result of `forward`"))
    if output._state is None:
        fix = "to train, use float16, bfloat16 or float32"
        raise ValueError(invalid("output", "its inputs are in fp8", fix))
    require(("dout",), (dout,))
    call, saved = output._call, (output.out, output._state, dout, dlse, output._residual)
    dq, dk, dv, dbias, dsinks = backend_for(call.q).backward(call, saved, bool(with_dbias))
    return Gradients(dq=dq, dk=dk, dv=dv, dbias=dbias, dsinks=dsinks)


def dropout_mask(like: Array, shape: Sequence[int], dropout_p: float, seed: int | Array) -> Array:
    """Return the weights that dropout keeps, as booleans on the device of the floats `like`.

    `shape` is `(sequences, heads, queries, keys)`. The mask is the same on every device.
    """
    require(("like", "seed"), (like, seed))
    fix = "pass (sequences, heads, queries, keys)"
    if len(shape) != 4:
        raise ValueError(invalid("shape", f"it is {shape!r}", fix))
    shape = [count("shape", size, fix) for size in shape]
    check_size("shape", shape)
    probability = number("dropout_p", dropout_p)
    mask: Array = backend_for(like).dropout_mask(like, tuple(shape), probability, seed)
    return mask
