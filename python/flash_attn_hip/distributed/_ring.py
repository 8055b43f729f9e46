"""Ring attention: the queries stay, and the keys and values go round.

They go round twice in the backward pass. The usual single round has to take each row's delta from
the rounded output, which can leave gradients hundreds of times less exact than rounding does. Here
the first round gives dQ and measures the exact delta, and the second uses it for dK and dV.

Every sum starts from a call without keys, which brings in the sinks exactly once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._call import Call
from . import _passes
from ._agreement import with_own_memory
from ._blocks import Block, blocks
from ._function import restore, save, spread
from ._group import Group


class Ring(torch.autograd.Function):
    """Takes a `Group` and the fields of a `Call`, and returns the output and the LSE."""

    @staticmethod
    def forward(context: Any, group: Group, *fields: Any) -> tuple[Tensor, Tensor]:
        """Merge the result of each block into that of its rows."""
        call = Call(*fields)
        out, lse, state = _passes.forward(_without_keys(call))
        for step in _steps(group, call):
            for block, rows, _ in step:
                so_far = out[:, rows], lse[:, :, rows], state[:, :, rows]
                _update(Tensor.copy_, so_far, _passes.merge(block, so_far, _passes.forward(block)))
        out = out.to(call.q.dtype)
        save(context, group, call, out, state)
        return out, lse

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        """Run both rounds."""
        group, call, out, state = restore(context)
        dout, dlse = map(with_own_memory, ("dout", "dlse"), gradients)
        dq, row_terms = _query_round(group, call, (out, state, dout, dlse))
        dk, dv = _key_value_round(group, call, (state, dout, row_terms))
        dsinks = None
        if call.sinks is not None:
            *_, dsinks = _passes.key_value_phase(_without_keys(call), state, dout, row_terms)
        return spread(dq, dk.to(dq.dtype), dv.to(dq.dtype), dsinks)


def _without_keys(call: Call) -> Call:
    return call._replace(k=call.k[:, :0], v=call.v[:, :0])


def _update(
    change: Callable[[Tensor, Tensor], object], targets: Sequence[Tensor], by: Sequence[Tensor]
) -> None:
    for target, source in zip(targets, by, strict=True):
        change(target, source)


def _steps(group: Group, call: Call) -> Iterator[Iterator[Block]]:
    for owner, (k, v) in group.circulate(call.k, call.v):
        yield blocks(call._replace(k=k, v=v), group.rank, owner, group.size)


def _query_round(group: Group, call: Call, saved: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    out, state, dout, dlse = saved
    dq, row_terms, mean_key = _passes.query_phase(_without_keys(call), saved)
    unsummed = row_terms[..., _passes.SAME_IN_EVERY_PART].clone()
    for step in _steps(group, call):
        for block, rows, _ in step:
            of_rows = out[:, rows], state[:, :, rows], dout[:, rows], dlse[:, :, rows]
            sums = dq[:, rows], row_terms[:, :, rows], mean_key[:, rows]
            _update(Tensor.add_, sums, _passes.query_phase(block, of_rows))
    row_terms[..., _passes.SAME_IN_EVERY_PART] = unsummed
    # The rows of dS should sum to zero, and what they miss it by has multiplied the mean key.
    dq.addcmul_(row_terms[..., _passes.ROUNDED_ROW_SUM].transpose(1, 2), mean_key, value=-1)
    return dq.to(call.q.dtype), row_terms


def _key_value_round(group: Group, call: Call, saved: Sequence[Tensor]) -> Sequence[Tensor]:
    """Sum the gradients of each shard in fp32. The sums follow it round, one step behind."""
    state, dout, row_terms = saved
    wait_for_sums = None
    for step in _steps(group, call):
        dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (call.k, call.v))
        for block, rows, keys in step:
            of_rows = state[:, :, rows], dout[:, rows], row_terms[:, :, rows]
            sums = dk[:, keys], dv[:, keys]
            _update(Tensor.add_, sums, _passes.key_value_phase(block, *of_rows)[:2])
        if wait_for_sums is not None:
            _update(Tensor.add_, (dk, dv), wait_for_sums())
        wait_for_sums = group.pass_on((dk, dv))
    assert wait_for_sums is not None, "a group has a rank"
    return wait_for_sums()
