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

pub(super) const fn busy(percent: [u8; 6]) -> Busy {
    let [forward, forward_with_residual, dq, dkv, band_dkv, band_dq] = percent;
    Busy { forward, forward_with_residual, dq, dkv, band_dkv, band_dq }
}

/// There is no model of NVIDIA's cycles, so its kernels all count as equally busy.
pub const SM80: BusyTable = [busy([60; 6]); _];

pub const GFX908: BusyTable = [
    busy([52, 50, 42, 40, 36, 44]), // gfx908, fp16, 32
    busy([78, 75, 75, 62, 56, 38]), // gfx908, fp16, 64
    busy([86, 84, 84, 76, 72, 62]), // gfx908, fp16, 128
    busy([86, 84, 84, 77, 74, 50]), // gfx908, fp16, 192
    busy([85, 84, 85, 71, 73, 58]), // gfx908, fp16, 256
    busy([69, 69, 37, 32, 35, 62]), // gfx908, fp16, 512
    busy([81, 75, 79, 57, 53, 76]), // gfx908, bf16, 32
    busy([88, 87, 96, 80, 74, 86]), // gfx908, bf16, 64
    busy([92, 92, 95, 89, 86, 80]), // gfx908, bf16, 128
    busy([92, 92, 94, 90, 88, 90]), // gfx908, bf16, 192
    busy([92, 92, 94, 89, 86, 77]), // gfx908, bf16, 256
    busy([82, 82, 53, 44, 55, 80]), // gfx908, bf16, 512
];

pub const GFX90A: BusyTable = [
    busy([85, 76, 77, 70, 71, 56]), // gfx90a, fp16, 32
    busy([99, 90, 94, 92, 92, 63]), // gfx90a, fp16, 64
    busy([94, 91, 92, 83, 87, 81]), // gfx90a, fp16, 128
    busy([94, 92, 85, 84, 87, 75]), // gfx90a, fp16, 192
    busy([88, 87, 89, 82, 84, 79]), // gfx90a, fp16, 256
    busy([74, 73, 51, 41, 45, 81]), // gfx90a, fp16, 512
    busy([74, 66, 73, 64, 74, 70]), // gfx90a, bf16, 32
    busy([98, 98, 94, 88, 96, 77]), // gfx90a, bf16, 64
    busy([94, 94, 94, 83, 88, 85]), // gfx90a, bf16, 128
    busy([94, 94, 90, 83, 87, 82]), // gfx90a, bf16, 192
    busy([89, 88, 90, 82, 85, 87]), // gfx90a, bf16, 256
    busy([74, 74, 47, 41, 47, 86]), // gfx90a, bf16, 512
];

pub const GFX942: BusyTable = [
    busy([46, 43, 52, 41, 46, 36]), // gfx942, fp16, 32
    busy([77, 69, 71, 61, 67, 48]), // gfx942, fp16, 64
    busy([86, 83, 81, 64, 69, 66]), // gfx942, fp16, 128
    busy([84, 82, 71, 65, 70, 55]), // gfx942, fp16, 192
    busy([75, 74, 78, 62, 68, 62]), // gfx942, fp16, 256
    busy([57, 56, 34, 25, 29, 66]), // gfx942, fp16, 512
    busy([39, 33, 47, 37, 42, 45]), // gfx942, bf16, 32
    busy([68, 61, 70, 54, 64, 60]), // gfx942, bf16, 64
    busy([86, 86, 83, 64, 71, 70]), // gfx942, bf16, 128
    busy([85, 85, 77, 65, 70, 60]), // gfx942, bf16, 192
    busy([75, 75, 78, 65, 69, 69]), // gfx942, bf16, 256
    busy([56, 55, 31, 25, 29, 76]), // gfx942, bf16, 512
];

pub const GFX950: BusyTable = [
    busy([32, 30, 38, 36, 38, 19]), // gfx950, fp16, 32
    busy([57, 53, 60, 53, 60, 28]), // gfx950, fp16, 64
    busy([84, 78, 70, 59, 66, 46]), // gfx950, fp16, 128
    busy([86, 81, 71, 57, 67, 36]), // gfx950, fp16, 192
    busy([76, 76, 66, 63, 72, 46]), // gfx950, fp16, 256
    busy([58, 57, 29, 27, 27, 48]), // gfx950, fp16, 512
    busy([33, 30, 46, 45, 52, 29]), // gfx950, bf16, 32
    busy([60, 55, 67, 60, 70, 44]), // gfx950, bf16, 64
    busy([84, 78, 77, 64, 72, 53]), // gfx950, bf16, 128
    busy([83, 81, 72, 60, 72, 47]), // gfx950, bf16, 192
    busy([76, 76, 71, 68, 79, 53]), // gfx950, bf16, 256
    busy([58, 57, 30, 29, 28, 59]), // gfx950, bf16, 512
];

pub const GFX11: BusyTable = [
    busy([69, 66, 69, 66, 69, 57]), // gfx11, fp16, 32
    busy([81, 78, 81, 77, 80, 72]), // gfx11, fp16, 64
    busy([89, 87, 82, 76, 80, 83]), // gfx11, fp16, 128
    busy([73, 72, 79, 73, 75, 78]), // gfx11, fp16, 192
    busy([77, 76, 78, 67, 70, 80]), // gfx11, fp16, 256
    busy([78, 68, 51, 44, 50, 83]), // gfx11, fp16, 512
    busy([65, 60, 65, 65, 69, 61]), // gfx11, bf16, 32
    busy([78, 76, 79, 79, 81, 75]), // gfx11, bf16, 64
    busy([87, 85, 81, 76, 79, 86]), // gfx11, bf16, 128
    busy([73, 71, 78, 71, 75, 80]), // gfx11, bf16, 192
    busy([77, 75, 77, 68, 76, 83]), // gfx11, bf16, 256
    busy([78, 67, 50, 43, 48, 86]), // gfx11, bf16, 512
];

pub const GFX12: BusyTable = [
    busy([58, 54, 64, 60, 64, 46]), // gfx12, fp16, 32
    busy([73, 69, 78, 72, 75, 63]), // gfx12, fp16, 64
    busy([84, 81, 84, 73, 77, 72]), // gfx12, fp16, 128
    busy([84, 82, 86, 70, 75, 68]), // gfx12, fp16, 192
    busy([87, 85, 75, 63, 69, 70]), // gfx12, fp16, 256
    busy([68, 66, 45, 39, 44, 73]), // gfx12, fp16, 512
    busy([53, 48, 57, 57, 61, 55]), // gfx12, bf16, 32
    busy([68, 66, 74, 70, 74, 68]), // gfx12, bf16, 64
    busy([80, 77, 80, 72, 77, 78]), // gfx12, bf16, 128
    busy([81, 79, 82, 68, 76, 74]), // gfx12, bf16, 192
    busy([86, 82, 73, 63, 68, 77]), // gfx12, bf16, 256
    busy([66, 65, 45, 37, 44, 78]), // gfx12, bf16, 512
];
