//! Latent caches and their lists of slots, beyond the conformance cases and the sweep.

use flash_attn_hip::conformance::download;
use flash_attn_hip::ndarray::s;
use flash_attn_hip::{Attention, CacheLayout, DType, Device, Forward, Stream, Tensor};

use crate::common::calls::assert_refused;
use crate::{DTYPE, indices, normals, on};

fn cpu() -> Stream {
    Stream::new(&Device::cpu()).unwrap()
}

#[test]
fn a_slot_that_is_listed_twice_counts_twice() {
    let stream = &cpu();
    let tokens = normals([1, 3, 1, 576], 1);
    let (q, cache) = (on(stream, &normals([1, 1, 16, 576], 0)), on(stream, &tokens));
    let list = indices(stream, (1, 4), &[0, 2, -1, 2]);
    let listed = Attention::latent(&q, &cache, 512).cached(CacheLayout::new().indices(&list));
    let mut repeated = tokens.clone();
    repeated.slice_mut(s![.., 1, .., ..]).assign(&tokens.slice(s![.., 2, .., ..]));
    let repeated = on(stream, &repeated);
    let [got, expected] = [listed, Attention::latent(&q, &repeated, 512)]
        .map(|attention| download(stream, &attention.forward(stream).unwrap().out).unwrap());
    assert_eq!(got, expected);
}

/// The cache is one token, repeated by strides of zero. Walking all of it would take hours.
#[test]
fn neither_the_work_nor_the_workspace_of_a_list_follows_the_cache() {
    let stream = &cpu();
    let (q, token) =
        (on(stream, &normals([1, 1, 16, 576], 0)), on(stream, &normals([1, 1, 1, 576], 1)));
    let run = |pages: usize, last: i32| {
        let cache = token.strided(0, &[pages, 64, 1, 576], &[0, 0, 0, 1]).unwrap();
        let list = indices(stream, (1, 3), &[0, last, -1]);
        let attention = Attention::latent(&q, cache, 512).cached(CacheLayout::new().indices(&list));
        let mut out = Tensor::zeros(stream, DTYPE, &[1, 1, 16, 512]).unwrap();
        let bytes = attention.workspace_size(stream, &Forward::new(&mut out)).unwrap();
        (bytes, download(stream, &attention.forward(stream).unwrap().lse).unwrap())
    };
    assert_eq!(run(1, 63), run(1 << 29, i32::MAX));
}

#[test]
fn what_has_no_meaning_is_refused() {
    let stream = &cpu();
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape).unwrap();
    let (q, cache) = (zeros(DTYPE, &[1, 1, 2, 576]), zeros(DTYPE, &[1, 16, 1, 576]));
    let (list, one, floats) =
        (zeros(DType::I32, &[1, 1]), zeros(DType::I32, &[1]), zeros(DType::F32, &[2]));
    let (latent, layout) = (Attention::latent(&q, &cache, 512), CacheLayout::new().indices(&list));
    let with = |layout| latent.clone().cached(layout);
    for (name, attention) in [
        ("causal", with(layout.clone()).causal(true)),
        ("window", with(layout.clone()).window(Some(3), None)),
        ("alibi_slopes", with(layout.clone()).alibi(&floats)),
        ("left_padding", with(layout.clone().left_padding(&one))),
        ("block_table", with(layout.clone().block_table(&list))),
        ("batch_indices", with(layout.clone().batch_indices(&one))),
    ] {
        assert_refused(attention.forward(stream), name, "also `indices`");
    }
    let flat = with(CacheLayout::new().indices(&one));
    assert_refused(flat.forward(stream), "indices", "(sequences, k)");
    assert_refused(latent.clone().k_descale(&floats).forward(stream), "k_descale", "own scales");
    let [mut k_cache, mut v_cache] = [576, 512].map(|dim| zeros(DTYPE, &[1, 16, 1, dim]));
    assert_refused(latent.append(stream, &mut k_cache, &mut v_cache), "k_cache", "only read");
    let output = latent.forward(stream).unwrap();
    assert_refused(latent.backward(stream, &output, &output.out), "dout", "no backward pass");

    let narrow = zeros(DTYPE, &[1, 1, 1, 8]);
    let ordinary = Attention::new(&narrow, &narrow, &narrow).cached(layout.clone());
    assert_refused(ordinary.forward(stream), "indices", "not latent");
    assert_refused(Attention::latent(&narrow, &narrow, 9).forward(stream), "value_dim", "have 8");

    let bytes = zeros(DType::U8, &[1, 16, 1, 656]);
    assert_refused(Attention::latent(&q, &bytes, 256).forward(stream), "k_cache", "576 and 512");
    let apart = bytes.strided(0, &[1, 2, 1, 656], &[0, 1, 0, 2]).unwrap();
    assert_refused(Attention::latent(&q, apart, 512).forward(stream), "k_cache", "contiguous");
}
