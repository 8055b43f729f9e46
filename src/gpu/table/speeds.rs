//! What the plan knows of a family's speed. With this it chooses a backward pass, and how to split.
//!
//! Only Hopper's were measured on a GPU. `docs/performance.md` says where the figures come from.

use super::busy::{self, BusyTable, busy};

/// Of a family that has matrix instructions, and so has the five-product backward pass; or [`VECTOR`].
#[derive(Debug, PartialEq, Eq)]
pub struct Speeds {
    /// GFLOP/s of one of the runtime's processors whose matrix units are never idle.
    pub gflops: u32,
    /// Whether bf16 has only half of that rate.
    pub has_slow_bf16: bool,
    /// GB/s of memory for each processor: 70% of the peak of the family's most starved chip.
    pub gbps: u32,
    /// Whether the chips run at their power limit, where a busier kernel gets a lower clock.
    pub is_power_limited: bool,
    /// The most keys in a row, in fp16 and bf16, for which the plan picks five products. Where the matrix
    /// unit drifts in long sums, a longer output is not precise enough for that pass's delta.
    pub most_keys: [usize; 2],
    pub busy: BusyTable,
}

impl Speeds {
    /// FLOP/s of one processor.
    pub fn flops(&self, is_bf16: bool) -> f64 {
        f64::from(self.gflops) * if is_bf16 && self.has_slow_bf16 { 0.5e9 } else { 1e9 }
    }
}

const ANY: [usize; 2] = [usize::MAX; 2];

/// Stands for fp32 on any chip, and for any dtype without matrix instructions.
pub const VECTOR: Speeds = Speeds {
    gflops: 400,
    has_slow_bf16: false,
    gbps: 10,
    is_power_limited: false,
    most_keys: ANY,
    busy: busy::SM80,
};
/// An MI100.
pub const GFX908: Speeds = Speeds {
    gflops: 1540,
    has_slow_bf16: true,
    gbps: 7,
    is_power_limited: false,
    most_keys: ANY,
    busy: busy::GFX908,
};
/// One die of an MI250X.
pub const GFX90A: Speeds = Speeds {
    gflops: 1740,
    has_slow_bf16: false,
    gbps: 10,
    is_power_limited: false,
    most_keys: ANY,
    busy: busy::GFX90A,
};
/// An MI300X.
pub const GFX942: Speeds = Speeds {
    gflops: 1820,
    has_slow_bf16: false,
    gbps: 12,
    is_power_limited: true,
    most_keys: ANY,
    busy: busy::GFX942,
};
/// An MI355X.
pub const GFX950: Speeds = Speeds {
    gflops: 5140,
    has_slow_bf16: false,
    gbps: 22,
    is_power_limited: true,
    most_keys: ANY,
    busy: busy::GFX950,
};
/// A processor is a pair of compute units. The memory is Strix Halo's.
pub const GFX11: Speeds = Speeds {
    gflops: 1500,
    has_slow_bf16: false,
    gbps: 9,
    is_power_limited: false,
    most_keys: [2048, 16_384],
    busy: busy::GFX11,
};
/// A processor is a pair of compute units, of an RX 9070 XT.
pub const GFX12: Speeds = Speeds {
    gflops: 3580,
    has_slow_bf16: false,
    gbps: 14,
    is_power_limited: false,
    most_keys: [4096, 32_768],
    busy: busy::GFX12,
};
/// An A100.
pub const SM80: Speeds = Speeds {
    gflops: 2890,
    has_slow_bf16: false,
    gbps: 10,
    is_power_limited: false,
    most_keys: [512, 8192],
    busy: busy::SM80,
};
/// An H100 SXM.
pub const SM90: Speeds = Speeds {
    gflops: 7490,
    has_slow_bf16: false,
    gbps: 18,
    is_power_limited: false,
    most_keys: [512, 8192],
    busy: {
        // Shares of the peak, timed on an H200 in bf16 over 4,096 tokens. Only 64 and 128 have
        // Hopper's own kernels. The others take the figures of sm_80's kernels at those two.
        let [d32, d64] = [busy([31, 28, 30, 27, 24, 8]), busy([45, 41, 47, 41, 37, 17])];
        let [d128, d256] = [busy([54, 50, 65, 58, 53, 29]), busy([37, 34, 33, 28, 26, 15])];
        [d32, d64, d128, d256, d256, d256, d32, d64, d128, d256, d256, d256]
    },
};
