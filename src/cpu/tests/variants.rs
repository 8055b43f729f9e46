//! The options, alone and all at once.

use ndarray::{Axis, concatenate, s};

use super::buffer::{Layout, Values};
use super::harness::{Call, KeyResults, calls, workspace_sizes};
use super::options::{Options, SEED, dropout_mask};
use crate::conformance::{Random, Shape};
use crate::cpu::kernels;
use crate::cpu::tiling::{BLOCK, TILE};
use crate::problem::{row_terms, state};
use crate::{Alignment, DType, philox};

const QUERIES: usize = BLOCK + 11;
const KEYS: usize = TILE + 13;
const HEADS: usize = 2;

fn usual() -> Shape {
    Shape::new(QUERIES, KEYS, 40).batch(2).heads(HEADS, 1)
}

fn in_every_dtype(shape: Shape, options: Options) -> impl Iterator<Item = Call> {
    calls(shape).map(move |call| Call { options: options.clone(), ..call })
}

/// Each set of kernels once, in its most exact dtype. Options act on widened values.
fn calls_with(shape: Shape, options: Options) -> impl Iterator<Item = Call> {
    in_every_dtype(shape, options)
        .filter(|call| call.dtype == DType::F32 || call.kernels.values_per_word() > 1)
}

#[track_caller]
fn check(shape: Shape, options: Options) {
    for call in calls_with(shape, options) {
        call.assert_within(2.0);
    }
}

fn normals(shape: [usize; 4]) -> Values {
    Random::new(shape.iter().sum::<usize>() as u64).normals(shape)
}

/// Hides about a sixth.
fn mask(shape: [usize; 4]) -> Values {
    normals(shape).mapv(|x| if x < -1.0 { 0.0 } else { (1.0 + 40.0 * x.abs()).floor() })
}

fn per_head(values: &[f64]) -> Values {
    Values::from_shape_fn((1, 1, values.len(), 1), |at| values[at.2])
}

/// Packed sequences with every option. Unused rows hold NaN.
fn everything() -> impl Iterator<Item = Call> {
    let options = Options {
        window: [Some(70), Some(9)],
        starts: Some([vec![2, 2, 152, 160, 190], vec![1, 5, 205, 205, 245]]),
        used: [Some(vec![0, 150, 8, 21]), Some(vec![4, 197, 0, 33])],
        softcap: Some(3.0),
        alibi_slopes: Some(normals([4, 1, 4, 1]).abs() * 0.05),
        bias: Some(normals([1, 153, 4, 300])),
        mask: Some(mask([4, 150, 1, 200])),
        sinks: Some(per_head(&[1.0, f64::NEG_INFINITY, 3.0, -2.0])),
        dropout: Some(0.25),
        dlse: Some(normals([1, 193, 4, 1])),
        ..Options::default()
    };
    calls_with(Shape::new(193, 250, 24).heads(4, 2), options).map(|mut call| {
        (call.v, call.dout) = (normals([1, 250, 2, 37]), normals([1, 193, 4, 37]));
        for rows in [0..2, 181..193] {
            for x in [&mut call.q, &mut call.dout, call.options.dlse.as_mut().unwrap()] {
                x.slice_mut(s![.., rows.clone(), .., ..]).fill(f64::NAN);
            }
        }
        for rows in [0..1, 202..205, 238..250] {
            for x in [&mut call.k, &mut call.v] {
                x.slice_mut(s![.., rows.clone(), .., ..]).fill(f64::NAN);
            }
        }
        call
    })
}

#[test]
fn all_options_at_once() {
    for call in everything() {
        call.assert_within(2.0);
        Call { dtype: DType::BF16, result_dtype: DType::BF16, ..call }.assert_within(2.0);
    }
}

#[test]
fn threads_strides_and_phases_change_no_bit_with_all_options() {
    for call in everything().map(|call| Call { result_dtype: DType::F32, ..call }) {
        let whole = call.both_passes();
        let other = Call { threads: 7, layout: Layout::Scattered, ..call.clone() };
        assert!(other.both_passes() == whole, "{}", call.label());

        let forward = call.forward();
        let [dq, terms, _] = call.query_phase(&forward, false);
        let keys = call.key_value_phase(&forward, &terms);
        assert!(dq == whole.dq && keys == whole.keys, "{}", call.label());
        for row in [0, 181, 192] {
            assert!(terms.index_axis(Axis(1), row).iter().all(|&x| x == 0.0));
            let saved = forward.state.slice(s![0, row, 0, ..]);
            assert_eq!([saved[state::MAXIMUM], saved[state::SUM]], [f64::NEG_INFINITY, 0.0]);
        }
    }
}

#[test]
fn windows_in_both_alignments() {
    for (queries, keys, window, alignment) in [
        (150, 230, [Some(37), Some(0)], Alignment::BottomRight),
        (230, 100, [Some(5), Some(20)], Alignment::BottomRight),
        (230, 100, [Some(50), None], Alignment::TopLeft),
        (100, 230, [None, Some(0)], Alignment::TopLeft),
    ] {
        let shape = Shape::new(queries, keys, 40).heads(3, 1);
        check(shape, Options { window, alignment, ..Options::default() });
    }
}

