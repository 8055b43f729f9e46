//! How long one launch takes: a fixed time, and then as long as its products or its memory traffic,
//! whichever is longer. Blocks are dealt out whole, so some processors stand idle at its end.

use crate::gpu::launch::params::Splits;
use crate::gpu::table::speeds::Speeds;

pub const LAUNCH_SECONDS: f64 = 5e-6;
/// A block's work before and after its loop takes about as long as streaming so many rows.
const SETUP_ROWS: f64 = 64.0;

#[derive(Clone, Copy)]
pub struct Launch {
    pub blocks: f64,
    /// How many runs of rows each block streams, such as one for each head of a group.
    pub streams: f64,
    /// In one of those: the most in any block, and the mean.
    pub rows: [f64; 2],
    pub seconds_per_row: f64,
    pub bytes: f64,
}

impl Launch {
    pub fn moving(self, bytes: f64) -> Self {
        Self { bytes, ..self }
    }

    /// More shares of the rows than this would be empty.
    pub fn granules(self) -> usize {
        (self.rows[0] / Splits::GRANULE as f64).ceil() as usize
    }

    pub fn split(self, splits: Splits) -> Self {
        let [longest, mean] = self.rows;
        let share = self.granules().div_ceil(splits.of_rows as usize) * Splits::GRANULE;
        Self {
            blocks: self.blocks * splits.count() as f64,
            streams: self.streams / f64::from(splits.of_heads),
            rows: [longest.min(share as f64), mean / f64::from(splits.of_rows)],
            ..self
        }
    }
}

pub struct Machine {
    pub processors: f64,
    bytes_per_second: f64,
}

impl Machine {
    pub fn new(speeds: &Speeds, processors: usize) -> Self {
        let processors = processors.max(1) as f64;
        Self { processors, bytes_per_second: f64::from(speeds.gbps) * 1e9 * processors }
    }

    pub fn seconds(&self, launch: Launch) -> f64 {
        let [longest, mean] = launch.rows;
        let shortest = (2.0 * mean - longest).max(0.0);
        let [longest, mean, shortest] = [longest, mean, shortest].map(|rows| rows + SETUP_ROWS);
        let rounds = launch.blocks / self.processors;
        let rows = longest.max(rounds * mean + (rounds.ceil() - rounds) * shortest);
        let products = launch.streams * rows * launch.seconds_per_row;
        LAUNCH_SECONDS + self.memory_seconds(launch.bytes).max(products)
    }

    pub fn memory_seconds(&self, bytes: f64) -> f64 {
        bytes / self.bytes_per_second
    }
}
