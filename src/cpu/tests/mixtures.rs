//! Seeded mixtures of lengths and options, with more threads than such small calls would wake.

use fastrand::Rng;
use ndarray::{Array4, Axis};

use super::{placed, run, sets_for};
use crate::Alignment;
use crate::conformance::{
    Call, FLOAT_DTYPES, Inputs, Kind, Limits, Options, Pattern, Placement, Random, Results, Shape,
    seeds,
};
use crate::cpu::sizes::{BLOCK, TILE};

const LENGTHS: [usize; 9] = [0, 1, 7, 16, BLOCK - 1, BLOCK + 1, TILE, TILE + 9, 2 * TILE + 21];

/// Around the limits of decoding, and its steps, tiles and splits.
const FEW_QUERIES: [usize; 9] = [0, 1, 1, 2, 3, 5, 9, 16, 33];
const KEYS_FOR_FEW: [usize; 9] = [0, 1, 7, 9, 64, 65, 255, 300, 777];

/// Around the edges of listed blocks.
const FOR_BLOCKS: [usize; 9] = [0, 1, 63, 64, 65, 128, 130, 200, 300];

/// `lengths` has those to draw from, for the queries and for the keys.
fn mixture(seed: u64, lengths: [[usize; 9]; 2], is_sparse: bool) -> Call {
    let (rng, mut random) = (&mut Rng::with_seed(seed), Random::new(seed));
    let (count, is_packed) = (rng.usize(0..4), rng.bool());
    let (kv_heads, group) = (rng.usize(1..3), rng.usize(1..4));
    let heads = kv_heads * group;

    // For the queries and the keys: the rows of the tensor, the longest sequence, and the indices.
    let [queries, keys] = lengths.map(|lengths| {
        let length = |rng: &mut Rng| rng.choice(lengths).unwrap();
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
        |rng: &mut Rng, shape: [usize; 4], may_broadcast: [bool; 4]| -> Option<Array4<f64>> {
            let shape: [usize; 4] = std::array::from_fn(|i| {
                if may_broadcast[i] && rng.u8(..3) == 0 { 1 } else { shape[i] }
            });
            rng.bool().then(|| random.normals(shape))
        };
    let per_score = [count, heads, queries.1, keys.1];
    let mut options = Options {
        window: [(); 2].map(|()| rng.bool().then(|| rng.choice(LENGTHS).unwrap())),
        alignment: if rng.bool() { Alignment::TopLeft } else { Alignment::BottomRight },
        packed: is_packed.then_some([queries.2, keys.2]),
        used_queries: queries.3,
        used_keys: keys.3,
        softcap: rng.choice([None, None, Some(2.0)]).unwrap(),
        alibi: maybe(rng, [1, 1, count, heads], [false; 4])
            .map(|x| (x * 0.02).remove_axis(Axis(0)).remove_axis(Axis(0)).into_dyn()),
        bias: maybe(rng, per_score, [true; 4]),
        mask: maybe(rng, per_score, [true; 4]).map(|x| x.mapv(|x| u8::from(x > -1.0))),
        sinks: maybe(rng, [1, 1, 1, heads], [false; 4]).map(Array4::into_flat),
        dropout: rng.bool().then_some((0.3, seed)),
        dlse: maybe(rng, [1, batch, heads, queries.0], [false; 4]).map(|x| x.remove_axis(Axis(0))),
        ..Options::default()
    };
    if is_sparse {
        let blocks = |rng: &mut Rng, shape| {
            Random::new(rng.u64(..)).blocks(shape, rng.choice([20, 64, 128]).unwrap())
        };
        if let Some(mask) = &mut options.mask {
            *mask = blocks(rng, mask.dim().into()).mapv(u8::from);
        }
        if let Some(bias) = options.bias.as_mut().filter(|_| rng.bool()) {
            *bias +=
                &blocks(rng, bias.dim().into()).mapv(|x| if x { 0.0 } else { f64::NEG_INFINITY });
        }
        let own = [rng.choice([1, count]), rng.choice([1, kv_heads, heads])].map(Option::unwrap);
        let visible = blocks(rng, [own[0], own[1], queries.1, keys.1]);
        options.block_lists = rng
            .choice([None, Some(64), Some(128)])
            .unwrap()
            .map(|block_size| Pattern { block_size, visible });
    }
    let shape = Shape::new(queries.0, keys.0, rng.usize(1..20)).batch(batch).heads(heads, kv_heads);
    let dtype = rng.choice(FLOAT_DTYPES).unwrap();
    let inputs = Inputs::with_value_dim(dtype, shape, rng.usize(1..20), &mut random);
    Call::new(shape, inputs).with(options).unwrap().with_fp32_results()
}

fn tensors(x: &Results) -> impl Iterator<Item = Vec<f64>> {
    // The LSE comes first, since a forward pass has none of those at the end.
    let large = [&x.out, &x.dq, &x.dk, &x.dv].into_iter().chain(&x.dbias).map(|x| x.flatten());
    [x.lse.flatten()]
        .into_iter()
        .chain(large)
        .chain(x.dsinks.iter().map(|x| x.flatten()))
        .map(|x| x.to_vec())
}

#[test]
fn mixtures_are_right_in_every_element_at_any_thread_count() {
    assert_right(seeds(50).map(|seed| (seed, mixture(seed, [LENGTHS; 2], false))));
}

#[test]
fn so_are_mixtures_of_few_queries_that_save_no_state() {
    let few = |seed| {
        let call = mixture(seed, [FEW_QUERIES, KEYS_FOR_FEW], false);
        let options = Options { dropout: None, ..call.options().clone() };
        (seed, call.with(options).unwrap().forward_only())
    };
    assert_right(seeds(200).map(few));
}

#[test]
fn so_are_mixtures_that_hide_whole_tiles() {
    assert_right(seeds(100).map(|seed| (seed, mixture(seed, [FOR_BLOCKS; 2], true))));
    let few = |seed| mixture(seed, [FEW_QUERIES, KEYS_FOR_FEW], true).forward_only();
    assert_right(seeds(100).map(|seed| (seed, few(seed))));
}

fn assert_right(calls: impl Iterator<Item = (u64, Call)>) {
    for (seed, call) in calls {
        let set = Rng::with_seed(!seed).choice(sets_for(&call).collect::<Vec<_>>()).unwrap();
        let got = run(&call, set, 1);
        let verdict = Limits::new(Kind::Extreme).judge(&call, &got).unwrap();
        assert!(verdict.passed(), "seed {seed}, {set}: {call}\n{verdict}");

        // The results are fp32, so they are closer than the dtype's limits, unless P and dS were
        // rounded to pairs.
        let epsilon = if set.multiplies_pairs { 2f64.powi(-6) } else { 5e-5 };
        for (got, exact) in tensors(&got).zip(tensors(&call.exact().unwrap())) {
            let size = exact.iter().filter(|x| x.is_finite()).fold(1.0, |a, x| x.abs().max(a));
            for (got, exact) in got.iter().zip(&exact) {
                let is_close = got == exact || (got - exact).abs() <= epsilon * size;
                assert!(is_close, "seed {seed}, {set}: {got} for {exact}: {call}");
            }
        }
        let other = run(&placed(&call, Placement::Scattered), set, 2 + seed as usize % 7);
        assert!(other.is_identical_to(&got), "seed {seed}, {set}: {call}");
    }
}
