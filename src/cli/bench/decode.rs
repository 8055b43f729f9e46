//! The benchmark of one decoding step.

use std::num::NonZeroUsize;
use std::time::Duration;

use ndarray::{Array1, Array2, Array4, s};

use super::accuracy::Accuracy;
use super::variant::Staged;
use super::{Args, timing};
use crate::conformance::{Random, Shape, download, round, upload, upload_broadcast};
use crate::reference::Reference;
use crate::{Append, Attention, CacheLayout, DType, Forward, Result, Stream, Tensor};

pub struct DecodeRow {
    pub shape: Shape,
    pub dtype: DType,
    pub cache_dtype: DType,
    pub time: Duration,
    /// Of the keys and values that the queries see.
    pub bytes_read: f64,
    pub accuracy: Accuracy,
}

/// Times the step that appends the last of `shape.keys`. Every sequence and head is a copy of one.
pub fn measure(stream: &Stream, shape: Shape, dtype: DType, args: &Args) -> Result<DecodeRow> {
    let Shape { batch, keys, heads, kv_heads, head_dim, .. } = shape;
    let (value_dim, cache_dtype) =
        (args.variant.value_dim(head_dim), args.cache.cache_dtype.unwrap_or(dtype));
    let page_size = args.cache.page_size.map_or(keys, NonZeroUsize::get);
    let entries = keys.div_ceil(page_size);
    super::check_room_to_draw(&[entries, page_size, head_dim + value_dim])?;
    super::check_room_to_draw(&[batch, entries])?;
    let mut out = Tensor::zeros(stream, dtype, &[batch, 1, heads, value_dim])?;

    let random = &mut Random::new(0);
    let mut draw = |rows, dim, dtype| random.normals((1, rows, 1, dim)).mapv(|x| round(dtype, x));
    let (q, [k, v]) =
        (draw(1, head_dim, dtype), [head_dim, value_dim].map(|dim| draw(keys, dim, cache_dtype)));
    let order = random.permutation(entries);
    let cache = |head: &Array4<f64>| {
        let dim = head.dim().3;
        let mut pages = Array4::zeros((entries, page_size, 1, dim));
        for key in 0..keys - 1 {
            let place = s![order[key / page_size], key % page_size, 0, ..];
            pages.slice_mut(place).assign(&head.slice(s![0, key, 0, ..]));
        }
        upload_broadcast(stream, cache_dtype, &pages, &[batch, entries, page_size, kv_heads, dim])
    };
    let token = |head: &Array4<f64>, heads| {
        upload_broadcast(
            stream,
            dtype,
            &head.slice(s![.., -1.., .., ..]),
            &[batch, 1, heads, head.dim().3],
        )
    };
    let (mut caches, tokens) =
        ([cache(&k)?, cache(&v)?], [token(&q, heads)?, token(&k, kv_heads)?, token(&v, kv_heads)?]);
    let table = Array2::from_shape_fn((batch, entries), |(s, n)| (s * entries + order[n]) as f64);
    let table = upload(stream, DType::I32, &table)?;
    let lengths = upload(stream, DType::I32, &Array1::from_elem(batch, (keys - 1) as f64))?;

    let layout = CacheLayout::new().lengths(&lengths);
    let layout = if args.cache.page_size.is_some() { layout.block_table(&table) } else { layout };
    let options = Staged::new(&args.variant, stream, shape, dtype)?;
    let attention =
        options.apply(Attention::new(&tokens[0], &tokens[1], &tokens[2])).cached(layout);
    let mut step = || {
        let [k_cache, v_cache] = caches.each_mut().map(|cache| {
            let dim = cache.shape()[4];
            let strides = [page_size * kv_heads * dim, kv_heads * dim, dim, 1].map(|x| x as isize);
            cache.strided_mut(0, &[batch * entries, page_size, kv_heads, dim], &strides)
        });
        attention.run(stream, Append::new(k_cache?, v_cache?, Forward::new(&mut out)))
    };
    let time = timing::median(|calls| stream.time(|| (0..calls).try_for_each(|_| step())))?;

    let mut accuracy = Accuracy::default();
    if args.has_error() {
        let reference =
            options.apply_to_reference(Reference::new(q.view(), k.view(), v.view())?)?;
        accuracy = Accuracy::of(download(stream, &out)?, &reference.forward().out);
    }
    let seen = args.variant.visible_scores(Shape { batch: 1, heads: 1, ..shape }).ceil();
    let bytes_read = seen * (batch * kv_heads * (head_dim + value_dim) * cache_dtype.size()) as f64;
    Ok(DecodeRow { shape, dtype, cache_dtype, time, bytes_read, accuracy })
}