#[test]
fn a_team_takes_its_turns_under_a_window() {
    let options = Options { window: [Some(100), Some(3)], ..Options::default() };
    for call in calls_with(Shape::new(7 * BLOCK + 3, 4 * TILE + 5, 8), options) {
        let call = Call { result_dtype: DType::F32, ..call };
        let shared = Call { threads: 3, ..call.clone() };
        assert!(shared.both_passes() == call.both_passes(), "{}", call.label());
    }
}

#[test]
fn keys_outside_every_window_are_not_read() {
    let options = Options { window: [Some(20), Some(0)], ..Options::default() };
    for mut call in calls_with(Shape::new(30, 3 * TILE, 8), options) {
        let clean = call.both_passes();
        for x in [&mut call.k, &mut call.v] {
            x.slice_mut(s![.., ..3 * TILE - 50 - philox::KEYS, .., ..]).fill(f64::NAN);
        }
        assert!(call.both_passes() == clean, "{}", call.label());
    }
}

#[test]
fn padded_sequences() {
    let used = [Some(vec![QUERIES as i32, 60]), Some(vec![70, KEYS as i32])];
    check(usual(), Options { used, window: [None, Some(0)], ..Options::default() });
}

#[test]
fn softcaps_from_small_to_huge() {
    for cap in [1.0, 30.0, 1e6] {
        check(usual().batch(1), Options { softcap: Some(cap), ..Options::default() });
    }
}

#[test]
fn alibi_with_a_negative_scale() {
    let options =
        Options { alibi_slopes: Some(normals([2, 1, HEADS, 1]) * 0.05), ..Options::default() };
    calls_with(usual(), options).for_each(|call| Call { scale: -0.2, ..call }.assert_within(2.0));
}

#[test]
fn a_bias_and_a_mask_broadcast_along_each_axis() {
    for (bias, hidden) in [
        ([2, QUERIES, HEADS, KEYS], [2, 1, 1, KEYS]),
        ([1, QUERIES, 1, KEYS], [1, QUERIES, HEADS, 1]),
        ([2, 1, HEADS, KEYS], [1, QUERIES, 1, KEYS]),
        ([1, 1, 1, KEYS], [2, 1, HEADS, KEYS]),
        ([1, QUERIES, HEADS, 1], [2, QUERIES, HEADS, KEYS]),
    ] {
        // Without dlse, a bias that all keys share would have no gradient.
        let dlse = Some(normals([2, QUERIES, HEADS, 1]));
        let (bias, mask) = (Some(normals(bias)), Some(mask(hidden)));
        check(usual(), Options { bias, mask, dlse, ..Options::default() });
    }
}

#[test]
fn a_bias_that_no_scores_share_has_zero_gradients_outside_the_band_and_the_sequences() {
    for mut call in everything() {
        (call.options.softcap, call.options.bias) = (None, Some(normals([4, 153, 4, 300])));
        Call { layout: Layout::Scattered, threads: 3, ..call }.assert_within(2.0);
    }
}

#[test]
fn threads_that_share_a_patch_of_the_bias_change_no_bit() {
    let options = Options { bias: Some(normals([1, 1, 1, 30])), ..Options::default() };
    for call in calls_with(Shape::new(3 * BLOCK, 30, 8).batch(3).heads(2, 2), options) {
        let call = Call { result_dtype: DType::F32, ..call };
        let shared = Call { threads: 5, ..call.clone() };
        assert!(shared.both_passes() == call.both_passes(), "{}", call.label());
    }
}

#[test]
fn the_most_negative_bias_and_minus_infinity() {
    for mut call in calls(Shape::new(QUERIES, KEYS + 40, 56)) {
        let lowest = match call.dtype {
            DType::F16 => half::f16::MIN.into(),
            DType::BF16 => half::bf16::MIN.into(),
            _ => f32::MIN.into(),
        };
        let mut bias = Values::zeros([1, QUERIES, 1, KEYS + 40]);
        bias.slice_mut(s![.., .., .., ..TILE + 4]).fill(lowest);
        bias.slice_mut(s![.., 3, .., ..]).fill(lowest);
        bias.slice_mut(s![.., 5, .., ..]).fill(f64::NEG_INFINITY);
        call.options.bias = Some(bias);
        call.assert_within(3.0);
    }
}

#[test]
fn a_row_with_only_a_sink_has_it_as_its_lse() {
    let sinks = [0.7, -3e38, 3e38];
    let options =
        Options { window: [None, Some(0)], sinks: Some(per_head(&sinks)), ..Options::default() };
    for call in calls_with(Shape::new(9, 4, 8).heads(3, 1), options) {
        let got = call.both_passes();
        assert!(got.out.slice(s![.., ..5, .., ..]).iter().all(|&x| x == 0.0));
        assert_eq!(got.lse.slice(s![0, 0, .., 0]).to_vec(), sinks.map(|x| f64::from(x as f32)));
        assert!(got.dq.iter().chain(&got.keys.dsinks.unwrap()).all(|x| x.is_finite()));
    }
}

