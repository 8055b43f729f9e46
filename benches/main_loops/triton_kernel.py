"""The peer: a plain flash attention forward pass in Triton, without masks or bounds."""

import triton
import triton.language as tl


@triton.jit
def forward(
    q_base: tl.tensor,
    k_base: tl.tensor,
    v_base: tl.tensor,
    out_base: tl.tensor,
    length: tl.tensor,
    scale_log2: tl.tensor,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    dim: tl.constexpr,
) -> None:
    """Attend for one block of one head's queries."""
    head, columns = tl.program_id(1) * length * dim, tl.arange(0, dim)
    own = head + (tl.program_id(0) * block_m + tl.arange(0, block_m))[:, None] * dim + columns
    q = tl.load(q_base + own)
    row_max = tl.full([block_m], float("-inf"), tl.float32)
    row_sum = tl.zeros([block_m], tl.float32)
    out = tl.zeros([block_m, dim], tl.float32)
    for first in range(0, length, block_n):
        keys = head + (first + tl.arange(0, block_n)) * dim
        scores = tl.dot(q, tl.load(k_base + keys[None, :] + columns[:, None]))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale_log2)
        weights = tl.exp2(scores * scale_log2 - new_max[:, None])
        factor = tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * factor + tl.sum(weights, 1)
        values = tl.load(v_base + keys[:, None] + columns)
        out = tl.dot(weights.to(tl.bfloat16), values, out * factor[:, None])
    tl.store(out_base + own, (out / row_sum[:, None]).to(tl.bfloat16))
