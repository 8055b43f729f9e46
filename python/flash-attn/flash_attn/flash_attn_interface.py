"""The public attention functions, and the private ones that other libraries have come to use."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

# It comes first, and says so if flash-attn-hip is not installed.
import flash_attn_2_cuda as flash_attn_gpu
import flash_attn_hip

# Whether the kernels are those of AMD's Triton port.
USE_TRITON_ROCM = False

_SINK_NAMES = "s_aux", "learnable_sink"


def _with_sink_names(function: Callable[..., Any]) -> Callable[..., Any]:
    """Take `sinks` under two more names. Without them in the signature, transformers drops it."""

    @functools.wraps(function)
    def renaming(*args: Any, s_aux: Any = None, learnable_sink: Any = None, **kwargs: Any) -> Any:
        for name, sinks in (("s_aux", s_aux), ("learnable_sink", learnable_sink)):
            if sinks is not None:
                if kwargs.get("sinks") is not None:
                    raise ValueError(f"invalid `{name}`: sinks are given twice; use one name")
                kwargs["sinks"] = sinks
        return function(*args, **kwargs)

    signature = inspect.signature(function)
    added = [signature.parameters["sinks"].replace(name=name) for name in _SINK_NAMES]
    parameters = [*signature.parameters.values(), *added]
    renaming.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    renaming.__module__ = __name__
    return renaming


flash_attn_func = _with_sink_names(flash_attn_hip.flash_attn_func)
flash_attn_kvpacked_func = _with_sink_names(flash_attn_hip.flash_attn_kvpacked_func)
flash_attn_qkvpacked_func = _with_sink_names(flash_attn_hip.flash_attn_qkvpacked_func)
flash_attn_varlen_func = _with_sink_names(flash_attn_hip.flash_attn_varlen_func)
flash_attn_varlen_kvpacked_func = _with_sink_names(flash_attn_hip.flash_attn_varlen_kvpacked_func)
flash_attn_varlen_qkvpacked_func = _with_sink_names(flash_attn_hip.flash_attn_varlen_qkvpacked_func)
flash_attn_with_kvcache = _with_sink_names(flash_attn_hip.flash_attn_with_kvcache)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, ...]:
    """Return the output, the LSE, `S_dmask` and the state of the dropout, without autograd."""
    scores = softmax_scale, causal, window_size_left, window_size_right, softcap
    return flash_attn_gpu.fwd(q, k, v, None, alibi_slopes, dropout_p, *scores, return_softmax, None)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> tuple[Tensor, ...]:
    """The same for packed sequences."""
    arrays = cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table, alibi_slopes
    settings = max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, zero_tensors
    scores = causal, window_size_left, window_size_right, softcap
    return flash_attn_gpu.varlen_fwd(
        q, k, v, None, *arrays, *settings, *scores, return_softmax, None, num_splits
    )


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Fill `dq`, `dk` and `dv`, and return each row's sum of `dout * out`."""
    arrays = dout, q, k, v, out, softmax_lse, dq, dk, dv, alibi_slopes
    scores = softmax_scale, causal, window_size_left, window_size_right, softcap
    return flash_attn_gpu.bwd(*arrays, dropout_p, *scores, deterministic, None, rng_state)[3]


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """The same for packed sequences."""
    arrays = dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, alibi_slopes
    settings = max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, zero_tensors
    scores = causal, window_size_left, window_size_right, softcap
    return flash_attn_gpu.varlen_bwd(*arrays, *settings, *scores, deterministic, None, rng_state)[3]


# In `flash_attn` these are the forms for `torch.compile`, which can trace ours as they are.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _get_block_size_n(*_: object) -> NoReturn:
    """`flash_attn`'s tests import this on every platform, and call it only on NVIDIA's."""
    raise RuntimeError("`S_dmask` has no blocks here; as on ROCm, it has a byte for each weight")