#[test]
fn a_gradient_on_the_lse_alone() {
    let options =
        Options { dlse: Some(normals([2, QUERIES, HEADS, 1]) * 50.0), ..Options::default() };
    for call in calls_with(usual(), options) {
        Call { dout: &call.dout * 0.0, ..call }.assert_within(2.0);
    }
}

#[test]
fn dropout_of_some_weights_and_of_all() {
    check(usual(), Options { dropout: Some(0.6), ..Options::default() });
    for call in
        calls_with(Shape::new(9, 11, 8), Options { dropout: Some(1.0), ..Options::default() })
    {
        assert!(call.both_passes().out.iter().all(|&x| x == 0.0), "{}", call.label());
    }
}

#[test]
fn the_dropout_mask_follows_the_generator() {
    for ((sequence, query, head, key), &kept) in
        dropout_mask(0.25, [2, 35, 3, 21], Layout::Scattered).indexed_iter()
    {
        let words = philox::words(SEED, sequence as u32, head as u32, query as u32, key as u32 / 8);
        let bits = (words[key % 8 / 2] >> (key % 2 * 16)) as u16;
        assert_eq!(kept, f64::from(bits >= 1 << 14));
    }
}

#[test]
fn a_nan_in_a_query_shows_in_its_row_only() {
    for mut call in everything() {
        call.q[[0, 40, 2, 3]] = f64::NAN;
        for ((_, row, head, _), out) in call.forward().out.indexed_iter() {
            assert_eq!(out.is_nan(), (row, head) == (40, 2), "{}", call.label());
        }
    }
}

#[test]
fn phases_over_parts_of_the_keys_add_up() {
    let with_options = Options {
        softcap: Some(8.0),
        bias: Some(normals([1, 70, 1, 150])),
        sinks: Some(per_head(&[8.0])),
        dlse: Some(normals([1, 70, 1, 1])),
        ..Options::default()
    };
    let calls =
        [Options::default(), with_options].map(|x| in_every_dtype(Shape::new(70, 150, 64), x));
    for call in calls.into_iter().flatten().filter(|call| call.dtype != DType::F32) {
        let call = Call { k: &call.k + 4.0, v: &call.v + 4.0, ..call };
        let (forward, exact) = (call.forward(), call.exact());
        let parts = [0..41, 41..150].map(|keys| {
            let [k, v] =
                [&call.k, &call.v].map(|x| x.slice(s![.., keys.clone(), .., ..]).to_owned());
            let mut options = call.options.clone();
            options.sinks.take_if(|_| keys.start > 0);
            options.bias = options.bias.map(|bias| bias.slice_move(s![.., .., .., keys]));
            Call { k, v, options, result_dtype: DType::F32, ..call.clone() }
        });
        let [first, second] = parts.each_ref().map(|part| part.query_phase(&forward, true));
        let [dq, sums, mean_key] = [0, 1, 2].map(|i| &first[i] + &second[i]);
        let term = |index: usize| s![.., .., .., index..=index];
        let dq = dq - mean_key * sums.slice(term(row_terms::DQ_CORRECTION));
        call.assert_close("dq", &dq, &exact.dq, 2.0);

        let [_, mut terms, _] = first;
        terms.slice_mut(term(row_terms::DELTA_CORRECTION)).assign(&sums.slice(term(row_terms::DELTA_CORRECTION)));
        let [first, second] = parts.map(|part| part.key_value_phase(&forward, &terms));
        let joined = KeyResults {
            dk: concatenate![Axis(1), first.dk, second.dk],
            dv: concatenate![Axis(1), first.dv, second.dv],
            dbias: first.dbias.zip(second.dbias).map(|(a, b)| concatenate![Axis(3), a, b]),
            dsinks: first.dsinks,
        };
        call.assert_keys_close(&joined, &exact.keys, 2.0);
    }
}

#[test]
fn the_workspace_follows_the_longest_sequence_and_not_the_bias() {
    for kernels in kernels::available(DType::BF16) {
        let sizes = |tokens, options| workspace_sizes(kernels, DType::BF16, [tokens, 64], &options);
        let starts: Vec<_> = (0..=80_000).map(|sequence| 16 * sequence).collect();
        let packed = Options { starts: Some([starts.clone(), starts]), ..Options::default() };
        assert_eq!(sizes(16 * 80_000, packed), sizes(16, Options::default()));

        let bias = Some(Values::zeros([1, 1, 1, 1024]));
        let [with, without] =
            [bias, None].map(|bias| sizes(1024, Options { bias, ..Options::default() }));
        assert!(with[1] <= without[1] + (32 << 10), "{with:?}, {without:?}");
    }
}
