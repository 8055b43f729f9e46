//! Every device against the float64 reference, over seeded shapes around the edges of tiles and
//! seeded combinations of all options.

mod cache;
#[path = "../common/mod.rs"]
mod common;
mod options;
mod trial;

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};

use flash_attn_hip::conformance::{FLOAT_DTYPES, Random, Shape};
use flash_attn_hip::table::{HEAD_DIM_BUCKETS, MAX_HEAD_DIM, MAX_LATENT_DIM, value_dim_of};
use flash_attn_hip::{DType, Device, Stream};
use options::Kernels;
use trial::Trial;

/// Runs trials, and reports all their failures together. A trial depends on no other seed, so
/// `FLASH_ATTN_HIP_TEST_SEEDS` can replay it alone.
#[must_use]
struct Sweep {
    streams: Vec<Stream>,
    dtype: DType,
    failures: Vec<String>,
}

impl Sweep {
    fn new(devices: &[Device], dtype: DType) -> Self {
        let streams = devices.iter().map(|device| Stream::new(device).unwrap()).collect();
        Self { streams, dtype, failures: Vec::new() }
    }

    /// The devices that a trial `is_for` share its answer in float64.
    fn run(&mut self, trial: Trial, seed: u64, is_for: impl Fn(&Device) -> bool) {
        let streams: Vec<_> = self.streams.iter().filter(|x| is_for(x.device())).collect();
        self.failures.extend(trial.failures(&streams, self.dtype, seed));
    }

    fn assert_passed(self) {
        let Self { failures, .. } = self;
        assert!(failures.is_empty(), "{} calls failed:\n{}", failures.len(), failures.join("\n"));
    }
}

/// For the trials that are run once.
fn first_seed() -> u64 {
    common::fuzz_seeds(1).start
}

/// Wide rows take the simulator long, and so do the builds of one more bucket's kernels.
fn seeds(device: &Device, simulated: u64, widest: usize) -> Range<u64> {
    let is_costly = widest > 256 || value_dim_of(widest) < widest;
    let simulated = if is_costly { simulated.div_ceil(3) } else { simulated };
    common::fuzz_seeds(if common::is_simulated(device) { simulated } else { 40 })
}

/// The head dims of each bucket's keys. A bucket with narrower values leaves all its keys to the
/// next one too.
fn buckets() -> impl Iterator<Item = RangeInclusive<usize>> {
    HEAD_DIM_BUCKETS.iter().enumerate().map(|(n, &bucket)| {
        HEAD_DIM_BUCKETS[..n].last().map_or(0, |&below| value_dim_of(below)) + 1..=bucket
    })
}

/// The numbers that draw one trial of the sweep that `name` tells from the others.
fn random_for(name: &str, seed: u64) -> Random {
    let sweep = name.bytes().fold(0u64, |hash, x| hash.wrapping_mul(31).wrapping_add(x.into()));
    Random::new(sweep.rotate_left(32) ^ seed)
}

/// Sweeps the kernels of one dtype and one bucket of head dims.
fn sweep_shapes(dtype: DType, head_dims: RangeInclusive<usize>) {
    let widest = *head_dims.end();
    let mut devices = common::devices();
    devices.retain(|device| common::runs_bucket(device, widest));
    let mut sweep = Sweep::new(&devices, dtype);
    // Whatever is drawn, each kernel meets whole, partial and skipped tiles.
    let mut filling = Trial::plain(Shape::new(161, 290, widest).causal());
    filling.value_dim = value_dim_of(widest);
    sweep.run(filling, first_seed(), |_| true);
    let seeds = |device: &Device| seeds(device, if dtype == DType::F32 { 1 } else { 6 }, widest);
    for seed in devices.iter().flat_map(seeds).collect::<BTreeSet<_>>() {
        let trial = Trial::random(&mut random_for(&format!("{dtype} {widest}"), seed), &head_dims);
        sweep.run(trial, seed, |device| seeds(device).contains(&seed));
    }
    sweep.assert_passed();
}

/// The same with options, on both kinds of kernel in turn.
fn sweep_options(dtype: DType, head_dims: RangeInclusive<usize>) {
    sweep_drawn(dtype, head_dims, |trial, seed, random| {
        let kernels = if seed % 2 == 0 { Kernels::General } else { Kernels::Plain };
        options::draw(trial, dtype, kernels, random);
    });
}

/// With at least two squares along each side.
fn sweep_sparse(dtype: DType, head_dims: RangeInclusive<usize>) {
    sweep_drawn(dtype, head_dims, |trial, _, random| {
        trial.shape.queries += 65;
        trial.shape.keys += 65;
        options::draw_sparse(trial, dtype, random);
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
    let mut sweep = Sweep::new(&devices, dtype);
    for device in &devices {
        let chip = if common::is_simulated(device) { device.info().arch } else { String::new() };
        for seed in seeds(device, if common::is_sampled(device) { 2 } else { 4 }, widest) {
            let random = &mut random_for(&format!("{dtype} {widest} {chip}"), seed);
            let mut trial = Trial::random(random, &head_dims);
            draw(&mut trial, seed, random);
            sweep.run(trial, seed, |other| other.id() == device.id());
        }
    }
    sweep.assert_passed();
}

macro_rules! in_every_bucket {
    ($($test:ident: $sweep:ident($dtype:expr)),* $(,)?) => {$(
        #[test]
        fn $test() {
            buckets().for_each(|dims| $sweep($dtype, dims));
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
    fp16_sparse: sweep_sparse(DType::F16),
    bf16_sparse: sweep_sparse(DType::BF16),
    fp32_sparse: sweep_sparse(DType::F32),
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
    let firsts = buckets().map(|dims| *dims.start());
    let at_edges: Vec<_> = firsts.chain([7, 8, 9, 40, 111, 255, MAX_HEAD_DIM - 1]).collect();
    for dtype in FLOAT_DTYPES {
        let mut sweep = Sweep::new(&common::devices(), dtype);
        for dim in 1..=MAX_HEAD_DIM {
            sweep.run(Trial::plain(Shape::new(19, 21, dim)), first_seed(), |device| {
                // Kernels see only multiples of 8: any other row is staged.
                let is_in_full_run = common::is_full_run() && (dim <= 256 || dim % 8 == 0);
                !common::is_simulated(device) || is_in_full_run || at_edges.contains(&dim)
            });
        }
        sweep.assert_passed();
    }
}

#[test]
fn nothing_to_attend_to() {
    let shapes = [Shape::new(5, 0, 8), Shape::new(0, 5, 8), Shape::new(5, 5, 8).batch(0)];
    for dtype in FLOAT_DTYPES {
        let random = &mut Random::new(first_seed());
        let mut trials: Vec<_> = shapes.repeat(8).into_iter().map(Trial::plain).collect();
        let (cached, with_options) = trials[shapes.len()..].split_at_mut(shapes.len());
        for trial in cached {
            cache::draw(trial, dtype, random);
        }
        for trial in with_options {
            options::draw(trial, dtype, Kernels::General, random);
        }
        let mut sweep = Sweep::new(&common::devices(), dtype);
        trials.into_iter().for_each(|trial| sweep.run(trial, first_seed(), |_| true));
        sweep.assert_passed();
    }
}
