//! One long sequence among many short ones must cost no more than the two kinds do apart.

use std::iter;

use flash_attn_hip::conformance::{Call, Inputs, Kind, Limits, Options, Random, Shape};
use flash_attn_hip::ndarray::Array4;
use flash_attn_hip::{Attention, CacheLayout, DType, Device, DeviceId, Forward, Stream, Tensor};

use crate::common::{self, rerun, simulator};

fn starts(lengths: &[usize]) -> Vec<i32> {
    let ends = lengths.iter().scan(0, |end, &length| {
        *end += length as i32;
        Some(*end)
    });
    iter::once(0).chain(ends).collect()
}

/// The workspace for sequences with so many queries, and a page of keys each.
fn paged_workspace(stream: &Stream, queries: &[usize]) -> usize {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape).unwrap();
    let [q, mut out] = [(); 2].map(|()| zeros(DType::BF16, &[1, queries.iter().sum(), 32, 128]));
    let (pages, table) =
        (zeros(DType::BF16, &[1, 64, 32, 128]), zeros(DType::I32, &[queries.len(), 1]));
    let [query_starts, key_starts] = [starts(queries), starts(&vec![64; queries.len()])]
        .map(|starts| Tensor::from_array(stream, &starts).unwrap());
    let attention = Attention::new(&q, &pages, &pages)
        .packed(&query_starts, &key_starts)
        .cached(CacheLayout::new().block_table(&table));
    attention.workspace_size(stream, &Forward::new(&mut out)).unwrap()
}

#[test]
fn a_prompt_beside_decoding_sequences_does_not_enlarge_their_workspace() {
    for stream in common::streams() {
        // The CPU decodes the first, and takes its forward pass for the second.
        for prompt in [32, 64] {
            let (short, long) = (vec![1; 512], vec![prompt]);
            let [together, short, long] =
                [[&short[..], &long].concat(), short, long].map(|x| paged_workspace(&stream, &x));
            let label = common::label(stream.device());
            // Together they may keep more threads busy.
            assert!(together <= 2 * (short + long), "{together}, {short} and {long} on {label}");
        }
    }
}

/// Both passes under a narrow window, with a bias that is shared along the axes that are 1.
fn with_shared_bias(lengths: &[usize], bias_shape: fn(usize) -> [usize; 4]) -> Call {
    let (tokens, random) = (lengths.iter().sum(), &mut Random::new(0));
    let bias: Array4<f64> = random.normals(bias_shape(*lengths.iter().max().unwrap()));
    let options = Options {
        packed: Some([starts(lengths), starts(lengths)]),
        window: [Some(3); 2],
        bias: Some(bias),
        // Without one, a bias that all keys share has no gradient.
        sinks: Some(random.normals([1])),
        ..Options::default()
    };
    let shape = Shape::new(tokens, tokens, 8);
    Call::new(shape, Inputs::random(DType::BF16, shape, random)).with(options).unwrap()
}

const BIAS_SHAPES: [fn(usize) -> [usize; 4]; 2] = [|n| [1, 1, n, 1], |n| [1, 1, 1, n]];

/// `src/cpu/tests/growth.rs` counts the CPU's work.
#[test]
fn the_patches_of_a_shared_bias_pass_over_short_sequences() {
    rerun::simulating("gfx90a", |_| {
        let stream = &Stream::new(&Device::open(DeviceId::Hip(0)).unwrap()).unwrap();
        for bias_shape in BIAS_SHAPES {
            // One sequence of `n` tokens, amid `n` sequences of one.
            let work = |n: usize| {
                let (before, short) = (simulator::global_accesses(), vec![1; n / 2]);
                let lengths = [&short[..], &[n], &short].concat();
                with_shared_bias(&lengths, bias_shape).run(stream).unwrap();
                (simulator::global_accesses() - before) as f64
            };
            // Every block finds its sequences by a binary search.
            let allowed = |n: usize| n as f64 * f64::from(n.ilog2());
            let growth = work(1024) / work(128);
            let limit = allowed(1024) / allowed(128);
            assert!(growth <= limit, "{growth} times the work for {:?}", bias_shape(1024));
        }
    });
}

#[test]
fn they_pass_over_none_that_reaches_them() {
    // Around the sizes of every kernel's patches, and in runs that add up to more than those.
    let lengths = [1, 0, 33, 32, 64, 65, 1, 1, 129, 0, 128, 3, 260, 2, 257, 40, 40, 0];
    for stream in common::streams() {
        for bias_shape in BIAS_SHAPES.into_iter().chain([(|n| [1, 1, n, n]) as fn(_) -> _]) {
            let call = with_shared_bias(&lengths, bias_shape);
            let verdict =
                Limits::new(Kind::Random).judge(&call, &call.run(&stream).unwrap()).unwrap();
            assert!(verdict.passed(), "{}: {verdict}", common::label(stream.device()));
        }
    }
}
