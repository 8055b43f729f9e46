//! Keys and values on the pages of one pool, as `transformers` keeps them.

use flash_attn_hip::conformance::download;
use flash_attn_hip::ndarray::{ArrayD, s};
use flash_attn_hip::{
    Append, Attention, CacheLayout, DType, Forward, Result, Stream, Tensor, TensorViewMut,
};

use crate::{common, indices, nans, normals, on};

const SHAPE: [usize; 4] = [3, 16, 2, 32];
const PAGE: usize = 16 * 2 * 32;

/// Appends a first token to page 2, with the values `shift` elements after the keys. Returns the
/// output and the pool.
fn step(stream: &Stream, shift: usize, has_table: bool) -> Result<[ArrayD<f64>; 2]> {
    let pool = nans(stream, [4, 16, 2, 32]);
    let [k_cache, v_cache] = [0, shift].map(|offset| {
        let view = pool.strided(offset, &SHAPE, &[PAGE as isize, 64, 32, 1]).unwrap();
        let (device, data) = (view.device(), view.as_ptr().cast_mut());
        // SAFETY: the elements are the pool's, and only this call uses them until it has ended.
        unsafe { TensorViewMut::from_raw(device, data, view.dtype(), &SHAPE, view.strides()) }
    });
    let [k, v] = [0, 1].map(|seed| on(stream, &normals([1, 1, 2, 32], seed)));
    let mut out = Tensor::zeros(stream, DType::BF16, &[1, 1, 2, 32])?;
    let (table, layout) = (indices(stream, (1, 1), &[2]), CacheLayout::new().common_length(0));
    let layout = if has_table { layout.block_table(&table) } else { layout };
    let pass = Append::new(k_cache?, v_cache?, Forward::new(&mut out));
    Attention::new(&k, &k, &v).cached(layout).run(stream, pass)?;
    Ok([download(stream, &out)?, download(stream, &pool)?])
}

#[test]
fn caches_may_start_whole_pages_apart() {
    let [k, v] = [0, 1].map(|seed| normals([1, 1, 2, 32], seed));
    for stream in common::streams() {
        let [out, pool] = step(&stream, PAGE, true).unwrap();
        assert_eq!(out, v.view().into_dyn());
        assert_eq!(pool.slice(s![2..3, ..1, .., ..]), k);
        assert_eq!(pool.slice(s![3..4, ..1, .., ..]), v);
        assert_eq!(pool.iter().filter(|x| !x.is_nan()).count(), k.len() + v.len());
    }
}

#[test]
fn any_other_overlap_is_refused() {
    for stream in common::streams() {
        for (shift, has_table) in [(0, true), (PAGE / 2, true), (PAGE, false)] {
            let error = step(&stream, shift, has_table).unwrap_err().to_string();
            assert!(error.contains("overlaps `k_cache`"), "{error}");
        }
    }
}
