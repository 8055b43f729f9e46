//! How long a call's launches would take, for choosing its backward pass and its splits.

mod launch;

use std::ops::Range;

use super::bands::{Bands, TILE_ROWS};
use super::params::{PATCH_KEYS, Splits};
use crate::gpu::Context;
use crate::gpu::table::busy::Busy;
use crate::gpu::table::speeds::{self, Speeds};
use crate::gpu::table::{HEAD_DIM_BUCKETS, value_dim_of};
use crate::problem::Outline;
use crate::{DType, KernelInfo};
use launch::{LAUNCH_SECONDS, Launch, Machine};

/// The workspace takes at most so many bytes, and this share of the GPU's memory, beyond what is
/// linear in the lengths.
const MOST_BYTES: usize = 1 << 30;
const MOST_OF_MEMORY: usize = 64;
/// At its power limit, a chip's speed grows as this power of how busy its matrix units are.
const POWER_LIMITED: f64 = 0.4;
/// A grid with so many blocks for each processor loses too little at its end to be worth splitting.
const FULL_ROUNDS: f64 = 4.0;
/// The most splits that are tried, of the rows and of the heads.
const MOST_SPLITS: usize = 256;

pub fn workspace_limit_of(context: &Context) -> usize {
    MOST_BYTES.min(context.memory_bytes / MOST_OF_MEMORY)
}

/// One call on one chip.
pub struct Estimate<'a> {
    outline: &'a Outline,
    speeds: &'a Speeds,
    machine: Machine,
    busy: Busy,
    /// The bytes that bands and the parts of splits may take.
    room: usize,
    /// The head dim of the kernels' Q and K, which bounds the room that any row takes.
    dim: f64,
    /// The mean of that and V's, which the time follows.
    mean_dim: f64,
    /// The share of the band's scores that are computed, at most.
    visible: f64,
    /// In each batch, and their mean lengths. Those of packed sequences are only on the device.
    sequences: f64,
    queries: f64,
    keys: f64,
}

/// The splits that make some launches fastest, and the time that those then take.
#[derive(Clone, Copy, Debug)]
pub struct Timed {
    pub seconds: f64,
    pub splits: Splits,
}

/// A share of a launch's rows: some of those that its blocks own, or of those that they stream.
#[derive(Clone, Copy)]
struct Part {
    sequences: f64,
    /// In each of them.
    queries: f64,
    keys: f64,
    scores: f64,
}

impl<'a> Estimate<'a> {
    pub fn on(context: &'a Context, outline: &'a Outline) -> Self {
        let speeds = context.speeds.filter(|_| outline.workload.dtype != DType::F32);
        let speeds = speeds.unwrap_or(&speeds::VECTOR);
        Self::new(outline, speeds, context.info.processors, workspace_limit_of(context))
    }

    /// General and fp8 kernels count as fast as the plain ones.
    fn new(outline: &'a Outline, speeds: &'a Speeds, processors: usize, room: usize) -> Self {
        let workload = outline.workload;
        let bucket = HEAD_DIM_BUCKETS.iter().position(|&bucket| workload.fits(bucket));
        let bucket = bucket.expect("only a latent cache is wider, and that has no estimate");
        let (dim, value_dim) = (HEAD_DIM_BUCKETS[bucket], value_dim_of(HEAD_DIM_BUCKETS[bucket]));
        let sequences = outline.packed.unwrap_or(1).max(1) as f64;
        Self {
            outline,
            speeds,
            machine: Machine::new(speeds, processors),
            busy: speeds.busy
                [usize::from(workload.dtype == DType::BF16) * HEAD_DIM_BUCKETS.len() + bucket],
            room: room.min(outline.workspace_limit),
            dim: dim as f64,
            mean_dim: (dim + value_dim) as f64 / 2.0,
            visible: 1.0,
            sequences,
            queries: outline.queries as f64 / sequences,
            keys: outline.keys as f64 / sequences,
        }
    }

    pub fn with_visible(self, visible: f64) -> Self {
        Self { visible, ..self }
    }

    /// The bytes of one key head's dK and dV in fp32.
    pub fn so_far_bytes(&self) -> usize {
        2 * self.outline.keys * self.dim as usize * size_of::<f32>()
    }

    /// The same with a residual as without, so that saving one does not change the output.
    pub fn forward(&self, kernel: &KernelInfo) -> Timed {
        let launch =
            self.owning_queries(kernel, self.busy.forward, 2.0, self.kv_heads(), self.whole());
        self.split(launch.moving(self.all_bytes(2.0, 2.0)), self.part_bytes(1.0, 0.0), 1, self.room)
    }

