//! Every device against the float64 reference, over seeded shapes around the edges of tiles and
//! seeded combinations of all options.

mod cache;
#[path = "../common/mod.rs"]
mod common;
mod options;
mod trial;

use std::ops::{Range, RangeInclusive};

use flash_attn_hip::conformance::{FLOAT_DTYPES, Random, Shape};
use flash_attn_hip::table::{HEAD_DIM_BUCKETS, MAX_HEAD_DIM, MAX_LATENT_DIM, WIDEST_BUCKET};
use flash_attn_hip::{DType, Device, Stream};
use options::Kernels;
use trial::Trial;

/// Runs the trials of each seed on each device, and reports all the failures together. A trial
/// depends on no other seed, so `FLASH_ATTN_HIP_TEST_SEEDS` can replay it alone.
fn sweep_on(
    devices: Vec<Device>,
    dtype: DType,
    seeds: impl Fn(&Device) -> Range<u64>,
    trials: impl Fn(&Device, u64) -> Vec<Trial>,
) {
    let mut failures = Vec::new();
    for device in devices {
        let stream = Stream::new(&device).unwrap();
        for seed in seeds(&device) {
            let trials = trials(&device, seed).into_iter();
            failures.extend(trials.filter_map(|trial| trial.failure(&stream, dtype, seed)));
        }
    }
    assert!(failures.is_empty(), "{} calls failed:\n{}", failures.len(), failures.join("\n"));
}

/// For a list of trials that is run once, with the first seed.
fn sweep_once(dtype: DType, trials: impl Fn(&Device, u64) -> Vec<Trial>) {
    sweep_on(common::devices(), dtype, |_| first_seed(), trials);
}

fn first_seed() -> Range<u64> {
    let first = common::fuzz_seeds(1).start;
    first..first + 1
}

fn seeds(device: &Device, simulated: u64) -> Range<u64> {
    common::fuzz_seeds(if common::is_simulated(device) { simulated } else { 40 })
}

/// The numbers that draw one trial of the sweep that `name` tells from the others.
fn random_for(name: &str, seed: u64) -> Random {
    let sweep = name.bytes().fold(0u64, |hash, x| hash.wrapping_mul(31).wrapping_add(x.into()));
    Random::new(sweep.rotate_left(32) ^ seed)
}

/// Sweeps the kernels of one dtype and one bucket of head dims.
fn sweep_shapes(dtype: DType, head_dims: RangeInclusive<usize>) {
    let widest = *head_dims.end();
    // Whatever is drawn, each kernel meets whole, partial and skipped tiles.
    let mut devices = common::devices();
    devices.retain(|device| common::runs_bucket(device, widest));
    sweep_on(
        devices.clone(),
        dtype,
        |_| first_seed(),
        |_, _| vec![Trial::plain(Shape::new(161, 290, widest).causal())],
    );
    let seeds = |device: &Device| seeds(device, if dtype == DType::F32 { 1 } else { 6 });
    sweep_on(devices, dtype, seeds, |_, seed| {
        vec![Trial::random(&mut random_for(&format!("{dtype} {widest}"), seed), &head_dims)]
    });
}

/// The same with options, on both kinds of kernel in turn.
fn sweep_options(dtype: DType, head_dims: RangeInclusive<usize>) {
    sweep_drawn(dtype, head_dims, |trial, seed, random| {
        let kernels = if seed % 2 == 0 { Kernels::General } else { Kernels::Plain };
        options::draw(trial, dtype, kernels, random);
    });
}

fn sweep_caches(dtype: DType, head_dims: RangeInclusive<usize>) {
    sweep_drawn(dtype, head_dims, |trial, _, random| cache::draw(trial, dtype, random));
}

/// Each kind of GPU gets other trials, so that the few of each add up.
fn sweep_drawn(
    dtype: DType,
    head_dims: RangeInclusive<usize>,
    draw: impl Fn(&mut Trial, u64, &mut Random),
) {
    let widest = *head_dims.end();
    let mut devices = common::usable_devices();
    devices.retain(|device| common::runs_bucket(device, widest));
    let seeds = |device: &Device| seeds(device, if common::is_sampled(device) { 2 } else { 4 });
    sweep_on(devices, dtype, seeds, |device, seed| {
        let chip = if common::is_simulated(device) { device.info().arch } else { String::new() };
        let random = &mut random_for(&format!("{dtype} {widest} {chip}"), seed);
        let mut trial = Trial::random(random, &head_dims);
        draw(&mut trial, seed, random);
        vec![trial]
    });
}

macro_rules! in_every_bucket {
    ($($test:ident: $sweep:ident($dtype:expr)),* $(,)?) => {$(
        #[test]
        fn $test() {
            let all = common::head_dims_of(HEAD_DIM_BUCKETS).chain([common::WIDE_HEAD_DIMS]);
            all.for_each(|dims| $sweep($dtype, dims));
        }
    )*};
}
in_every_bucket!(
    fp16: sweep_shapes(DType::F16),
    bf16: sweep_shapes(DType::BF16),
    fp32: sweep_shapes(DType::F32),
    fp16_options: sweep_options(DType::F16),
    bf16_options: sweep_options(DType::BF16),
    fp32_options: sweep_options(DType::F32),
    fp16_caches: sweep_caches(DType::F16),
    bf16_caches: sweep_caches(DType::BF16),
    fp32_caches: sweep_caches(DType::F32),
);

#[test]
fn latent_caches() {
    for dtype in FLOAT_DTYPES {
        sweep_drawn(dtype, 1..=MAX_LATENT_DIM, |trial, _, random| {
            cache::draw_latent(trial, dtype, random);
        });
    }
}

#[test]
fn every_head_dim() {
    let firsts = common::head_dims_of(HEAD_DIM_BUCKETS).map(|dims| *dims.start());
    let at_edges: Vec<_> = firsts.chain([7, 8, 9, 40, 111, WIDEST_BUCKET - 1]).collect();
    for dtype in FLOAT_DTYPES {
        sweep_once(dtype, |device, _| {
            let all = !common::is_simulated(device) || common::is_full_run();
            let is_wide = common::runs_bucket(device, MAX_HEAD_DIM);
            let widest = if is_wide { MAX_HEAD_DIM } else { WIDEST_BUCKET };
            let head_dims = (1..=widest).filter(|dim| all || at_edges.contains(dim));
            head_dims.map(|dim| Trial::plain(Shape::new(19, 21, dim))).collect()
        });
    }
}

#[test]
fn nothing_to_attend_to() {
    let shapes = [Shape::new(5, 0, 8), Shape::new(0, 5, 8), Shape::new(5, 5, 8).batch(0)];
    for dtype in FLOAT_DTYPES {
        sweep_once(dtype, |_, seed| {
            let random = &mut Random::new(seed);
            let mut trials: Vec<_> = shapes.repeat(8).into_iter().map(Trial::plain).collect();
            let (cached, with_options) = trials[shapes.len()..].split_at_mut(shapes.len());
            for trial in cached {
                cache::draw(trial, dtype, random);
            }
            for trial in with_options {
                options::draw(trial, dtype, Kernels::General, random);
            }
            trials
        });
    }
}
