//! The benchmark of one step of latent attention, over a whole cache or over lists of its slots.

use std::num::NonZeroUsize;

use ndarray::{Array2, Array4, Axis, s};

use super::accuracy::Accuracy;
use super::decode::DecodeRow;
use super::variant::Staged;
use super::{Args, timing};
use crate::conformance::{
    Random, Shape, download, quantise_latent, round, upload, upload_broadcast,
};
use crate::problem::scaled_fp8::VALUE_DIM;
use crate::reference::Reference;
use crate::{Attention, CacheLayout, DType, Forward, Result, Stream, Tensor};

/// The cache repeats so many tokens, so that a long one takes little time and room to draw.
const DISTINCT_TOKENS: usize = 2048;
/// Successive steps of top-k attention take other lists, in turn, as they would in a model. One
/// list would stay in the processor's caches.
const LISTS: usize = 16;

/// Every sequence and head is a copy of one.
pub fn measure(stream: &Stream, shape: Shape, dtype: DType, args: &Args) -> Result<DecodeRow> {
    let Shape { batch, keys, heads, head_dim, .. } = shape;
    let page_size = args.cache.page_size.map_or(keys, NonZeroUsize::get);
    let (entries, top_k) = (keys.div_ceil(page_size), args.cache.top_k.map(NonZeroUsize::get));
    let distinct = DISTINCT_TOKENS.min(entries * page_size);
    let repeats = (entries * page_size).div_ceil(distinct);
    super::check_room_to_draw(&[top_k.unwrap_or(keys), head_dim])?;
    super::check_room_to_draw(&[batch, repeats, distinct])?;
    let mut out = Tensor::zeros(stream, dtype, &[batch, 1, heads, VALUE_DIM])?;

    let random = &mut Random::new(0);
    let mut draw = |rows| random.normals((1, rows, 1, head_dim)).mapv(|x| round(dtype, x));
    let (q, mut tokens): (_, Array4<f64>) = (draw(1), draw(distinct));
    let (stored, stored_dtype) = match args.cache.cache_dtype {
        Some(_) => (quantise_latent(&mut tokens), DType::U8),
        None => (tokens.clone(), dtype),
    };
    let width = stored.dim().3;
    let memory =
        upload_broadcast(stream, stored_dtype, &stored, &[batch, repeats, distinct, 1, width])?;
    let strides = [page_size * width, width, width, 1].map(|stride| stride as isize);
    // Sequences are whole pages apart, so they may start at different ones of the distinct tokens.
    let cache = memory.strided(0, &[batch * entries, page_size, 1, width], &strides)?;
    let queries = upload_broadcast(stream, dtype, &q, &[batch, 1, heads, head_dim])?;

    // What each step looks up in the first sequence: slots with a list, and otherwise pages.
    let (places, used) = top_k.map_or((entries, entries), |k| (keys, k));
    let draw_order = |_| random.permutation(places)[..used].to_vec();
    let orders: Vec<_> = (0..if top_k.is_some() { LISTS } else { 1 }).map(draw_order).collect();
    let per_sequence = if top_k.is_some() { entries * page_size } else { entries };
    let upload_order = |order: &Vec<usize>| {
        let entry = |(s, n): (usize, usize)| (s * per_sequence + order[n]) as f64;
        upload(stream, DType::I32, &Array2::from_shape_fn((batch, used), entry))
    };
    let tables = orders.iter().map(upload_order).collect::<Result<Vec<_>>>()?;

    let options = Staged::new(&args.variant, stream, shape, dtype)?;
    let mut step = |n: usize| {
        let layout = match (top_k, args.cache.page_size) {
            (Some(_), _) => CacheLayout::new().indices(&tables[n % LISTS]),
            (None, Some(_)) => CacheLayout::new().common_length(keys).block_table(&tables[0]),
            (None, None) => CacheLayout::new(),
        };
        let attention = options.apply(Attention::latent(&queries, cache.clone(), VALUE_DIM));
        attention.cached(layout).run(stream, Forward::new(&mut out))
    };
    let mut turns = 0..;
    let mut steps = |calls| turns.by_ref().take(calls as usize).try_for_each(&mut step);
    let time = timing::median(|calls| stream.time(|| steps(calls)))?;

    let mut accuracy = Accuracy::default();
    if args.has_error() {
        step(0)?;
        let slot = |key: usize| match top_k {
            Some(_) => orders[0][key],
            None => orders[0][key / page_size] * page_size + key % page_size,
        };
        let seen: Vec<_> = (0..top_k.unwrap_or(keys)).map(|key| slot(key) % distinct).collect();
        let k = tokens.select(Axis(1), &seen);
        let reference = Reference::new(q.view(), k.view(), k.slice(s![.., .., .., ..VALUE_DIM]))?;
        let exact = options.apply_to_reference(reference)?.forward().out;
        let first = download(stream, &out)?.slice_move(s![..1, .., .., ..]).into_dyn();
        accuracy = Accuracy::of(first, &exact);
    }
    let one = Shape { batch: 1, heads: 1, keys: top_k.unwrap_or(keys), ..shape };
    let seen = args.variant.visible_scores(one).ceil();
    let bytes_read = seen * (batch * width * stored_dtype.size()) as f64;
    let cache_dtype = args.cache.cache_dtype.unwrap_or(dtype);
    Ok(DecodeRow { shape, dtype, cache_dtype, time, bytes_read, accuracy })
}