    /// Each kernel of two phases has a third of the room.
    pub fn query_phase(&self, kernel: &KernelInfo) -> Timed {
        let products = 2.0 + 2.0 / f64::from(kernel.slices);
        let launch =
            self.owning_queries(kernel, self.busy.dq, products, self.kv_heads(), self.whole());
        self.split(
            launch.moving(self.all_bytes(4.0, 4.0)),
            self.part_bytes(2.0, 0.0),
            1,
            self.room / 3,
        )
    }

    pub fn key_value_phase(&self, kernel: &KernelInfo) -> Timed {
        let launch = self.owning_keys(kernel, self.busy.dkv, self.kv_heads(), self.whole());
        let (launch, group) = (launch.moving(self.all_bytes(4.0, 4.0)), self.group() as usize);
        self.split(launch, self.part_bytes(0.0, 2.0), group, self.room / 3)
    }

    pub fn two_phases(&self, dq: &KernelInfo, dkv: &KernelInfo) -> f64 {
        self.query_phase(dq).seconds + self.key_value_phase(dkv).seconds
    }

    /// The keys of a patch of a bias's gradient of this shape, and the splits of what it sums over.
    pub fn bias_gradient(&self, kernel: &KernelInfo, shape: [usize; 4]) -> (usize, Splits) {
        let [sequences, queries, heads, keys] = shape.map(|size| size as f64);
        let all_sequences = self.outline.batch as f64 * self.sequences;
        let summed = [all_sequences / sequences, self.outline.heads as f64 / heads];
        let part_bytes = shape.iter().product::<usize>() as f64 * (1.0 + 8.0 / keys) * 4.0;
        let with_patches_of = |patch_keys: usize| {
            // Along an axis of 1, one patch sums over all the rows.
            let tiles = if queries > 1.0 { 1.0 } else { self.tiles_of(self.queries, kernel) };
            let rows = if keys > 1.0 { keys.min(patch_keys as f64) } else { self.keys };
            let patches = self.tiles_of(queries, kernel) * (keys / patch_keys as f64).ceil();
            let blocks = sequences * heads * patches;
            let launch = |Splits { of_rows, of_heads }| {
                let [sequences, heads] =
                    [summed[0] / f64::from(of_rows), summed[1] / f64::from(of_heads)];
                Launch {
                    blocks: blocks * f64::from(of_rows * of_heads),
                    streams: sequences.ceil() * heads.ceil() * tiles,
                    rows: [rows; 2],
                    seconds_per_row: self.seconds_per_row(kernel, self.busy.dq, 2.0),
                    bytes: 0.0,
                }
            };
            let time = |splits| self.machine.seconds(launch(splits));
            let most = summed.map(|count| count as usize);
            (patch_keys, self.fastest(blocks, most, part_bytes, self.room / 3, time))
        };
        let best = PATCH_KEYS
            .map(with_patches_of)
            .into_iter()
            .min_by(|a, b| a.1.seconds.total_cmp(&b.1.seconds));
        best.map(|(patch_keys, timed)| (patch_keys, timed.splits)).expect("there are some sizes")
    }

    /// The fastest bands that fit, and the time of five products in them.
    pub fn best_bands(&self, dkv: &KernelInfo, dq: &KernelInfo) -> Option<(Timed, Bands)> {
        Bands::within(self.outline, self.room, self.so_far_bytes())
            .map(|bands| (self.five_products(bands, dkv, dq), bands))
            .min_by(|a, b| a.0.seconds.total_cmp(&b.0.seconds))
    }

