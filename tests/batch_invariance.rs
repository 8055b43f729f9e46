//! With `batch_invariant`, a sequence gets the same bits alone, padded and packed.

mod common;

use common::calls::assert_refused;
use flash_attn_hip::conformance::{Random, download, upload};
use flash_attn_hip::ndarray::{Array4, ArrayD, Axis, arr1, concatenate, s};
use flash_attn_hip::{Attention, BackwardAlgorithm, CacheLayout, DType, Forward, Stream, Tensor};

const DIM: usize = 64;

fn normals(seed: u64, shape: [usize; 3]) -> Array4<f64> {
    Random::new(seed).normals([1, shape[0], shape[1], shape[2]])
}

fn indices(stream: &Stream, values: &[usize]) -> Tensor {
    Tensor::from_array(stream, &arr1(values).mapv(|x| x as i32)).unwrap()
}

/// In fp32, since rounding to 16 bits would hide most differences.
fn output_without_state(stream: &Stream, attention: &Attention, shape: &[usize]) -> Tensor {
    let mut out = Tensor::zeros(stream, DType::F32, shape).unwrap();
    attention.run(stream, Forward::new(&mut out)).unwrap();
    out
}

/// The output without a state and with one, `dq`, `dk` and `dv`.
fn results(stream: &Stream, attention: Attention, dout: &Tensor) -> [ArrayD<f64>; 5] {
    let attention = attention.causal(true).batch_invariant(true);
    let output = attention.forward(stream).unwrap();
    let gradients = attention.backward(stream, &output, dout).unwrap();
    let without_state = output_without_state(stream, &attention, dout.shape());
    [without_state, output.out, gradients.dq, gradients.dk, gradients.dv]
        .map(|x| download(stream, &x).unwrap())
}

#[test]
fn both_passes_give_a_sequence_the_same_bits_in_any_batch() {
    // The sequence is the second of two, and the other is longer.
    const OTHER: [usize; 2] = [150, 333];
    for stream in &common::streams() {
        for (dtype, queries, keys) in [(DType::BF16, 2, 270), (DType::F16, 70, 130)] {
            let shapes = |[queries, keys]: [usize; 2]| {
                [[queries, 2, DIM], [keys, 1, DIM], [keys, 1, DIM], [queries, 2, DIM]]
            };
            let draw = |first: u64, lengths| {
                std::array::from_fn::<_, 4, _>(|n| normals(first + n as u64, shapes(lengths)[n]))
            };
            let (own, other) = (draw(0, [queries, keys]), draw(4, OTHER));
            let joined = |join: fn(&Array4<f64>, &Array4<f64>) -> Array4<f64>| {
                [0, 1, 2, 3].map(|n| upload(stream, dtype, &join(&other[n], &own[n])).unwrap())
            };

            let [q, k, v, dout] = &joined(|_, own| own.clone());
            let alone = results(stream, Attention::new(q, k, v), dout);

            let [q, k, v, dout] = &joined(|other, own| {
                let mut padded = other * 100.0;
                padded.slice_mut(s![.., ..own.dim().1, .., ..]).assign(own);
                concatenate![Axis(0), *other, padded]
            });
            let used = [[OTHER[0], queries], [OTHER[1], keys]].map(|x| indices(stream, &x));
            let attention = Attention::new(q, k, v).used_queries(&used[0]).used_keys(&used[1]);
            let padded = results(stream, attention, dout);

            let [q, k, v, dout] = &joined(|other, own| concatenate![Axis(1), *other, *own]);
            let starts = [(OTHER[0], queries), (OTHER[1], keys)]
                .map(|(first, length)| indices(stream, &[0, first, first + length]));
            let attention = Attention::new(q, k, v).packed(&starts[0], &starts[1]);
            let packed = results(stream, attention, dout);

            for (n, alone) in alone.iter().enumerate() {
                let what = format!("{}, {dtype}, result {n}", common::label(stream.device()));
                let (alone, rows) = (alone.slice(s![0, .., .., ..]), alone.shape()[1]);
                assert!(padded[n].slice(s![1, ..rows, .., ..]) == alone, "padded: {what}");
                let first = packed[n].shape()[1] - rows;
                assert!(packed[n].slice(s![0, first.., .., ..]) == alone, "packed: {what}");
            }
        }
    }
}

#[test]
fn decoding_splits_the_keys_by_the_batch_unless_it_is_invariant() {
    // The slots of the cache, and the batch, are both larger in the second call.
    const KEYS: usize = 600;
    for stream in &common::streams() {
        let first_output = |[batch, slots]: [usize; 2], is_invariant| {
            let mut cache = Array4::zeros([batch, slots, 1, DIM]);
            cache.slice_mut(s![..1, ..KEYS, .., ..]).assign(&normals(0, [KEYS, 1, DIM]));
            let q = normals(1, [1, 4, DIM]).broadcast([batch, 1, 4, DIM]).unwrap().to_owned();
            let [q, cache] = [q, cache].map(|x| upload(stream, DType::BF16, &x).unwrap());
            let lengths = (0..batch).map(|index| if index == 0 { KEYS } else { 1 });
            let lengths = indices(stream, &Vec::from_iter(lengths));
            let attention = Attention::new(&q, &cache, &cache)
                .cached(CacheLayout::new().lengths(&lengths))
                .batch_invariant(is_invariant);
            let out = output_without_state(stream, &attention, q.shape());
            download(stream, &out).unwrap().slice(s![0, .., .., ..]).to_owned()
        };
        for is_invariant in [true, false] {
            let [alone, in_batch] = [[1, KEYS], [8, 2048]].map(|x| first_output(x, is_invariant));
            assert_eq!(alone == in_batch, is_invariant, "{}", common::label(stream.device()));
        }
    }
}

#[test]
fn five_products_are_refused_since_their_bands_follow_the_batch() {
    let Some(device) = common::simulated("gfx942") else { return };
    let stream = Stream::new(&device).unwrap();
    let x = Tensor::zeros(&stream, DType::BF16, &[1, 64, 1, DIM]).unwrap();
    let attention = Attention::new(&x, &x, &x)
        .batch_invariant(true)
        .backward_algorithm(BackwardAlgorithm::FiveProducts);
    assert_refused(attention.forward(&stream), "backward_algorithm", "batch invariant");
}
