"""`flash_attn.bert_padding`: between padded batches and packed sequences, with gradients."""

from __future__ import annotations

import torch
from torch import Tensor

from ._arguments import invalid

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """Return the rows at `indices`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows at `indices`, and all rows."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Return `first_axis_dim` rows: `values` at `indices`, and zeros elsewhere."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens of a padded batch end to end.

    Args:
        hidden_states: `(batch, seq, ...)`.
        attention_mask: `(batch, seq)`, and not 0 for a token.
        unused_mask: Likewise, for slots that are packed too, but do not count as used.

    Returns:
        The tokens, `(total, ...)`; their indices in the flattened batch; `cu_seqlens`; the longest
        length; and each sequence's used length.
    """
    used = _per_token("attention_mask", attention_mask, hidden_states) != 0
    kept = used
    if unused_mask is not None:
        kept = used | (_per_token("unused_mask", unused_mask, hidden_states) != 0)
    return *_pack(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """As `unpad_input`, without its last result, where a row holds several sequences.

    Each row of `attention_mask_in_length` lists their lengths, and is filled up with zeros.
    """
    lengths = _per_token("attention_mask_in_length", attention_mask_in_length, hidden_states)
    positions = torch.arange(lengths.shape[1], device=lengths.device)
    return _pack(hidden_states, positions < lengths.sum(-1, keepdim=True), lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`: return `(batch, seqlen, ...)`, with zeros for the padding."""
    if hidden_states.shape[:1] != indices.shape:
        reason = f"its shape is {list(indices.shape)}, beside states of {list(hidden_states.shape)}"
        raise ValueError(invalid("indices", reason, "pass those that `unpad_input` returned"))
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return torch.unflatten(rows, 0, (batch, seqlen))


def _per_token(name: str, tensor: Tensor, hidden_states: Tensor) -> Tensor:
    if tensor.shape != hidden_states.shape[:2]:
        reason = f"its shape is {list(tensor.shape)}, beside states of {list(hidden_states.shape)}"
        raise ValueError(invalid(name, reason, "give it the shape (batch, seq)"))
    return tensor


def _pack(states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero().flatten()
    lengths = torch.nn.functional.pad(lengths, (1, 0))
    tokens = index_first_axis(states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())
