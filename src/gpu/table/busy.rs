//! How busy each plain kernel keeps the matrix unit in its main loop, by the cycle model.
//!
//! `python -m benches.main_loops --record` writes the figures, and a test holds the kernels to them.

/// Shares of the cycles, in percent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Busy {
    pub forward: u8,
    pub forward_with_residual: u8,
    pub dq: u8,
    pub dkv: u8,
    pub band_dkv: u8,
    pub band_dq: u8,
}

/// For fp16 and then bf16, in each bucket of head dims.
pub type BusyTable = [Busy; 2 * super::HEAD_DIM_BUCKETS.len()];

const fn busy(percent: [u8; 6]) -> Busy {
    let [forward, forward_with_residual, dq, dkv, band_dkv, band_dq] = percent;
    Busy { forward, forward_with_residual, dq, dkv, band_dkv, band_dq }
}

/// There is no model of NVIDIA's cycles, so its kernels all count as equally busy.
pub const SM80: BusyTable = [busy([60; 6]); _];

pub const GFX90A: BusyTable = [
    busy([70, 70, 70, 70, 70, 70]), // gfx90a, fp16, 32
    busy([70, 70, 70, 70, 70, 70]), // gfx90a, fp16, 64
    busy([70, 70, 70, 70, 70, 70]), // gfx90a, fp16, 128
    busy([70, 70, 70, 70, 70, 70]), // gfx90a, fp16, 256
    busy([70, 70, 70, 70, 70, 70]), // gfx90a, bf16, 32
    busy([70, 70, 70, 70, 70, 70]), // gfx90a, bf16, 64
    busy([70, 70, 70, 70, 70, 70]), // gfx90a, bf16, 128
    busy([70, 70, 70, 70, 70, 70]), // gfx90a, bf16, 256
];

pub const GFX942: BusyTable = [
    busy([70, 70, 70, 70, 70, 70]), // gfx942, fp16, 32
    busy([70, 70, 70, 70, 70, 70]), // gfx942, fp16, 64
    busy([70, 70, 70, 70, 70, 70]), // gfx942, fp16, 128
    busy([70, 70, 70, 70, 70, 70]), // gfx942, fp16, 256
    busy([70, 70, 70, 70, 70, 70]), // gfx942, bf16, 32
    busy([70, 70, 70, 70, 70, 70]), // gfx942, bf16, 64
    busy([70, 70, 70, 70, 70, 70]), // gfx942, bf16, 128
    busy([70, 70, 70, 70, 70, 70]), // gfx942, bf16, 256
];

pub const GFX950: BusyTable = [
    busy([70, 70, 70, 70, 70, 70]), // gfx950, fp16, 32
    busy([70, 70, 70, 70, 70, 70]), // gfx950, fp16, 64
    busy([70, 70, 70, 70, 70, 70]), // gfx950, fp16, 128
    busy([70, 70, 70, 70, 70, 70]), // gfx950, fp16, 256
    busy([70, 70, 70, 70, 70, 70]), // gfx950, bf16, 32
    busy([70, 70, 70, 70, 70, 70]), // gfx950, bf16, 64
    busy([70, 70, 70, 70, 70, 70]), // gfx950, bf16, 128
    busy([70, 70, 70, 70, 70, 70]), // gfx950, bf16, 256
];

pub const GFX11: BusyTable = [
    busy([70, 70, 70, 70, 70, 70]), // gfx11, fp16, 32
    busy([70, 70, 70, 70, 70, 70]), // gfx11, fp16, 64
    busy([70, 70, 70, 70, 70, 70]), // gfx11, fp16, 128
    busy([70, 70, 70, 70, 70, 70]), // gfx11, fp16, 256
    busy([70, 70, 70, 70, 70, 70]), // gfx11, bf16, 32
    busy([70, 70, 70, 70, 70, 70]), // gfx11, bf16, 64
    busy([70, 70, 70, 70, 70, 70]), // gfx11, bf16, 128
    busy([70, 70, 70, 70, 70, 70]), // gfx11, bf16, 256
];

pub const GFX12: BusyTable = [
    busy([70, 70, 70, 70, 70, 70]), // gfx12, fp16, 32
    busy([70, 70, 70, 70, 70, 70]), // gfx12, fp16, 64
    busy([70, 70, 70, 70, 70, 70]), // gfx12, fp16, 128
    busy([70, 70, 70, 70, 70, 70]), // gfx12, fp16, 256
    busy([70, 70, 70, 70, 70, 70]), // gfx12, bf16, 32
    busy([70, 70, 70, 70, 70, 70]), // gfx12, bf16, 64
    busy([70, 70, 70, 70, 70, 70]), // gfx12, bf16, 128
    busy([70, 70, 70, 70, 70, 70]), // gfx12, bf16, 256
];
