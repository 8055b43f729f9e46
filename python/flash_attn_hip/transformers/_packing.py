"""Sequences that lie end to end in one row of a batch."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary
from transformers import masking_utils

from .._arguments import invalid
from ._patterns import Pattern, is_chunked, real_keys_of, starts_of

_ENDS = WeakIdKeyDictionary()


class Packing(NamedTuple):
    """`cu_seqlens` of the queries and of the keys, over the flattened batch."""

    queries: Tensor
    keys: Tensor


def find(arguments: dict[str, Any], q: Tensor, k: Tensor, pattern: Pattern) -> Packing | None:
    """Find packed sequences in the mask's pattern, and where `flash_attention_2` does."""
    if pattern.starts is None:
        return by_lengths(arguments, q, k) or _by_positions(arguments, q, k)
    starts = pattern.starts.to(q.device)
    if (stated := by_lengths(arguments, q, k)) is not None:
        # Both hold. A boundary that both name makes an empty sequence, and `unique` would wait
        # for the device.
        starts = torch.cat([starts, stated.queries]).sort().values
    return Packing(starts, starts)


def by_lengths(arguments: dict[str, Any], q: Tensor, k: Tensor) -> Packing | None:
    """Read the arguments that `DataCollatorWithFlattening` makes for flash attention.

    A model hands its keywords to all of its parts, so the lengths of the text also reach an image
    tower or a cross-attention. They count only where they add up to the layer's tokens.
    """
    queries, keys = arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k")
    if queries is None or keys is None:
        return None
    if is_in_a_graph(q):
        do_fit = q.shape[1] == k.shape[1]
    else:
        do_fit = (_end(queries), _end(keys)) == (q.shape[:2].numel(), k.shape[:2].numel())
    if not do_fit:
        return None
    return Packing(queries.to(q.device, torch.int32), keys.to(q.device, torch.int32))


def is_in_a_graph(q: Tensor) -> bool:
    """Whether the call is being compiled or captured, and so cannot branch on values."""
    return torch.compiler.is_compiling() or (q.is_cuda and torch.cuda.is_current_stream_capturing())


def void_unless_they_fit(arguments: dict[str, Any], q: Tensor) -> dict[str, Any]:
    """Do without a branch what `by_lengths` does for a tower that gets the lengths of the text.

    Lengths that count other tokens become empty sequences, beside one sequence for each row.
    """
    names, (batch, length) = ("cu_seq_lens_q", "cu_seq_lens_k"), q.shape[:2]
    if any(arguments.get(name) is None for name in names):
        return arguments
    rows = torch.arange(batch + 1, device=q.device) * length

    def or_rows(starts: Tensor) -> Tensor:
        return torch.cat([rows, starts * (starts[-1] == batch * length)]).sort().values

    return arguments | {name: or_rows(arguments[name].to(q.device)) for name in names}


def among_padding(
    arguments: dict[str, Any], q: Tensor, k: Tensor, request: dict[str, Any]
) -> Tensor | None:
    """As `same_sequence`, for lengths beside a mask of padding. They may count that or not."""
    starts, rows = arguments.get("cu_seq_lens_q"), q.shape[:2]
    # With no more sequences than rows, the padding has already parted them.
    if starts is None or len(starts) <= rows[0] + 1 or rows != k.shape[:2]:
        return None
    if (real := real_keys_of(request)) is None:
        return None
    starts, real = starts.to(q.device).long(), real.to(q.device).expand(rows)
    counts_padding, counts_real = starts[-1] == real.numel(), starts[-1] == real.sum()
    places = torch.where(counts_padding, _tokens(q), real.flatten().cumsum(0).view(rows) - 1)
    # Lengths that count neither belong to another part of the model.
    counts_either: Tensor = counts_padding | counts_real
    sequences = torch.searchsorted(starts, places, right=True) * counts_either
    return sequences[:, None, :, None] == sequences[:, None, None]


