//! The facts about a chip that the simulator models.

/// A simulated GPU model.
#[derive(Clone, Debug)]
pub struct Chip {
    pub(crate) arch: String,
    pub(crate) wave_size: usize,
    pub(crate) lds_bytes: u32,
    pub(crate) processors: i32,
    /// Whether matrix and dot instructions take subnormals for zero.
    pub(crate) flushes_subnormals: bool,
}

impl Chip {
    /// Any `gfx` name will do, so that chips without kernels can be tested too.
    pub fn new(arch: &str) -> Option<Self> {
        let number = arch.strip_prefix("gfx").filter(|number| matches!(number.len(), 3 | 4))?;
        u32::from_str_radix(number, 16).ok()?;
        let is_rdna = number.len() == 4;
        Some(Self {
            arch: arch.into(),
            wave_size: if is_rdna { 32 } else { 64 },
            lds_bytes: if arch == "gfx950" { 160 << 10 } else { 64 << 10 },
            processors: match arch {
                "gfx90a" => 110,
                "gfx942" => 304,
                "gfx950" => 256,
                "gfx1036" => 1,
                _ => 27,
            },
            flushes_subnormals: arch == "gfx90a",
        })
    }

    /// The name as the runtime reports it.
    pub(crate) fn arch_with_features(&self) -> String {
        let features = if self.wave_size == 64 { ":sramecc+:xnack-" } else { "" };
        format!("{}{features}", self.arch)
    }

    /// Whether code for `target` runs here. `gfx10-3-generic` covers the chips named `gfx103…`.
    pub(crate) fn runs(&self, target: &str) -> bool {
        match target.strip_suffix("-generic") {
            Some(family) => self.arch.starts_with(&family.replace('-', "")),
            None => self.arch == target,
        }
    }
}
