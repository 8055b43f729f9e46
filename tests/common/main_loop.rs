//! The kernels whose main loops are tuned, and how many of their waves fit a SIMD.

use flash_attn_hip::{KernelInfo, code_objects};

use crate::disassembly::{self, Code};

/// A family with matrix instructions, by the target that a release has it for.
pub struct Chip {
    pub arch: &'static str,
    lanes: usize,
    /// Of four SIMDs.
    lds_kb: u32,
}

pub const CHIPS: [Chip; 5] = [
    Chip { arch: "gfx90a", lanes: 64, lds_kb: 64 },
    Chip { arch: "gfx942", lanes: 64, lds_kb: 64 },
    Chip { arch: "gfx950", lanes: 64, lds_kb: 160 },
    Chip { arch: "gfx11-generic", lanes: 32, lds_kb: 128 },
    Chip { arch: "gfx12-generic", lanes: 32, lds_kb: 128 },
];

pub const PASSES: [&str; 3] = ["fwd", "bwd_dq", "bwd_dkv"];

/// A plain kernel in 16 bits, at head dim 64 or 128.
pub struct Tuned {
    pub chip: &'static Chip,
    pub pass: &'static str,
    pub head_dim: usize,
    pub info: &'static KernelInfo,
    pub code: Code,
}

/// Those that this build has.
pub fn tuned_kernels(objdump: &str) -> Vec<Tuned> {
    let mut found = Vec::new();
    for chip in &CHIPS {
        for (head_dim, dtype) in [(128, "bf16"), (128, "fp16"), (64, "bf16"), (64, "fp16")] {
            let name = format!("{dtype}_d{head_dim}");
            for object in code_objects().iter().filter(|x| x.arch == chip.arch && x.name == name) {
                let mut kernels = disassembly::kernels(objdump, object.bytes);
                found.extend(PASSES.into_iter().zip(object.kernels).map(|(pass, info)| {
                    let code = kernels.remove(info.symbol).unwrap();
                    Tuned { chip, pass, head_dim, info, code }
                }));
            }
        }
    }
    found
}

impl Tuned {
    /// In whole blocks, as far as registers and LDS allow, on the family's smallest chip.
    pub fn waves_per_simd(&self) -> u32 {
        let KernelInfo { threads, lds_bytes, vector_registers, .. } = *self.info;
        let (registers, granule, most) =
            if self.chip.lanes == 64 { (512, 8, 8) } else { (1024, 16, 16) };
        let by_registers =
            (registers / vector_registers.unwrap().next_multiple_of(granule)).min(most);
        let per_block = threads / self.chip.lanes as u32 / 4;
        (by_registers / per_block).min((self.chip.lds_kb << 10) / lds_bytes) * per_block
    }
}
