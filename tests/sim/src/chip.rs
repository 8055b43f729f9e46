//! The facts about a chip that the simulator models.

use crate::table::Vendor;

/// A simulated GPU model.
#[derive(Clone, Debug)]
pub struct Chip {
    pub(crate) arch: String,
    pub(crate) vendor: Vendor,
    /// The number in `sm_90`; 0 on AMD.
    pub(crate) capability: i32,
    pub(crate) wave_size: usize,
    /// The most that one block can have.
    pub(crate) lds_bytes: u32,
    pub(crate) processors: i32,
    /// Whether matrix and dot instructions take subnormals for zero.
    pub(crate) flushes_subnormals: bool,
    /// The encoding that its fp8 instructions take, if it has any. The other one is OCP.
    pub(crate) fp8_is_fnuz: bool,
}

impl Chip {
    /// Any `gfx` or `sm_` name will do, so that chips without kernels can be tested too.
    pub fn new(arch: &str) -> Option<Self> {
        let (vendor, capability, wave_size) = match arch.strip_prefix("sm_") {
            Some(number) => (Vendor::Nvidia, number.parse().ok()?, 32),
            None => match arch.strip_prefix("gfx")?.len() {
                3 => (Vendor::Amd, 0, 64),
                4 => (Vendor::Amd, 0, 32),
                _ => return None,
            },
        };
        let (lds_kb, processors) = match arch {
            "gfx803" | "gfx900" | "gfx906" => (64, 64),
            "gfx908" => (64, 120),
            "gfx90a" => (64, 110),
            "gfx942" => (64, 304),
            "gfx950" => (160, 256),
            "gfx1010" => (64, 20),
            "gfx1036" => (64, 1),
            "gfx1152" => (64, 2),
            "sm_80" => (163, 108),
            "sm_90" => (227, 132),
            _ if capability > 80 => (99, 84),
            _ => (64, 27),
        };
        let (lds_bytes, flushes_subnormals) = (lds_kb << 10, arch == "gfx90a");
        let (fp8_is_fnuz, arch) = (arch == "gfx942", arch.into());
        Some(Self {
            arch,
            vendor,
            capability,
            wave_size,
            lds_bytes,
            processors,
            flushes_subnormals,
            fp8_is_fnuz,
        })
    }

    pub(crate) fn product_name(&self) -> String {
        format!("simulated {}", self.arch)
    }

    /// The name as HIP reports it.
    pub(crate) fn arch_with_features(&self) -> String {
        let features = match self.arch.as_str() {
            "gfx906" | "gfx908" | "gfx90a" | "gfx942" | "gfx950" => ":sramecc+:xnack-",
            arch if arch.starts_with("gfx9") || arch.starts_with("gfx101") => ":xnack-",
            _ => "",
        };
        format!("{}{features}", self.arch)
    }

    /// Whether code for `target` runs here. `gfx10-3-generic` covers the chips named `gfx103…`.
    pub(crate) fn runs(&self, target: &str) -> bool {
        if let Some(chip) = target.strip_suffix('a').filter(|chip| chip.starts_with("sm_")) {
            return self.arch == chip;
        }
        if let Some(number) = target.strip_prefix("sm_") {
            return number.parse().is_ok_and(|oldest: i32| self.capability >= oldest);
        }
        match target.strip_suffix("-generic") {
            Some("gfx9") => {
                ["gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c"].contains(&&*self.arch)
            }
            Some(family) => self.arch.starts_with(&family.replace('-', "")),
            None => self.arch == target,
        }
    }
}
