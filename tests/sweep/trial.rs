//! One call of a sweep: how its shape is drawn, and how it is judged.

use std::ops::RangeInclusive;

use flash_attn_hip::conformance::{
    Answer, BandSize, Cache, Call, ELEMENTS_FOR_BIAS, Inputs, Kind, Limits, Options, Placement,
    Random, Shape,
};
use flash_attn_hip::table::value_dim_of;
use flash_attn_hip::{DType, Device, DeviceId, Result, Stream};

use crate::common;

const TILE_EDGES: [usize; 5] = [16, 32, 64, 128, 256];

/// One call, before its inputs are drawn.
pub struct Trial {
    pub shape: Shape,
    pub value_dim: usize,
    pub options: Options,
    pub cache: Option<Cache>,
    scale: Option<f32>,
    placements: [Placement; 4],
    is_drawn: bool,
}

impl Trial {
    pub fn plain(shape: Shape) -> Self {
        let (options, placements) = Default::default();
        Self {
            shape,
            value_dim: shape.head_dim,
            options,
            cache: None,
            scale: None,
            placements,
            is_drawn: false,
        }
    }

    /// Without options.
    pub fn random(random: &mut Random, head_dims: &RangeInclusive<usize>) -> Self {
        let any = random.pick(&head_dims.clone().collect::<Vec<_>>());
        // A GPU reads rows in place only if they are whole multiples of 16 bytes.
        let head_dim = random.pick(&[any, any.next_multiple_of(8), *head_dims.end()]);
        let (batch, heads, kv_heads) = random.pick(&[
            (1, 1, 1),
            (2, 1, 1),
            (1, 2, 2),
            (1, 2, 1),
            (1, 3, 1),
            (1, 4, 2),
            (2, 2, 1),
        ]);
        let (queries, keys, causal) = (length(random), length(random), random.pick(&[false, true]));
        let factor = random.pick(&[None, None, None, Some(0.5), Some(1.5), Some(-1.0), Some(0.0)]);
        let strided = [(); 4].map(|()| random.pick(&Placement::ALL));
        Self {
            shape: with_enough_weights(Shape {
                batch,
                queries,
                keys,
                heads,
                kv_heads,
                head_dim,
                causal,
            }),
            value_dim: head_dim.min(value_dim_of(*head_dims.end())),
            options: Options::default(),
            cache: None,
            scale: factor.map(|factor| factor / (head_dim as f32).sqrt()),
            placements: random.pick(&[[Placement::Contiguous; 4], strided]),
            is_drawn: true,
        }
    }

    /// Narrows the keys or the values, so that the other one decides the bucket.
    pub fn narrow_one_side(&mut self, random: &mut Random) {
        let widest = self.value_dim;
        let any = 1 + up_to(random, widest - 1);
        let dim = random.pick(&[any, any.next_multiple_of(8).min(widest), widest.div_ceil(2)]);
        if random.pick(&[false, true]) {
            self.value_dim = dim;
        } else {
            self.set_head_dim(dim);
        }
    }

    /// Keeps the size of the logits.
    pub fn set_head_dim(&mut self, dim: usize) {
        let before = std::mem::replace(&mut self.shape.head_dim, dim);
        self.scale = self.scale.map(|scale| scale * (before as f32 / dim as f32).sqrt());
    }

    /// What is wrong with its results on each stream, if anything.
    pub fn failures(self, streams: &[&Stream], dtype: DType, seed: u64) -> Vec<String> {
        let is_flat = self.scale == Some(0.0);
        let limits = Limits::new(if is_flat { Kind::Extreme } else { Kind::Random });
        let is_split = self.is_drawn && self.cache.is_none();
        let call = self.call(dtype, seed).expect("the options fit the shape");
        let answer = Answer::of(&call).expect("the reference takes the call");
        let failure = |stream: &Stream, call: Call| {
            let problem = match call.run(stream).and_then(|x| limits.judge_by(&answer, &call, &x)) {
                Ok(verdict) if verdict.passed() => return None,
                Ok(verdict) => verdict.to_string(),
                Err(error) => error.to_string(),
            };
            Some(format!("{}, seed {seed}: {call}\n  {problem}", common::label(stream.device())))
        };
        let first_failure = |stream: &&Stream| {
            let calls = ways_to_run(&call, stream.device(), is_split, seed);
            calls.into_iter().find_map(|call| failure(stream, call))
        };
        streams.iter().filter_map(first_failure).collect()
    }

    fn call(self, dtype: DType, seed: u64) -> Result<Call> {
        let Self { shape, value_dim, options, cache, scale, placements, .. } = self;
        let inputs = Inputs::with_value_dim(dtype, shape, value_dim, &mut Random::new(seed));
        let call = Call::new(shape, inputs).scale(scale).placed(placements).with(options);
        cache.into_iter().fold(call, |call, cache| call?.through(cache))
    }
}

/// With each backward pass that the device has, and in splits if those are wanted.
fn ways_to_run(call: &Call, device: &Device, is_split: bool, seed: u64) -> Vec<Call> {
    let bands = if seed.is_multiple_of(2) { BandSize::Smallest } else { BandSize::Planned };
    let five_products = call.with_five_products(device, bands);
    let mut calls = vec![call.clone()];
    calls.extend(five_products.clone());
    // Only a GPU has splits, and without a cache only a call that saves no state is decoded.
    if is_split && device.id() != DeviceId::Cpu {
        let splits = 2 + seed as usize % 3;
        let both_passes = five_products.filter(|_| seed % 4 < 2).unwrap_or_else(|| call.clone());
        calls.push(both_passes.in_splits(splits));
        calls.push(call.clone().forward_only().in_splits(splits - 1));
    }
    calls
}

/// Lengthens the shorter side of a call whose bias is limited. A whole row of a result shares the
/// rounding of a weight, so with few weights even rounding to nearest leaves a bias by chance.
fn with_enough_weights(mut shape: Shape) -> Shape {
    let Shape { batch, queries, keys, heads, kv_heads, head_dim, .. } = shape;
    let elements = batch * (queries * heads).max(keys * kv_heads) * head_dim;
    while elements >= ELEMENTS_FOR_BIAS && shape.weights() < ELEMENTS_FOR_BIAS {
        *if shape.queries < shape.keys { &mut shape.queries } else { &mut shape.keys } += 16;
    }
    shape
}

/// At or beside the edge of a tile, tiny, or anywhere.
pub fn length(random: &mut Random) -> usize {
    let (edge, tiny) = (random.pick(&TILE_EDGES), random.pick(&[1, 2, 3, 7]));
    let anywhere = (random.uniform() * 400.0).ceil() as usize;
    random.pick(&[edge - 1, edge, edge + 1, edge + 1, tiny, anywhere])
}

/// From 0 to `most`.
pub fn up_to(random: &mut Random, most: usize) -> usize {
    (random.uniform() * (most + 1) as f64).ceil() as usize - 1
}
