//! The kernels' records in an AMD code object or in PTX. The simulator includes this folder too.

mod elf;
mod ptx;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub struct CodeObject {
    /// Such as `gfx90a`, `gfx11-generic` or `sm_80`.
    pub arch: String,
    pub kernels: Vec<Kernel>,
}

#[derive(Clone, Debug)]
pub struct Kernel {
    pub symbol: String,
    pub threads: u32,
    pub wave_size: u32,
    pub argument_bytes: u32,
    /// PTX has none yet.
    pub registers: Option<Registers>,
    pub lds_bytes: u32,
    /// These two are from the kernel's `Geometry`; see `hip/base/params.h`.
    pub rows_per_block: u32,
    pub slices: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Registers {
    pub vector: u32,
    pub scalar: u32,
    pub scratch_bytes: u32,
}

pub fn parse(bytes: &[u8]) -> Result<CodeObject> {
    if bytes.starts_with(b"\x7fELF") {
        elf::parse(bytes)
    } else {
        ptx::parse(str::from_utf8(bytes)?)
    }
}