def before_padding(arguments: dict[str, Any], q: Tensor, k: Tensor) -> Packing:
    """Read lengths that leave out the last tokens, as where padding fills a row to a fixed size.

    That padding has positions like any other token. Without them, the rest may be something that
    the model has added and needs, such as an image, so any other mismatch is refused.
    """
    starts, positions = arguments["cu_seq_lens_q"], arguments.get("position_ids")
    tokens = k.shape[:2].numel()
    has_positions = positions is not None and positions.shape[-1] == q.shape[1] == k.shape[1]
    if not (has_positions and _end(starts) == _end(arguments["cu_seq_lens_k"]) < tokens):
        refuse("cu_seq_lens_q", f"layer of {tokens} keys")
    starts = pad(starts.to(q.device, torch.int32), (0, 1), value=tokens)
    return Packing(starts, starts)


def has_several_lengths(arguments: dict[str, Any]) -> bool:
    """Whether the arguments of `by_lengths` name more than one sequence."""
    starts = arguments.get("cu_seq_lens_q")
    return starts is not None and arguments.get("cu_seq_lens_k") is not None and len(starts) > 2


def refuse(name: str, part: str) -> NoReturn:
    """Say that a `part` of the model, such as its bias, spans the packed sequences."""
    fix = f"pad the batch, since this model's {part} does not follow packed sequences"
    raise ValueError(invalid(name, "they describe packed sequences", fix))


def check_apart(arguments: dict[str, Any], q: Tensor, visible: Tensor) -> None:
    """Refuse a mask that shows any key to the queries of two packed sequences.

    This is for a layer with more keys than tokens, where we cannot tell whose each key is.
    """
    sequences = _sequences(arguments["cu_seq_lens_q"].to(q.device), q)[:, None, :, None]
    first = torch.where(visible, sequences, sequences.max()).amin(-2)
    last = torch.where(visible, sequences, sequences.min()).amax(-2)
    if (first < last).any():
        refuse("cu_seq_lens_q", "mask")


def same_sequence(packing: Packing, q: Tensor, k: Tensor, rows: slice = slice(None)) -> Tensor:
    """Write the packing of some queries out as a boolean `(batch, 1, queries, keys)`."""
    of_queries, of_keys = _sequences(packing.queries, q), _sequences(packing.keys, k)
    return of_queries[:, None, rows, None] == of_keys[:, None, None]


def with_own_chunks(packing: Packing, request: dict[str, Any], q: Tensor) -> dict[str, Any]:
    """Count the chunks of a chunked mask from the start of each sequence. Leave any other."""
    if not is_chunked(request["mask_function"]) or request["q_length"] != request["kv_length"]:
        return request
    positions = _tokens(q) - packing.queries[_sequences(packing.queries, q)]
    function = masking_utils.remap_positions_for_packed_sequence(
        request["mask_function"], positions.to(request["device"])
    )
    return request | {"mask_function": function}


def _by_positions(arguments: dict[str, Any], q: Tensor, k: Tensor) -> Packing | None:
    """As `flash_attention_2`: in a batch of one row, each lowest position starts a sequence."""
    positions = arguments.get("position_ids")
    if positions is None or not positions.shape == q.shape[:2] == (1, k.shape[1]):
        return None
    is_first = positions == positions.min()
    # A compiled graph cannot branch on values, and a single packed sequence is right too.
    if not (torch.compiler.is_compiling() or is_first[:, 1:].any()):
        return None
    starts = starts_of(is_first.to(q.device))
    return Packing(starts, starts)


def _end(starts: Tensor) -> int:
    """Read the last entry. That waits for the device, so only the first layer does."""
    # Inference mode does not count a tensor's changes.
    if starts.is_inference():
        return int(starts[-1])
    version, end = _ENDS.get(starts, (None, 0))
    if version != starts._version:
        version, end = _ENDS[starts] = starts._version, int(starts[-1])
    return int(end)


def _tokens(x: Tensor) -> Tensor:
    return torch.arange(x.shape[0] * x.shape[1], device=x.device).view(x.shape[:2])


def _sequences(starts: Tensor, x: Tensor) -> Tensor:
    """Number the sequence of each token of `(batch, seq, ...)`."""
    return torch.searchsorted(starts.long(), _tokens(x), right=True) - 1
