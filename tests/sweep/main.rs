//! Every device against the float64 reference, over seeded shapes around the edges of tiles and
//! seeded combinations of all options.

mod cache;
#[path = "../common/mod.rs"]
mod common;
mod options;
mod trial;

use std::ops::RangeInclusive;

use flash_attn_hip::conformance::{Random, Shape};
use flash_attn_hip::{DType, Device, Stream};
use options::Kernels;
use trial::Trial;

/// Runs the trials for each device, and reports all the failures together.
fn sweep_on(devices: Vec<Device>, dtype: DType, trials: impl Fn(&Device) -> Vec<Trial>) {
    let mut failures = Vec::new();
    for device in devices {
        let stream = Stream::new(&device).unwrap();
        let trials = trials(&device).into_iter().zip(0..);
        failures.extend(trials.filter_map(|(trial, seed)| trial.failure(&stream, dtype, seed)));
    }
    assert!(failures.is_empty(), "{} calls failed:\n{}", failures.len(), failures.join("\n"));
}

fn sweep(dtype: DType, trials: impl Fn(&Device) -> Vec<Trial>) {
    sweep_on(common::devices(), dtype, trials);
}

fn trial_count(device: &Device, simulated: usize) -> usize {
    let count = if common::is_simulated(device) { simulated } else { 40 };
    if common::is_full_run() { 10 * count } else { count }
}

/// Sweeps the kernels of one dtype and one bucket of head dims.
fn sweep_shapes(dtype: DType, head_dims: RangeInclusive<usize>) {
    let widest = *head_dims.end();
    sweep(dtype, |device| {
        let count = trial_count(device, if dtype == DType::F32 { 1 } else { 6 });
        let mut random = Random::new((widest * 4 + dtype as usize) as u64);
        // Whatever is drawn, each kernel meets whole, partial and skipped tiles.
        let every_kind_of_tile = Trial::plain(Shape::new(161, 290, widest).causal());
        let drawn = (0..count).map(|_| Trial::random(&mut random, &head_dims));
        [every_kind_of_tile].into_iter().chain(drawn).collect()
    });
}

/// The same with options, on both kinds of kernel in turn.
fn sweep_options(dtype: DType, head_dims: RangeInclusive<usize>) {
    sweep_drawn(dtype, head_dims, |trial, turn, random| {
        options::draw(trial, dtype, [Kernels::General, Kernels::Plain][turn % 2], random);
    });
}

fn sweep_caches(dtype: DType, head_dims: RangeInclusive<usize>) {
    sweep_drawn(dtype, head_dims, |trial, _, random| cache::draw(trial, dtype, random));
}

/// Each kind of GPU gets other trials, so that the few of each add up.
fn sweep_drawn(
    dtype: DType,
    head_dims: RangeInclusive<usize>,
    draw: impl Fn(&mut Trial, usize, &mut Random),
) {
    let mut devices = common::usable_devices();
    devices.retain(|device| common::runs_bucket(device, *head_dims.end()));
    sweep_on(devices, dtype, |device| {
        let count = trial_count(device, if common::is_sampled(device) { 2 } else { 4 });
        let chip = if common::is_simulated(device) { device.info().arch } else { String::new() };
        let bucket = (head_dims.end() * 4 + dtype as usize) as u64;
        let mut random = Random::new(chip.bytes().fold(bucket, |seed, x| seed * 31 + u64::from(x)));
        let trial = |turn| {
            let mut trial = Trial::random(&mut random, &head_dims);
            draw(&mut trial, turn, &mut random);
            trial
        };
        (0..count).map(trial).collect()
    });
}

macro_rules! buckets {
    ($($module:ident: $sweep:ident($dtype:expr)),* $(,)?) => {$(
        mod $module {
            use super::*;

            #[test]
            fn head_dims_to_32() {
                $sweep($dtype, 1..=32);
            }

            #[test]
            fn head_dims_to_64() {
                $sweep($dtype, 33..=64);
            }

            #[test]
            fn head_dims_to_128() {
                $sweep($dtype, 65..=128);
            }

            #[test]
            fn head_dims_to_256() {
                $sweep($dtype, 129..=256);
            }
        }
    )*};
}
buckets!(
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
fn every_head_dim() {
    const AT_EDGES: [usize; 10] = [1, 7, 8, 9, 33, 40, 65, 111, 129, 255];
    for dtype in [DType::F16, DType::BF16, DType::F32] {
        sweep(dtype, |device| {
            let all = !common::is_simulated(device) || common::is_full_run();
            let head_dims = (1..=256).filter(|dim| all || AT_EDGES.contains(dim));
            head_dims.map(|dim| Trial::plain(Shape::new(19, 21, dim))).collect()
        });
    }
}

#[test]
fn nothing_to_attend_to() {
    let shapes = [Shape::new(5, 0, 8), Shape::new(0, 5, 8), Shape::new(5, 5, 8).batch(0)];
    for dtype in [DType::F16, DType::BF16, DType::F32] {
        sweep(dtype, |_| shapes.map(Trial::plain).into());
        sweep(dtype, |_| {
            let mut random = Random::new(0);
            let mut trials: Vec<_> = shapes.repeat(6).into_iter().map(Trial::plain).collect();
            for trial in &mut trials {
                options::draw(trial, dtype, Kernels::General, &mut random);
            }
            trials
        });
        sweep(dtype, |_| {
            let (mut random, mut trials) = (Random::new(0), shapes.map(Trial::plain));
            trials.iter_mut().for_each(|trial| cache::draw(trial, dtype, &mut random));
            trials.into()
        });
    }
}
