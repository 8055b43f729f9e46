//! Calls that make no sense name their argument, and write nothing.

use flash_attn_hip::conformance::download;
use flash_attn_hip::{
    Attention, CacheLayout, DType, Device, Dropout, Output, Result, Rotary, Stream, Tensor,
};

use crate::common::calls::assert_refused;
use crate::{DTYPE, nans};

#[test]
fn appending() {
    let stream = &Stream::new(&Device::cpu()).unwrap();
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape).unwrap();
    let (x, ones) = (zeros(DTYPE, &[2, 1, 2, 8]), zeros(DTYPE, &[1, 1, 1, 1]));
    let [lengths, table, starts] = [&[2][..], &[2, 1], &[2]].map(|shape| zeros(DType::I32, shape));
    let append_to = |attention: Attention, shapes: [[usize; 4]; 2]| -> Result<Output> {
        let [mut k_cache, mut v_cache] = shapes.map(|shape| nans(stream, shape));
        let result = attention.append(stream, &mut k_cache, &mut v_cache);
        assert!(download(stream, &k_cache).unwrap().iter().all(|x| x.is_nan()));
        result
    };
    let append = |attention| append_to(attention, [[2, 16, 2, 8]; 2]);
    let (plain, layout) = (Attention::new(&x, &x, &x), CacheLayout::new().lengths(&lengths));
    let with = |layout| plain.clone().cached(layout);
    let cached = || with(layout.clone());

    assert_refused(append(plain.clone()), "k_cache", "Attention::cached");
    assert_refused(append(with(CacheLayout::new())), "lengths", "none to append after");
    assert_refused(append_to(cached(), [[1, 16, 2, 8]; 2]), "k_cache", "for 2 sequences");
    assert_refused(append_to(cached(), [[2, 16, 1, 8]; 2]), "k_cache", "[2, 16, 2, 8]");
    assert_refused(append_to(cached(), [[2, 16, 2, 8], [2, 15, 2, 8]]), "v_cache", "[2, 16, 2, 8]");
    let paged = layout.clone().block_table(&table);
    assert_refused(append_to(with(paged.clone()), [[2, 24, 2, 8]; 2]), "k_cache", "multiple of 16");
    assert_refused(append(with(paged.batch_indices(&lengths))), "batch_indices", "block table");
    assert_refused(
        append(with(layout.clone().block_table(&lengths))),
        "block_table",
        "(sequences, pages)",
    );
    assert_refused(append(with(layout.clone().max_splits(0))), "max_splits", "1 to 256");
    assert_refused(append(cached().bias(&ones)), "bias", "with a cache");
    assert_refused(append(cached().dropout(Dropout::new(0.1, 0))), "dropout", "with a cache");
    assert_refused(append(cached().used_keys(&lengths)), "used_keys", "CacheLayout::lengths");

    let [fits, wide] = [4, 5].map(|pairs| zeros(DTYPE, &[16, pairs]));
    let rotated = |cos, sin| with(layout.clone().rotary(Rotary::halves(cos, sin)));
    assert_refused(append(rotated(&wide, &wide)), "rotary_cos", "1 to 4 pairs");
    assert_refused(append(rotated(&fits, &wide)), "rotary_sin", "[16, 4]");
    assert_refused(rotated(&fits, &fits).forward(stream), "rotary_cos", "nothing is appended");

    let one = x.view().narrow(0, 0..1).unwrap();
    let packed = Attention::new(&one, &one, &one).packed(&starts, &starts);
    assert_refused(
        append(packed.cached(CacheLayout::new().common_length(0))),
        "cu_seqlens_q",
        "cannot be appended",
    );
}

#[test]
fn reading() {
    let stream = &Stream::new(&Device::cpu()).unwrap();
    let [q, half, fp8, other] = [DTYPE, DType::F16, DType::F8E4M3, DType::F8E4M3Fnuz]
        .map(|dtype| Tensor::zeros(stream, dtype, &[1, 1, 2, 8]).unwrap());
    let cached = |q, k, v| Attention::new(q, k, v).cached(CacheLayout::new());
    assert_refused(cached(&q, &half, &half).forward(stream), "k_cache", "make it bf16 or fp8");
    assert_refused(cached(&q, &fp8, &other).forward(stream), "v_cache", "make it fp8_e4m3");
    assert_refused(cached(&fp8, &fp8, &fp8).forward(stream), "q", "beside a cache");

    let zero = Tensor::zeros(stream, DType::F32, &[2]).unwrap();
    assert_refused(
        cached(&q, &fp8, &fp8).v_descale(&zero).forward(stream),
        "v_descale",
        "it holds 0",
    );
    assert_refused(
        cached(&q, &fp8, &fp8).q_descale(&zero).forward(stream),
        "q_descale",
        "only fp8",
    );
    let output = cached(&q, &q, &q).forward(stream).unwrap();
    assert_refused(cached(&q, &q, &q).backward(stream, &output, &q), "dout", "no backward pass");
}
