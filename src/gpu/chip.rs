//! What the name of an architecture tells, whether or not there are kernels for it.

use crate::DeviceInfo;

/// The small GPUs inside processors. gfx1151 is one by its package, but has a card's size.
const INTEGRATED: [&str; 12] = [
    "gfx801", "gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1037", "gfx1103",
    "gfx1150", "gfx1152", "gfx1153",
];

/// The digits of an AMD chip's name, which compare in order of age when read as hexadecimal.
fn amd_number(arch: &str) -> Option<u32> {
    u32::from_str_radix(arch.strip_prefix("gfx")?, 16).ok()
}

#[cfg(feature = "cli")]
pub fn wave_size(arch: &str) -> usize {
    if amd_number(arch).is_some_and(|number| number < 0x1000) { 64 } else { 32 }
}

pub fn is_cdna(arch: &str) -> bool {
    matches!(amd_number(arch), Some(0x908 | 0x90a | 0x940..0x1000))
}

pub fn is_rdna(arch: &str) -> bool {
    matches!(amd_number(arch), Some(0x1000..0x1250))
}

/// On RDNA, HIP counts pairs of compute units unless it is told not to use them in pairs.
pub fn compute_units(gpu: &DeviceInfo) -> usize {
    let uses_pairs = || match std::env::var("GPU_ENABLE_WGP_MODE") {
        Ok(value) => value == "true" || value.parse::<i32>().is_ok_and(|number| number != 0),
        Err(_) => true,
    };
    gpu.processors * if is_rdna(&gpu.arch) && uses_pairs() { 2 } else { 1 }
}

/// The greatest is the default device: a card, with matrix instructions, with the most units.
pub fn rank(arch: &str, compute_units: usize) -> impl Ord + use<> {
    let has_matrix_instructions =
        is_cdna(arch) || matches!(amd_number(arch), None | Some(0x1100..));
    (!INTEGRATED.contains(&arch), has_matrix_instructions, compute_units)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_outrank_integrated_gpus_and_matrix_instructions_outrank_size() {
        let worst_first = [
            ("gfx1036", 2),
            ("gfx1103", 12),
            ("gfx1034", 12),
            ("gfx906", 60),
            ("gfx1030", 80),
            ("gfx1102", 32),
            ("sm_86", 84),
            ("gfx90a", 110),
            ("gfx942", 304),
        ];
        let ranks = worst_first.map(|(arch, units)| rank(arch, units));
        assert!(ranks.is_sorted_by(|worse, better| worse < better));
    }
}
