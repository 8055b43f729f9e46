//! Draws a combination of options for a trial.

use flash_attn_hip::conformance::{Options, Pattern, Placement, Random, Shape};
use flash_attn_hip::ndarray::{Array1, Array4, ArrayD};
use flash_attn_hip::{Alignment, DType};

use crate::trial::{Trial, length, up_to};

/// The two sets of kernels that a GPU has for each 16-bit dtype and bucket.
#[derive(Clone, Copy, PartialEq)]
pub enum Kernels {
    Plain,
    General,
}

/// Returns the shape of a bias that is not broadcast.
pub fn draw(trial: &mut Trial, dtype: DType, kernels: Kernels, random: &mut Random) -> [usize; 4] {
    if sometimes(random) {
        trial.narrow_one_side(random);
    }
    let Trial { shape, options, .. } = trial;
    let score_shape = draw_sequences(shape, options, random);
    options.window = [(); 2].map(|()| {
        let keys = length(random);
        random.pick(&[None, None, None, Some(0), Some(keys), Some(keys / 4), Some(usize::MAX)])
    });
    options.alignment = random.pick(&[Alignment::BottomRight, Alignment::TopLeft]);
    options.sinks = sometimes(random).then(|| {
        let sink = || 2.0 * random.normal() + random.pick(&[0.0, 0.0, 3.0, f64::NEG_INFINITY]);
        Array1::from_shape_simple_fn(shape.heads, sink)
    });
    let lse_shape = (shape.batch, shape.heads, shape.queries);
    options.dlse = sometimes(random).then(|| random.normals(lse_shape));
    options.placement = random.pick(&Placement::ALL);
    if kernels == Kernels::General {
        draw_general(options, dtype, score_shape, random);
    }
    score_shape
}

/// Hides whole squares: by block lists, by the mask or the bias, or by both.
pub fn draw_sparse(trial: &mut Trial, dtype: DType, random: &mut Random) {
    let kernels = random.pick(&[Kernels::Plain, Kernels::Plain, Kernels::General]);
    let [sequences, heads, queries, keys] = draw(trial, dtype, kernels, random);
    let Trial { shape, options, .. } = trial;
    let has_lists = kernels == Kernels::Plain || sometimes(random);
    if has_lists {
        let own = [random.pick(&[sequences, 1]), random.pick(&[heads, shape.kv_heads, 1])];
        let (block_size, side) = (random.pick(&[64, 128]), random.pick(&[24, 64, 64, 128, 128]));
        let visible = random.blocks([own[0], own[1], queries, keys], side);
        options.block_lists = Some(Pattern { block_size, visible });
    }
    if !has_lists && options.bias.is_none() {
        let own = [sequences, heads, queries, keys].map(|size| random.pick(&[size, size, 1]));
        options.mask = Some(Array4::ones(own));
    }
    if let Some(mask) = &mut options.mask {
        *mask *= &random.blocks(mask.dim().into(), 64).mapv(u8::from);
    }
    if let Some(bias) = &mut options.bias {
        let visible = random.blocks(bias.dim().into(), 64);
        *bias += &visible.mapv(|x| if x { 0.0 } else { f64::NEG_INFINITY });
    }
}

/// Returns the shape of a bias that is not broadcast.
fn draw_sequences(shape: &mut Shape, options: &mut Options, random: &mut Random) -> [usize; 4] {
    let rows = [shape.queries, shape.keys];
    let mut lengths = rows.map(|rows| vec![rows; shape.batch]);
    let mut longest = rows;
    if sometimes(random) {
        shape.batch = 1;
        let count = random.pick(&[1, 2, 2, 3, 5, 9]);
        let starts = rows.map(|rows| draw_starts(rows, count, random));
        lengths = starts.each_ref().map(|x| x.windows(2).map(|pair| pair[1] - pair[0]).collect());
        let spare = random.pick(&[0, 0, 3]);
        longest = lengths.each_ref().map(|lengths| lengths.iter().max().unwrap() + spare);
        options.packed = Some(starts.map(indices));
    }
    [options.used_queries, options.used_keys] = lengths.each_ref().map(|lengths| {
        sometimes(random).then(|| {
            let used = |&rows: &usize| {
                let [any, edge] = [up_to(random, rows), length(random).min(rows)];
                random.pick(&[rows, rows, any, any, edge, edge, 0])
            };
            indices(lengths.iter().map(used).collect())
        })
    });
    [lengths[0].len(), shape.heads, longest[0], longest[1]]
}

/// Some sequences are empty, and some rows may belong to none.
fn draw_starts(rows: usize, count: usize, random: &mut Random) -> Vec<usize> {
    let mut starts: Vec<_> = (0..=count).map(|_| up_to(random, rows)).collect();
    if sometimes(random) {
        starts[count / 2] = starts[count / 2 + 1];
    }
    starts.sort_unstable();
    starts[0] = random.pick(&[0, 0, 0, starts[0]]);
    starts[count] = random.pick(&[rows, rows, rows, starts[count]]);
    starts
}

/// At least one of the options that only the general kernels have.
fn draw_general(options: &mut Options, dtype: DType, score_shape: [usize; 4], random: &mut Random) {
    let certain = up_to(random, 4);
    let [softcap, alibi, bias, mask, dropout] =
        std::array::from_fn(|option| sometimes(random) || option == certain);
    let [sequences, heads, ..] = score_shape;
    let broadcast = |random: &mut Random| score_shape.map(|size| random.pick(&[size, size, 1]));

    options.softcap = softcap.then(|| random.pick(&[1.0, 5.0, 50.0]));
    options.alibi = alibi.then(|| {
        // The limit of fp32 is for logits that fp32 holds to well within it.
        let steepest = if dtype == DType::F32 { 0.05 } else { 0.7 };
        let shape = &[sequences, heads][up_to(random, 1)..];
        ArrayD::from_shape_simple_fn(shape, || steepest * random.uniform().powi(2))
    });
    options.bias = bias.then(|| {
        let hidden_share = random.pick(&[0.0, 0.0, 0.2]);
        Array4::from_shape_simple_fn(broadcast(random), || {
            if random.uniform() <= hidden_share { f64::NEG_INFINITY } else { random.normal() }
        })
    });
    options.bias_is_fp32 = sometimes(random);
    options.mask = mask.then(|| {
        let hidden_share = random.pick(&[0.1, 0.5, 0.97]);
        Array4::from_shape_simple_fn(broadcast(random), || {
            if random.uniform() <= hidden_share { 0 } else { random.pick(&[1, 2, 255]) }
        })
    });
    options.dropout = dropout.then(|| {
        let probability = random.pick(&[0.1, 0.1, 0.25, 0.5, 0.5, 0.9, 0.0, 1.0]);
        (probability, random.uniform().to_bits())
    });
    options.seed_is_in_tensor = sometimes(random);
}

pub fn sometimes(random: &mut Random) -> bool {
    random.uniform() <= 0.4
}

fn indices(values: Vec<usize>) -> Vec<i32> {
    values.into_iter().map(|value| value.try_into().unwrap()).collect()
}
