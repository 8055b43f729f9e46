//! What `build.rs` compiled and embedded.

use std::fmt;

use super::runtime::Runtime;
use super::table::speeds::Speeds;
use super::table::{self, Family, HOPPER, HOPPER_TARGET, Vendor};
use crate::{DeviceInfo, Error, Result};

/// One embedded file of GPU code: ELF for AMD, and PTX for NVIDIA.
#[non_exhaustive]
pub struct CodeObject {
    /// The chip or generic target that it was compiled for.
    pub arch: &'static str,
    /// What it holds, such as `bf16_d128`. Unique within an architecture.
    pub name: &'static str,
    /// A name for the file, such as `gfx90a-bf16_d128.co`.
    pub file_name: &'static str,
    /// The file.
    pub bytes: &'static [u8],
    /// Its kernels.
    pub kernels: &'static [KernelInfo],
}

/// A kernel's resources, as the compiler recorded them. The optional ones are unknown for PTX,
/// whose registers the driver assigns.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelInfo {
    /// The symbol.
    pub symbol: &'static str,
    /// Threads per block.
    pub threads: u32,
    /// Vector registers per lane, the accumulation registers included.
    pub vector_registers: Option<u32>,
    /// Scalar registers per wave.
    pub scalar_registers: Option<u32>,
    /// LDS per block.
    pub lds_bytes: u32,
    /// Scratch memory per lane. Anything but 0 is a spill.
    pub scratch_bytes: Option<u32>,
    /// The queries or keys that one block owns.
    pub(super) rows_per_block: u32,
    /// The blocks that share those rows, each with a slice of the head dim.
    pub(super) slices: u32,
}

/// Every code object in this build. Empty if there was no compiler for them.
pub fn code_objects() -> &'static [CodeObject] {
    static BUILT: &[CodeObject] = &include!(concat!(env!("OUT_DIR"), "/catalog.rs"));
    BUILT
}

/// The code objects for a GPU: its chip's own, else its family's. Hopper gets both, and of two with
/// one name the first counts. The error gives the fix.
pub(super) fn for_gpu(gpu: &DeviceInfo) -> Result<Vec<&'static CodeObject>> {
    let Some(family) = Family::of(&gpu.arch) else {
        return Err(Error::unsupported(
            gpu.id,
            format!("this library has no kernels for {} ({})", gpu.arch, gpu.name),
            format!("use the device `cpu`, or one of {}", table::supported_chips()),
        ));
    };
    let built_for = |arch: &str| -> Vec<_> {
        code_objects().iter().filter(|object| object.arch == arch).collect()
    };
    let driver = || Runtime::get(Vendor::Nvidia).ok()?.version();
    let preferred =
        if takes_hopper_kernels(&gpu.arch, driver) { built_for(HOPPER_TARGET) } else { Vec::new() };
    [gpu.arch.as_str(), family.widest_target()]
        .into_iter()
        .map(built_for)
        .find(|objects| !objects.is_empty())
        .map(|objects| [preferred, objects].concat())
        .ok_or_else(|| {
            let reason = format!("this build has no kernels for {} ({})", gpu.arch, gpu.name);
            Error::unsupported(gpu.id, reason, rebuild_advice(&gpu.arch, family))
        })
}

/// The driver compiles them, and its crash would end the process. The compiler of CUDA 12.9 has
/// crashed on close variants of these kernels, so only that of 13.0 and later gets them.
fn takes_hopper_kernels(arch: &str, driver: impl FnOnce() -> Option<[i32; 2]>) -> bool {
    HOPPER.chips.contains(&arch) && driver() >= Some([13, 0])
}

/// Those of the kernels that the GPU runs, if it has any.
pub(super) fn speeds_of(gpu: &DeviceInfo) -> Option<&'static Speeds> {
    let target = for_gpu(gpu).map_or(gpu.arch.as_str(), |objects| objects[0].arch);
    Family::of(target)?.speeds
}

pub(super) fn rebuild_advice(arch: &str, family: &Family) -> String {
    format!(
        "build again with FLASH_ATTN_HIP_ARCHS={arch}, which needs ROCm's clang, clang and lld {} \
         or later, or `pip install ziglang`",
        family.oldest_clang
    )
}

impl fmt::Debug for CodeObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CodeObject({}, {}, {} bytes)", self.arch, self.name, self.bytes.len())
    }
}

#[cfg(test)]
mod tests {
    use super::takes_hopper_kernels;

    #[test]
    fn only_hopper_with_a_new_driver_takes_its_own_kernels() {
        assert!(takes_hopper_kernels("sm_90", || Some([13, 0])));
        assert!(!takes_hopper_kernels("sm_90", || Some([12, 9])));
        assert!(!takes_hopper_kernels("sm_90", || None));
        assert!(!takes_hopper_kernels("sm_100", || Some([13, 0])));
    }
}
