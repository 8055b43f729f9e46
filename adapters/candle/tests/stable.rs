//! A program against all of the released API. That it compiles is the test: add lines for new items,
//! and never change one.

#![allow(dead_code, clippy::type_complexity, reason = "it is only compiled")]

use candle_core::{Result, Tensor};
use flash_attn_hip_candle::*;

fn options(x: &Tensor) -> Result<(Tensor, Tensor)> {
    let attention: Attention = Attention::new(x, x, x)
        .causal(true)
        .window(Some(1usize), None::<usize>)
        .alignment(Alignment::TopLeft)
        .scale(1f32)
        .softcap(1f32)
        .dropout(0f32, 0u64)
        .batch_invariant(true);
    let attention = attention.bias(x).visible(x).sinks(x).alibi(x);
    let attention = attention.packed(x, x).used_queries(x).used_keys(x);
    let attention = attention.block_lists(64usize, x, x).partial_blocks(x, x);
    let _: Tensor = attention.clone().forward()?;
    attention.forward_with_lse()
}

fn caches(x: &Tensor) -> Result<Tensor> {
    let attention = Attention::latent(x, x, 1usize).top_k(x).common_length(0usize).cache_lengths(x);
    let attention = attention.left_padding(x).batch_indices(x).block_table(x).cache_descales(x, x);
    attention.rotary(x, x).rotary_interleaved(x, x).append(x, x)
}

/// The signatures of `candle-flash-attn` 0.11.
fn functions() {
    type Side = Option<usize>;
    macro_rules! takes {
        ($function:ident: $($argument:ty),*) => {
            let _: fn(&Tensor, &Tensor, &Tensor, $($argument),*) -> Result<Tensor> = $function;
        };
    }
    takes!(flash_attn: f32, bool);
    takes!(flash_attn_windowed: f32, Side, Side);
    takes!(flash_attn_alibi: &Tensor, f32, bool);
    takes!(flash_attn_alibi_windowed: &Tensor, f32, Side, Side);
    takes!(flash_attn_alibi_windowed_softcap: Option<&Tensor>, f32, Side, Side, f32);
    takes!(flash_attn_varlen: &Tensor, &Tensor, usize, usize, f32, bool);
    takes!(flash_attn_varlen_windowed: &Tensor, &Tensor, usize, usize, f32, Side, Side);
    takes!(flash_attn_varlen_paged_windowed:
        &Tensor, &Tensor, &Tensor, Option<&Tensor>, usize, usize, f32, Side, Side, usize, Option<f32>);
    takes!(flash_attn_varlen_alibi: &Tensor, &Tensor, &Tensor, usize, usize, f32, bool);
    takes!(flash_attn_varlen_alibi_windowed: &Tensor, &Tensor, &Tensor, usize, usize, f32, Side, Side);
    takes!(flash_attn_varlen_alibi_windowed_softcap:
        Option<&Tensor>, &Tensor, &Tensor, usize, usize, f32, Side, Side, f32);
}
