//! How long each backward pass would take, for choosing between them.
//!
//! A launch takes a fixed time, and then as long as its products or its memory traffic, whichever is
//! longer. Blocks are dealt out whole, so some processors stand idle at its end.

use std::ops::Range;

use super::bands::{Bands, TILE_ROWS};
use crate::gpu::table::HEAD_DIM_BUCKETS;
use crate::gpu::table::busy::Busy;
use crate::gpu::table::speeds::Speeds;
use crate::problem::Outline;
use crate::{DType, KernelInfo};

const LAUNCH_SECONDS: f64 = 5e-6;
/// At its power limit, a chip's speed grows as this power of how busy its matrix units are.
const POWER_LIMITED: f64 = 0.4;
/// A block's work before and after its loop takes about as long as streaming so many rows.
const SETUP_ROWS: f64 = 64.0;

/// One call on one chip.
pub struct Estimate<'a> {
    outline: &'a Outline,
    speeds: &'a Speeds,
    processors: f64,
    busy: Busy,
    /// The head dim that the kernels work on.
    dim: f64,
    /// In each batch, and their mean lengths. Those of packed sequences are only on the device.
    sequences: f64,
    queries: f64,
    keys: f64,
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
    /// For a plain call in fp16 or bf16.
    pub fn new(outline: &'a Outline, speeds: &'a Speeds, processors: usize) -> Self {
        let workload = outline.workload;
        let bucket = HEAD_DIM_BUCKETS
            .partition_point(|&dim| dim < workload.head_dim.max(workload.value_dim));
        let sequences = outline.packed.unwrap_or(1).max(1) as f64;
        Self {
            outline,
            speeds,
            processors: processors.max(1) as f64,
            busy: speeds.busy
                [usize::from(workload.dtype == DType::BF16) * HEAD_DIM_BUCKETS.len() + bucket],
            dim: HEAD_DIM_BUCKETS[bucket] as f64,
            sequences,
            queries: outline.queries as f64 / sequences,
            keys: outline.keys as f64 / sequences,
        }
    }

    /// The bytes of one key head's dK and dV in fp32.
    pub fn so_far_bytes(&self) -> usize {
        2 * self.outline.keys * self.dim as usize * size_of::<f32>()
    }

    pub fn two_phases(&self, dq: &KernelInfo, dkv: &KernelInfo) -> f64 {
        let (part, kv_heads) = (self.whole(), self.kv_heads());
        let bytes = kv_heads * self.row_bytes(part, 4.0, 4.0);
        let dq_products = 2.0 + 2.0 / f64::from(dq.slices);
        self.owning_queries(dq, self.busy.dq, dq_products, kv_heads, part, bytes)
            + self.owning_keys(dkv, self.busy.dkv, kv_heads, part, bytes)
    }

    /// The fastest bands that take at most `limit` bytes, and the seconds of five products in them.
    pub fn best_bands(
        &self,
        limit: usize,
        dkv: &KernelInfo,
        dq: &KernelInfo,
    ) -> Option<(f64, Bands)> {
        Bands::within(self.outline, limit, self.so_far_bytes())
            .map(|bands| (self.five_products(bands, dkv, dq), bands))
            .min_by(|a, b| a.0.total_cmp(&b.0))
    }

    /// With what saving the residual adds to the forward pass.
    fn five_products(&self, bands: Bands, dkv: &KernelInfo, dq: &KernelInfo) -> f64 {
        let (whole, kv_heads) = (self.whole(), self.kv_heads());
        let forward_flops =
            kv_heads * self.group() * whole.sequences * whole.scores * 4.0 * self.dim;
        let slowdown =
            1.0 / self.flops(self.busy.forward_with_residual) - 1.0 / self.flops(self.busy.forward);
        // The residual is written. Then it, `out`, `dout` and `q` are read, and `q` once more.
        let linear =
            2.0 * LAUNCH_SECONDS + self.memory_seconds(kv_heads * self.row_bytes(whole, 6.0, 0.0));

        // A few bands along the queries stand for all.
        let count = bands.count(1);
        let samples = count.min(8);
        let sample = |n: usize, heads: f64| {
            let part =
                self.in_tiles(bands.range(1, (2 * n + 1) * count / (2 * samples)), bands.all[1]);
            let score_bytes = if self.outline.workload.dtype == DType::F16 { 2.25 } else { 2.0 };
            let ds_bytes = heads * self.group() * part.sequences * part.scores * score_bytes;
            // In fp32, dK and dV so far take as much as four 16-bit tensors, each way.
            let key_tensors = 4.0 + 8.0 * (1.0 - 1.0 / count as f64);
            let dkv_bytes = ds_bytes + heads * self.row_bytes(part, 2.0, key_tensors);
            let dq_bytes = ds_bytes + heads * self.row_bytes(part, 1.0, 1.0);
            self.owning_keys(dkv, self.busy.band_dkv, heads, part, dkv_bytes)
                + self.owning_queries(
                    dq,
                    self.busy.band_dq,
                    1.0 / f64::from(dq.slices),
                    heads,
                    part,
                    dq_bytes,
                )
        };
        let of_heads = |heads: usize| {
            (0..samples).map(|n| sample(n, heads as f64)).sum::<f64>() * count as f64
                / samples as f64
        };
        let (full, rest) = (bands.all[0] / bands.size[0], bands.all[0] % bands.size[0]);
        let in_bands =
            full as f64 * of_heads(bands.size[0]) + if rest > 0 { of_heads(rest) } else { 0.0 };
        forward_flops * slowdown / self.processors + linear + in_bands
    }

    fn owning_queries(
        &self,
        kernel: &KernelInfo,
        busy: u8,
        products: f64,
        kv_heads: f64,
        part: Part,
        bytes: f64,
    ) -> f64 {
        let copies = kv_heads * self.group() * part.sequences;
        self.launch(
            kernel,
            self.flops(busy) / products,
            copies,
            [part.queries, part.keys],
            part.scores,
            bytes,
        )
    }

    fn owning_keys(
        &self,
        kernel: &KernelInfo,
        busy: u8,
        kv_heads: f64,
        part: Part,
        bytes: f64,
    ) -> f64 {
        // Every slice computes the scores and dP in full. A block streams all the heads of a group.
        let products = (2.0 + 2.0 / f64::from(kernel.slices)) * self.group();
        self.launch(
            kernel,
            self.flops(busy) / products,
            kv_heads * part.sequences,
            [part.keys, part.queries],
            part.scores,
            bytes,
        )
    }

    /// `copies` is how many matrices there are of `owned` by `streamed` rows, of which `scores` are
    /// seen. `flops` is the speed of one processor, divided by the products for each score.
    fn launch(
        &self,
        kernel: &KernelInfo,
        flops: f64,
        copies: f64,
        [owned, streamed]: [f64; 2],
        scores: f64,
        bytes: f64,
    ) -> f64 {
        let block_rows = f64::from(kernel.rows_per_block);
        let blocks = copies * (owned / block_rows).ceil() * f64::from(kernel.slices);
        // In streamed rows. A mask's edge crosses a block, which makes it longer than its mean row.
        let longest =
            streamed.min((self.outline.band.left + self.outline.band.right) as f64 + block_rows);
        let mean = longest.min(scores / owned.max(1.0) + block_rows / 2.0);
        let shortest = (2.0 * mean - longest).max(0.0);
        let [longest, mean, shortest] = [longest, mean, shortest].map(|rows| rows + SETUP_ROWS);
        let rounds = blocks / self.processors;
        let rows = longest.max(rounds * mean + (rounds.ceil() - rounds) * shortest);
        LAUNCH_SECONDS + self.memory_seconds(bytes).max(rows * block_rows * 2.0 * self.dim / flops)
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
            * self.dim
            * 2.0
    }

    fn flops(&self, busy: u8) -> f64 {
        let exponent = if self.speeds.is_power_limited { POWER_LIMITED } else { 1.0 };
        f64::from(self.speeds.gflops) * 1e9 * (f64::from(busy) / 100.0).powf(exponent)
    }

    fn memory_seconds(&self, bytes: f64) -> f64 {
        bytes / (f64::from(self.speeds.gbps) * 1e9 * self.processors)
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
