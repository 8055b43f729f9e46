//! The functions of `candle-flash-attn` 0.11, with its signatures.

#![expect(clippy::too_many_arguments, reason = "the signatures are those of another crate")]

mod prefix_ranges;

use candle_core::{DType, Error, Result, Tensor, bail};

use crate::Attention;
use prefix_ranges::Paged;

/// Attention over `(batch, seq, heads, dim)`, as in `candle-flash-attn`.
///
/// Like all functions of that crate here, it also runs on the CPU and in F32, and takes any strides
/// and any head dim up to 512. All but the paged one have a backward pass.
pub fn flash_attn(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_windowed(q, k, v, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn`] with a [window](Attention::window). `None` and `Some(0)` are a causal mask.
pub fn flash_attn_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    Attention::new(q, k, v)
        .scale(softmax_scale)
        .window(window_size_left, window_size_right)
        .forward()
}

/// [`flash_attn`] with [ALiBi](Attention::alibi).
pub fn flash_attn_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_alibi_windowed(q, k, v, alibi_slopes, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn_windowed`] with [ALiBi](Attention::alibi).
pub fn flash_attn_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let window = [window_size_left, window_size_right];
    with_logits(Attention::new(q, k, v), Some(alibi_slopes), softmax_scale, window, 0.0).forward()
}

/// [`flash_attn_alibi_windowed`] with a [softcap](Attention::softcap), if that is positive.
pub fn flash_attn_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let window = [window_size_left, window_size_right];
    with_logits(Attention::new(q, k, v), alibi_slopes, softmax_scale, window, softcap).forward()
}

/// Attention over [packed](Attention::packed) sequences, `(total, heads, dim)`. `seqlens_q` and
/// `seqlens_k` are where each sequence starts, and where the last one ends.
///
/// No sequence may be longer than `max_seqlen_q` and `max_seqlen_k`. That is checked on the CPU; no
/// kernel depends on it.
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let attention = packed([q, k, v], [seqlens_q, seqlens_k], [max_seqlen_q, max_seqlen_k])?;
    unbatched(attention.scale(softmax_scale).causal(causal))
}

/// [`flash_attn_varlen`] with a [window](Attention::window).
pub fn flash_attn_varlen_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let attention = packed([q, k, v], [seqlens_q, seqlens_k], [max_seqlen_q, max_seqlen_k])?;
    unbatched(attention.scale(softmax_scale).window(window_size_left, window_size_right))
}

/// [`flash_attn_varlen_windowed`] over a [paged](Attention::block_table) cache: `k` and `v` are
/// `(pages, page_block_size, kv_heads, dim)`.
///
/// `mm_prefix_ranges` is I32, `(sequences, ranges, 2)`: the start and the end of runs of tokens that
/// see each other whatever the window. Their rows are computed twice, and on a GPU the call then waits
/// for the stream.
pub fn flash_attn_varlen_paged_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    block_table: &Tensor,
    mm_prefix_ranges: Option<&Tensor>,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    page_block_size: usize,
    softcap: Option<f32>,
) -> Result<Tensor> {
    if !matches!(*k.dims(), [_, size, _, _] if size == page_block_size) {
        let reason = format!("it is {page_block_size}, and `k` has the shape {:?}", k.dims());
        let fix = "give `k` the shape (pages, page_block_size, kv_heads, dim)";
        bail!("invalid `page_block_size`: {reason}; {fix}");
    }
    check_longest([seqlens_q, seqlens_k], [max_seqlen_q, max_seqlen_k])?;
    let (q, window) = (batched("q", q)?, [window_size_left, window_size_right]);
    let logits =
        |call, window| with_logits(call, None, softmax_scale, window, softcap.unwrap_or(0.0));
    let attention = Attention::new(&q, k, v).packed(seqlens_q, seqlens_k).block_table(block_table);
    let out = logits(attention, window).forward()?;
    if let Some(ranges) = mm_prefix_ranges {
        let paged =
            Paged { qkv: [&q, k, v], starts: [seqlens_q, seqlens_k], table: block_table, window };
        paged.mend(&out, ranges, |call| logits(call, [None; 2]))?;
    }
    out.squeeze(0)
}

/// [`flash_attn_varlen`] with [ALiBi](Attention::alibi).
pub fn flash_attn_varlen_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let attention = packed([q, k, v], [seqlens_q, seqlens_k], [max_seqlen_q, max_seqlen_k])?;
    unbatched(attention.alibi(alibi_slopes).scale(softmax_scale).causal(causal))
}

/// [`flash_attn_varlen_windowed`] with [ALiBi](Attention::alibi).
pub fn flash_attn_varlen_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let attention = packed([q, k, v], [seqlens_q, seqlens_k], [max_seqlen_q, max_seqlen_k])?;
    let window = [window_size_left, window_size_right];
    unbatched(with_logits(attention, Some(alibi_slopes), softmax_scale, window, 0.0))
}

/// [`flash_attn_varlen_alibi_windowed`] with a [softcap](Attention::softcap), if that is positive.
pub fn flash_attn_varlen_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let attention = packed([q, k, v], [seqlens_q, seqlens_k], [max_seqlen_q, max_seqlen_k])?;
    let window = [window_size_left, window_size_right];
    unbatched(with_logits(attention, alibi_slopes, softmax_scale, window, softcap))
}

fn with_logits(
    attention: Attention,
    slopes: Option<&Tensor>,
    scale: f32,
    [left, right]: [Option<usize>; 2],
    softcap: f32,
) -> Attention {
    let attention = slopes.into_iter().fold(attention.scale(scale), Attention::alibi);
    if softcap <= 0.0 { attention } else { attention.softcap(softcap) }.window(left, right)
}

fn packed([q, k, v]: [&Tensor; 3], starts: [&Tensor; 2], longest: [usize; 2]) -> Result<Attention> {
    check_longest(starts, longest)?;
    let attention = Attention::new(&batched("q", q)?, &batched("k", k)?, &batched("v", v)?);
    Ok(attention.packed(starts[0], starts[1]))
}

fn batched(name: &str, tensor: &Tensor) -> Result<Tensor> {
    if tensor.rank() != 3 {
        let fix = "give it the three axes (total, heads, dim)";
        bail!("invalid `{name}`: its shape is {:?}; {fix}", tensor.dims());
    }
    tensor.unsqueeze(0)
}

fn unbatched(attention: Attention) -> Result<Tensor> {
    attention.forward()?.squeeze(0)
}

/// On a GPU, reading the lengths would wait for it.
fn check_longest(starts: [&Tensor; 2], longest: [usize; 2]) -> Result<()> {
    for (side, (starts, longest)) in ["q", "k"].into_iter().zip(starts.into_iter().zip(longest)) {
        if !starts.device().is_cpu() || starts.rank() != 1 {
            continue;
        }
        let starts: Vec<i64> = starts.to_dtype(DType::I64)?.to_vec1()?;
        let length = starts.windows(2).map(|pair| pair[1].saturating_sub(pair[0])).max();
        if let Some(length) = length.filter(|&x| usize::try_from(x).is_ok_and(|x| x > longest)) {
            let reason = format!("it is {longest}, and a sequence has {length} tokens");
            return Err(Error::msg(format!("invalid `max_seqlen_{side}`: {reason}; raise it")));
        }
    }
    Ok(())
}
