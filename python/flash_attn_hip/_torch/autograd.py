"""Autograd and autocast for the operators, which importing this registers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from .._arguments import invalid
from .._call import ARRAYS, BIAS, DIFFERENTIABLE, Call
from . import changed_output, second_derivative
from .expanded import cast
from .operators import (
    backward,
    forward,
    forward_only,
    forward_with_residual,
    library,
    spread_gradients,
    wants_residual,
)

NO_GRADIENTS = "caches and fp8 have no backward pass, so use `torch.no_grad()`"
_ALIBI_SLOPES = Call._fields.index("alibi_slopes")


def needs_autograd(arguments: Sequence[Any]) -> bool:
    """Whether autograd has to see a call: to record it, or to refuse forward mode."""
    if torch.is_grad_enabled():
        for argument in arguments:
            if argument is not None and argument.requires_grad:
                return True
    return forward_ad._current_level >= 0


def _below_autograd(operator: Any, arguments: Sequence[Any]) -> Any:
    """Call an operator past autograd, but not past tracers and other modes."""
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


class _InKernel(torch.autograd.function._SingleLevelFunction):
    """A function that an operator's kernel for autograd applies.

    Under `torch.func`, the dispatcher calls that kernel once for each transform. So the function
    must serve only the current one, where an ordinary `Function` would start on all of them again.
    """

    @classmethod
    def apply(cls, *arguments: Any) -> Any:
        apply = super().apply  # type: ignore[misc]
        if not torch._C._are_functorch_transforms_active():
            return apply(*arguments)
        with enable_single_level_autograd_function():
            return apply(*arguments)

    @staticmethod
    def run(operator: Any, arguments: Sequence[Any]) -> Any:
        """Call an operator from `forward`, where autograd is off for outer transforms too."""
        if not torch._C._are_functorch_transforms_active():
            return _below_autograd(operator, arguments)
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            return _below_autograd(operator, arguments)


class _Forward(_InKernel):
    @staticmethod
    def forward(context: Any, *call: Any) -> Any:
        if context.needs_input_grad[_ALIBI_SLOPES]:
            fix = "pass `alibi_slopes.detach()`, or learn a `bias`"
            raise ValueError(invalid("alibi_slopes", "they get no gradient, but require one", fix))
        fields = Call._make(call)
        # Only `forward` has a kernel for autograd, which an outer transform needs.
        if not torch._C._are_functorch_transforms_active() and wants_residual(fields):
            out, lse, state, residual = _below_autograd(forward_with_residual, call)
        else:
            (out, lse, state), residual = _InKernel.run(forward, call), None
        context.has_second_derivative = second_derivative.exists_for(fields)
        saved_out, context.witness = changed_output.hide_changes(out)
        context.save_for_backward(saved_out, state, residual, *call[:ARRAYS])
        context.settings = call[ARRAYS:]
        context.mark_non_differentiable(state)
        context.set_materialize_grads(False)
        return out, lse, state

    @staticmethod
    def backward(context: Any, *output_gradients: Any) -> Any:
        (dout, dlse, _), (out, state, residual, *arrays) = output_gradients, context.saved_tensors
        call, with_dbias = (*arrays, *context.settings), context.needs_input_grad[BIAS]
        if context.witness is not None and context.witness._version > 0:
            with torch.no_grad():
                out = forward(*call)[0]
        dout = torch.zeros_like(out) if dout is None else dout
        is_recorded = context.has_second_derivative and dlse is None and torch.is_grad_enabled()
        operator = second_derivative.DifferentiableBackward.apply if is_recorded else backward
        gradients = operator(out, state, dout, dlse, with_dbias, *call, residual)
        return *spread_gradients(call, with_dbias, gradients), *[None] * len(call[DIFFERENTIABLE:])


class _Backward(_InKernel):
    @staticmethod
    def forward(_: Any, *arguments: Any) -> Any:
        return tuple(_InKernel.run(backward, arguments))

    @staticmethod
    def backward(*_: Any) -> Any:
        raise RuntimeError(
            "flash_attn_hip has no second derivative; use PyTorch's unfused attention for that"
        )


class WithoutGradients(torch.autograd.Function):
    """Runs an operator of inference, so that a backward pass fails instead of passing it by."""

    @staticmethod
    def forward(_: Any, operator: Any, *arguments: Any) -> Any:
        return _below_autograd(operator, arguments)

    @staticmethod
    def backward(*_: Any) -> Any:
        raise RuntimeError(f"flash_attn_hip: {NO_GRADIENTS}")


def _forward_with_autograd(*call: Any) -> Any:
    return (
        _Forward.apply(*call) if needs_autograd(call[:ARRAYS]) else _below_autograd(forward, call)
    )


def _forward_only_with_autograd(*call: Any) -> Any:
    """Serve a graph that was traced without gradients, and is now run with them."""
    return (
        forward(*call)[:2] if needs_autograd(call[:ARRAYS]) else _below_autograd(forward_only, call)
    )


def _backward_with_autograd(*arguments: Any) -> Any:
    if needs_autograd([argument for argument in arguments if isinstance(argument, Tensor)]):
        return list(_Backward.apply(*arguments))
    return _below_autograd(backward, arguments)


def _with_autocast(operator: Any, device: str, *call: Any) -> Any:
    """Cast the inputs as PyTorch's attention does. An fp32 bias keeps its precision."""
    if hasattr(torch, "get_autocast_dtype"):
        dtype = torch.get_autocast_dtype(device)
    else:
        dtype = (
            torch.get_autocast_cpu_dtype() if device == "cpu" else torch.get_autocast_gpu_dtype()
        )
    arguments = list(call)
    for index, tensor in enumerate(call[: BIAS + 1]):
        others = (torch.float16, torch.bfloat16, *([torch.float32] if index < BIAS else []))
        if tensor is not None and tensor.dtype in others:
            arguments[index] = cast(tensor, dtype)
    with torch.autocast(device, enabled=False):
        return operator(*arguments)


library.impl("forward", _forward_with_autograd, "Autograd")
library.impl("backward", _backward_with_autograd, "Autograd")
library.impl("forward_only", _forward_only_with_autograd, "Autograd")
for _name, _operator in (("forward", forward), ("forward_only", forward_only)):
    library.impl(_name, partial(_with_autocast, _operator, "cpu"), "AutocastCPU")
    library.impl(_name, partial(_with_autocast, _operator, "cuda"), "AutocastCUDA")