    /// With what saving the residual adds to the forward pass.
    ///
    /// Only the dK/dV kernel is split. The dQ kernel has one product and waits for memory, so the
    /// parts of its result would cost about what splitting gains.
    fn five_products(&self, bands: Bands, dkv: &KernelInfo, dq: &KernelInfo) -> Timed {
        let (whole, kv_heads) = (self.whole(), self.kv_heads());
        let forward_flops =
            kv_heads * self.group() * whole.sequences * whole.scores * 4.0 * self.mean_dim;
        let slowdown =
            1.0 / self.flops(self.busy.forward_with_residual) - 1.0 / self.flops(self.busy.forward);
        // The residual is written. Then it, `out`, `dout` and `q` are read, and `q` once more.
        let linear = 2.0 * LAUNCH_SECONDS + self.machine.memory_seconds(self.all_bytes(6.0, 0.0));

        // A few bands along the queries stand for all.
        let count = bands.count(1);
        let samples = count.min(8);
        let sample = |n: usize, heads: f64, splits: Splits| {
            let part =
                self.in_tiles(bands.range(1, (2 * n + 1) * count / (2 * samples)), bands.all[1]);
            let score_bytes = if self.outline.workload.dtype == DType::F16 { 2.25 } else { 2.0 };
            let ds_bytes = heads * self.group() * part.sequences * part.scores * score_bytes;
            // In fp32, dK and dV so far take as much as four 16-bit tensors, each way.
            let key_tensors = 4.0 + 8.0 * (1.0 - 1.0 / count as f64) * splits.count() as f64;
            let dkv_bytes = ds_bytes + heads * self.row_bytes(part, 2.0, key_tensors);
            let dq_bytes = ds_bytes + heads * self.row_bytes(part, 1.0, 1.0);
            let dq_products = 1.0 / f64::from(dq.slices);
            let dkv = self.owning_keys(dkv, self.busy.band_dkv, heads, part).moving(dkv_bytes);
            let dq = self.owning_queries(dq, self.busy.band_dq, dq_products, heads, part);
            self.machine.seconds(dkv.split(splits)) + self.machine.seconds(dq.moving(dq_bytes))
        };
        let time = |splits| {
            let of_heads = |heads: usize| {
                (0..samples).map(|n| sample(n, heads as f64, splits)).sum::<f64>() * count as f64
                    / samples as f64
            };
            let (full, rest) = (bands.all[0] / bands.size[0], bands.all[0] % bands.size[0]);
            let in_bands =
                full as f64 * of_heads(bands.size[0]) + if rest > 0 { of_heads(rest) } else { 0.0 };
            forward_flops * slowdown / self.machine.processors + linear + in_bands
        };

        // A share of the queries would lie in few of the bands along them, and idle in the rest. And
        // there each split has its sums so far beside its parts.
        let launch = self.owning_keys(dkv, self.busy.band_dkv, bands.size[0] as f64, whole);
        let (most_rows, copies) = if count > 1 { (1, 2.0) } else { (launch.granules(), 1.0) };
        let room = self.room - bands.bytes(self.so_far_bytes());
        let most = [most_rows, self.group() as usize];
        self.fastest(launch.blocks, most, self.part_bytes(0.0, 2.0 * copies), room, time)
    }

    fn split(&self, launch: Launch, part_bytes: f64, heads: usize, room: usize) -> Timed {
        let time = |splits| self.machine.seconds(launch.split(splits));
        self.fastest(launch.blocks, [launch.granules(), heads], part_bytes, room, time)
    }

    /// Tries splits of up to so many shares of the rows, and of equal shares of so many heads. `time`
    /// is of the launch itself, and each split writes `part_bytes`.
    fn fastest(
        &self,
        blocks: f64,
        [most_rows, heads]: [usize; 2],
        part_bytes: f64,
        room: usize,
        time: impl Fn(Splits) -> f64,
    ) -> Timed {
        let timed = |splits: Splits| {
            // The parts are written, and read again by one more launch.
            let traffic = self.machine.memory_seconds(2.0 * part_bytes * splits.count() as f64);
            let merging = if splits.count() > 1 { LAUNCH_SECONDS + traffic } else { 0.0 };
            Timed { seconds: time(splits) + merging, splits }
        };
        let is_empty = blocks == 0.0 || self.outline.queries == 0 || self.outline.keys == 0;
        let fitting = if is_empty { 1 } else { (room as f64 / part_bytes) as usize };
        let shares_of_heads = (1..=heads.min(MOST_SPLITS)).filter(|&n| heads.is_multiple_of(n));
        if let Some(count) = self.outline.splits {
            let of_heads = shares_of_heads.rev().find(|&n| n <= count).unwrap_or(1) as u32;
            let splits = Splits { of_heads, ..Splits::of_rows(count) };
            return timed(if is_empty { Splits::NONE } else { splits });
        }
        let most = fitting.min((FULL_ROUNDS * self.machine.processors / blocks) as usize);
        let ways = shares_of_heads.flat_map(|of_heads| {
            (1..=most_rows.min(MOST_SPLITS).min(most / of_heads)).map(move |of_rows| Splits {
                of_heads: of_heads as u32,
                ..Splits::of_rows(of_rows)
            })
        });
        let faster =
            |best: Timed, other: Timed| if other.seconds < best.seconds { other } else { best };
        ways.filter(|splits| splits.count() > 1).map(timed).fold(timed(Splits::NONE), faster)
    }

    fn owning_queries(
        &self,
        kernel: &KernelInfo,
        busy: u8,
        products: f64,
        kv_heads: f64,
        part: Part,
    ) -> Launch {
        let copies = kv_heads * self.group() * part.sequences;
        let seconds_per_row = self.seconds_per_row(kernel, busy, products);
        self.launch(kernel, seconds_per_row, copies, [part.queries, part.keys], part.scores)
    }

