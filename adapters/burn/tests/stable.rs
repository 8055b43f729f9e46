//! A program against all of the released API. That it compiles is the test: add lines for new items,
//! and never change one.

#![allow(dead_code, reason = "it is only compiled")]

use burn::tensor::{Bool, Int, Tensor};
use flash_attn_hip_burn::{Alignment, Attention, Error, flash_attn_hip};

fn float<const D: usize>() -> Tensor<D> {
    Tensor::empty([0; D], &Default::default())
}

fn int<const D: usize>() -> Tensor<D, Int> {
    float().int()
}

fn options(mask: Tensor<4, Bool>) -> Result<(Tensor<4>, Tensor<3>), Error> {
    Attention::new(float::<4>(), float::<4>(), float::<4>())
        .alibi(float::<1>())
        .alibi(float::<2>())
        .alignment(Alignment::TopLeft)
        .batch_invariant(true)
        .bias(float::<4>())
        .block_lists(64usize, int::<3>(), int::<1>())
        .causal(true)
        .dropout(0f32, 0u64)
        .packed(int::<1>(), int::<1>())
        .partial_blocks(int::<1>(), int::<3>())
        .scale(1f32)
        .sinks(float::<1>())
        .softcap(1f32)
        .used_keys(int::<1>())
        .used_queries(int::<1>())
        .visible(mask)
        .window(Some(1usize), None::<usize>)
        .forward_with_lse()
}

fn caches([keys, values]: &mut [Tensor<4>; 2]) -> Result<[Tensor<4>; 2], Error> {
    let attention = Attention::latent(float::<4>(), float::<4>(), 1usize)
        .batch_indices(int::<1>())
        .block_table(int::<2>())
        .cache_lengths(int::<1>())
        .common_length(0usize)
        .left_padding(int::<1>())
        .rotary(float::<2>(), float::<2>())
        .rotary_interleaved(float::<2>(), float::<2>())
        .top_k(int::<2>());
    Ok([attention.clone().forward()?, attention.append(keys, values)?])
}

fn errors(error: Error) {
    match error {
        Error::Attention(error) => drop::<flash_attn_hip::Error>(error),
        Error::Tensor { argument, reason, fix, .. } => {
            let _: (&'static str, String, String) = (argument, reason, fix);
        }
        Error::OutOfMemory { shape, .. } => drop::<Vec<usize>>(shape),
        Error::Framework { message, .. } => drop::<String>(message),
        _ => {}
    }
}
