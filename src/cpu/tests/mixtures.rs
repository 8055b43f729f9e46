//! Seeded mixtures of lengths and options, with more threads than such small calls would wake.

use fastrand::Rng;

use super::buffer::{Layout, Values};
use super::harness::{Call, Results, calls};
use super::options::Options;
use crate::conformance::{Random, Shape};
use crate::cpu::tiling::{BLOCK, TILE};
use crate::test_seeds::seeds;
use crate::{Alignment, DType};

const LENGTHS: [usize; 9] = [0, 1, 7, 16, BLOCK - 1, BLOCK + 1, TILE, TILE + 9, 2 * TILE + 21];

fn mixture(seed: u64) -> Call {
    let (rng, mut random) = (&mut Rng::with_seed(seed), Random::new(seed));
    let length = |rng: &mut Rng| rng.choice(LENGTHS).unwrap();
    let (count, is_packed) = (rng.usize(0..4), rng.bool());
    let (kv_heads, group) = (rng.usize(1..3), rng.usize(1..4));
    let heads = kv_heads * group;

    // For the queries and the keys: the rows of the tensor, the longest sequence, and the indices.
    let [queries, keys] = [(); 2].map(|()| {
        let padded = length(rng);
        let rooms: Vec<_> =
            (0..count).map(|_| if is_packed { length(rng) } else { padded }).collect();
        let mut starts = vec![rng.i32(0..3)];
        rooms.iter().for_each(|&room| starts.push(starts[starts.len() - 1] + room as i32));
        let used = rng.bool().then(|| rooms.iter().map(|&room| rng.i32(0..=room as i32)).collect());
        if is_packed {
            let longest = rooms.iter().max().unwrap_or(&0) + rng.usize(0..3);
            (starts[count] as usize + rng.usize(0..3), longest, starts, used)
        } else {
            (padded, padded, starts, used)
        }
    });
    let batch = if is_packed { 1 } else { count };
    let mut maybe =
        |rng: &mut Rng, shape: [usize; 4], may_broadcast: [bool; 4]| -> Option<Values> {
            let shape: [usize; 4] = std::array::from_fn(|i| {
                if may_broadcast[i] && rng.u8(..3) == 0 { 1 } else { shape[i] }
            });
            rng.bool().then(|| random.normals(shape))
        };
    let per_score = [count, queries.1, heads, keys.1];
    let options = Options {
        window: [(); 2].map(|()| rng.bool().then(|| length(rng))),
        alignment: if rng.bool() { Alignment::TopLeft } else { Alignment::BottomRight },
        starts: is_packed.then_some([queries.2, keys.2]),
        used: [queries.3, keys.3],
        softcap: rng.choice([None, None, Some(2.0)]).unwrap(),
        alibi_slopes: maybe(rng, [count, 1, heads, 1], [false; 4]).map(|x| x * 0.02),
        bias: maybe(rng, per_score, [true; 4]),
        mask: maybe(rng, per_score, [true; 4]).map(|x| x.mapv(|x| f64::from(x > -1.0))),
        sinks: maybe(rng, [1, 1, heads, 1], [false; 4]),
        dropout: rng.bool().then_some(0.3),
        dlse: maybe(rng, [batch, queries.0, heads, 1], [false; 4]),
    };
    let shape = Shape::new(queries.0, keys.0, rng.usize(1..20)).batch(batch).heads(heads, kv_heads);
    let call = rng.choice(calls(shape).collect::<Vec<_>>()).unwrap();
    let value_dim = rng.usize(1..20);
    let v = random.normals([batch, keys.0, kv_heads, value_dim]);
    let dout = random.normals([batch, queries.0, heads, value_dim]);
    Call { options, v, dout, result_dtype: DType::F32, ..call }
}

fn tensors(Results { out, lse, dq, keys }: &Results) -> impl Iterator<Item = &Values> {
    [out, lse, dq, &keys.dk, &keys.dv].into_iter().chain(&keys.dbias).chain(&keys.dsinks)
}

#[test]
fn mixtures_are_right_in_every_element_at_any_thread_count() {
    for seed in seeds(50) {
        let call = mixture(seed);
        let (got, exact) = (call.both_passes(), call.exact());
        // The results are fp32, so only kernels that round P and dS to pairs lose more.
        let epsilon = if call.kernels.values_per_word() > 1 { 2f64.powi(-6) } else { 5e-5 };
        for (got, exact) in tensors(&got).zip(tensors(&exact)) {
            let size = exact.iter().filter(|x| x.is_finite()).fold(1.0, |a, x| x.abs().max(a));
            for (got, exact) in got.iter().zip(exact) {
                let is_close = got == exact || (got - exact).abs() <= epsilon * size;
                assert!(is_close, "seed {seed}: {got} for {exact}: {}", call.label());
            }
        }
        let other = Call { threads: 2 + seed as usize % 7, layout: Layout::Scattered, ..call };
        assert!(other.both_passes() == got, "seed {seed}: {}", other.label());
    }
}