    fn owning_keys(&self, kernel: &KernelInfo, busy: u8, kv_heads: f64, part: Part) -> Launch {
        // Every slice computes the scores and dP in full. A block streams all the heads of a group.
        let seconds_per_row =
            self.seconds_per_row(kernel, busy, 2.0 + 2.0 / f64::from(kernel.slices));
        let copies = kv_heads * part.sequences;
        let launch =
            self.launch(kernel, seconds_per_row, copies, [part.keys, part.queries], part.scores);
        Launch { streams: self.group(), ..launch }
    }

    /// `copies` is how many matrices there are of `owned` by `streamed` rows, of which `scores` are
    /// seen.
    fn launch(
        &self,
        kernel: &KernelInfo,
        seconds_per_row: f64,
        copies: f64,
        [owned, streamed]: [f64; 2],
        scores: f64,
    ) -> Launch {
        let block_rows = f64::from(kernel.rows_per_block);
        // A mask's edge crosses a block, which makes it longer than its mean row.
        let longest =
            streamed.min((self.outline.band.left + self.outline.band.right) as f64 + block_rows);
        let mean = longest.min(scores / owned.max(1.0) + block_rows / 2.0);
        let blocks = copies * self.tiles_of(owned, kernel) * f64::from(kernel.slices);
        Launch { blocks, streams: 1.0, rows: [longest, mean], seconds_per_row, bytes: 0.0 }
    }

    fn tiles_of(&self, rows: f64, kernel: &KernelInfo) -> f64 {
        (rows / f64::from(kernel.rows_per_block)).ceil()
    }

    /// Of one block, with so many products for each score.
    fn seconds_per_row(&self, kernel: &KernelInfo, busy: u8, products: f64) -> f64 {
        let scores = f64::from(kernel.rows_per_block) * self.visible;
        scores * 2.0 * self.mean_dim * products / self.flops(busy)
    }

    /// Of the whole call, as [`row_bytes`](Self::row_bytes) counts them.
    fn all_bytes(&self, like_q: f64, like_k: f64) -> f64 {
        self.kv_heads() * self.row_bytes(self.whole(), like_q, like_k)
    }

    /// Of one split's results in fp32, with up to four more numbers in each row.
    fn part_bytes(&self, like_q: f64, like_k: f64) -> f64 {
        let Outline { queries, keys, .. } = *self.outline;
        let rows = like_q * self.group() * queries as f64 + like_k * keys as f64;
        self.kv_heads() * rows * (self.dim + 4.0) * 4.0
    }

    fn whole(&self) -> Part {
        self.of_queries(0.0..self.queries)
    }

    fn in_tiles(&self, tiles: Range<usize>, all_tiles: usize) -> Part {
        if self.outline.packed.is_none() {
            let row = |tile| ((tile * TILE_ROWS) as f64).min(self.queries);
            return self.of_queries(row(tiles.start)..row(tiles.end));
        }
        // Whole sequences, or the middle of one.
        let sequences = self.sequences * tiles.len() as f64 / all_tiles as f64;
        let margin = self.queries * (1.0 - sequences.min(1.0)) / 2.0;
        Part { sequences: sequences.max(1.0), ..self.of_queries(margin..self.queries - margin) }
    }

    fn of_queries(&self, Range { start, end }: Range<f64>) -> Part {
        let band = self.outline.band;
        let diagonal = if band.bottom_right { self.keys - self.queries } else { 0.0 };
        let [low, high] = [diagonal - band.left as f64, diagonal + band.right as f64 + 1.0];
        let key_at = |x: f64| x.clamp(0.0, self.keys);
        // The integral of `key_at` up to x.
        let area = |x: f64| key_at(x) * (x - key_at(x) / 2.0);
        let before = |offset: f64| area(end + offset) - area(start + offset);
        let keys = key_at(end + high - 1.0) - key_at(start + low);
        Part {
            sequences: self.sequences,
            queries: end - start,
            keys,
            scores: before(high) - before(low),
        }
    }

    /// For one key head: of so many 16-bit tensors like `q`, and so many like `k`.
    fn row_bytes(&self, part: Part, like_q: f64, like_k: f64) -> f64 {
        part.sequences
            * (like_q * self.group() * part.queries + like_k * part.keys)
            * self.mean_dim
            * 2.0
    }

    fn flops(&self, busy: u8) -> f64 {
        let exponent = if self.speeds.is_power_limited { POWER_LIMITED } else { 1.0 };
        let is_bf16 = self.outline.workload.dtype == DType::BF16;
        self.speeds.flops(is_bf16) * (f64::from(busy) / 100.0).powf(exponent)
    }

    fn kv_heads(&self) -> f64 {
        (self.outline.batch * self.outline.kv_heads) as f64
    }

    fn group(&self) -> f64 {
        (self.outline.heads / self.outline.kv_heads) as f64
    }
}

#[cfg(test)]
mod tests;
