//! A vendor's shared library.

use std::mem::ManuallyDrop;
use std::path::PathBuf;

use crate::gpu::table::Vendor;
use crate::machine::libraries;
use crate::{Error, Result};

/// The environment variable that names a vendor's library.
pub fn library_variable(vendor: Vendor) -> &'static str {
    match vendor {
        Vendor::Amd => "FLASH_ATTN_HIP_RUNTIME",
        Vendor::Nvidia => "FLASH_ATTN_HIP_CUDA_DRIVER",
    }
}

pub fn named_library(vendor: Vendor) -> Option<PathBuf> {
    std::env::var_os(library_variable(vendor)).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// A C function, with its name for error messages.
#[derive(Clone, Copy)]
pub struct Function<F> {
    pub name: &'static str,
    pub call: F,
}

/// It is never unloaded: both runtimes keep threads running.
pub struct Library {
    library: ManuallyDrop<libloading::Library>,
    path: PathBuf,
    /// What to use instead if a function is missing.
    oldest: &'static str,
}

impl Library {
    /// The error is the reason.
    pub fn open(path: PathBuf, oldest: &'static str) -> Result<Self, String> {
        // SAFETY: loading runs the library's initialisers, and it is a GPU's runtime by its name
        // or by the user's word.
        match unsafe { libraries::open(&path) } {
            Ok(library) => Ok(Self { library: ManuallyDrop::new(library), path, oldest }),
            Err(error) => {
                let cause = std::error::Error::source(&error).unwrap_or(&error);
                Err(format!("{} does not load ({cause})", path.display()))
            }
        }
    }

    /// # Safety
    ///
    /// `F` must be the function pointer type of the C function `name`.
    pub unsafe fn function<F: Copy>(&self, name: &'static str) -> Result<Function<F>> {
        // SAFETY: the caller vouches for the type, and the library stays loaded for ever.
        let symbol = unsafe { self.library.get::<F>(name) };
        symbol.map(|symbol| Function { name, call: *symbol }).map_err(|_| {
            let reason = format!("{} has no function {name}", self.path.display());
            Error::unavailable(reason, format!("use {} or later", self.oldest))
        })
    }
}
