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
    busy([85, 76, 81, 70, 72, 56]), // gfx90a, fp16, 32
    busy([99, 90, 94, 92, 93, 65]), // gfx90a, fp16, 64
    busy([94, 91, 92, 83, 87, 26]), // gfx90a, fp16, 128
    busy([88, 87, 89, 82, 84, 59]), // gfx90a, fp16, 256
    busy([75, 67, 75, 64, 73, 69]), // gfx90a, bf16, 32
    busy([98, 98, 94, 88, 97, 75]), // gfx90a, bf16, 64
    busy([94, 94, 94, 83, 88, 85]), // gfx90a, bf16, 128
    busy([89, 88, 90, 82, 85, 41]), // gfx90a, bf16, 256
];

pub const GFX942: BusyTable = [
    busy([46, 44, 51, 41, 48, 37]), // gfx942, fp16, 32
    busy([74, 69, 71, 61, 68, 48]), // gfx942, fp16, 64
    busy([86, 83, 81, 64, 70, 28]), // gfx942, fp16, 128
    busy([76, 74, 78, 62, 69, 42]), // gfx942, fp16, 256
    busy([39, 33, 47, 37, 43, 45]), // gfx942, bf16, 32
    busy([67, 59, 70, 54, 65, 60]), // gfx942, bf16, 64
    busy([87, 86, 83, 64, 72, 70]), // gfx942, bf16, 128
    busy([75, 75, 78, 65, 70, 26]), // gfx942, bf16, 256
];

pub const GFX950: BusyTable = [
    busy([33, 30, 39, 36, 37, 19]), // gfx950, fp16, 32
    busy([58, 53, 60, 53, 60, 28]), // gfx950, fp16, 64
    busy([84, 79, 70, 59, 67, 45]), // gfx950, fp16, 128
    busy([76, 76, 66, 63, 73, 24]), // gfx950, fp16, 256
    busy([34, 31, 45, 45, 51, 27]), // gfx950, bf16, 32
    busy([62, 57, 67, 60, 71, 43]), // gfx950, bf16, 64
    busy([84, 79, 77, 64, 73, 55]), // gfx950, bf16, 128
    busy([76, 76, 71, 68, 80, 29]), // gfx950, bf16, 256
];

pub const GFX11: BusyTable = [
    busy([69, 64, 68, 66, 69, 57]), // gfx11, fp16, 32
    busy([81, 79, 81, 77, 80, 50]), // gfx11, fp16, 64
    busy([89, 87, 83, 77, 80, 82]), // gfx11, fp16, 128
    busy([77, 77, 78, 67, 70, 79]), // gfx11, fp16, 256
    busy([66, 60, 64, 65, 69, 61]), // gfx11, bf16, 32
    busy([79, 76, 78, 78, 81, 61]), // gfx11, bf16, 64
    busy([87, 85, 82, 76, 78, 84]), // gfx11, bf16, 128
    busy([77, 76, 77, 68, 75, 84]), // gfx11, bf16, 256
];

pub const GFX12: BusyTable = [
    busy([58, 53, 64, 60, 64, 47]), // gfx12, fp16, 32
    busy([74, 70, 78, 72, 76, 42]), // gfx12, fp16, 64
    busy([84, 81, 84, 74, 76, 73]), // gfx12, fp16, 128
    busy([88, 84, 73, 63, 70, 70]), // gfx12, fp16, 256
    busy([53, 48, 57, 57, 61, 56]), // gfx12, bf16, 32
    busy([70, 65, 73, 71, 75, 52]), // gfx12, bf16, 64
    busy([81, 78, 79, 73, 78, 78]), // gfx12, bf16, 128
    busy([86, 84, 75, 63, 67, 76]), // gfx12, bf16, 256
];
