//! Choosing among the copies of the HIP runtime.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_uint};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use super::api::{SUCCESS, Status};
use super::library::{Library, library_variable, named_library};
use crate::gpu::table::Vendor;
use crate::machine::{gpus, libraries};
use crate::{Error, Result};

const OLDEST: &str = "ROCm 5.7";

pub fn load() -> Result<Library> {
    /// The copies that are in the process only because they were tried here, and saw no GPU.
    static BLIND: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

    let (variable, name) = (library_variable(Vendor::Amd), libraries::HIP);
    if let Some(path) = named_library(Vendor::Amd) {
        let fix = format!("set {variable} to the path of {name}, or unset it");
        return Library::open(path, OLDEST).map_err(|reason| Error::unavailable(reason, fix));
    }
    let mut blind = BLIND.lock().unwrap_or_else(PoisonError::into_inner);
    // A second copy of the runtime would not know the first one's streams.
    let mut loaded = libraries::loaded_hip().into_iter().filter(|path| !blind.contains(path));
    if let Some(library) = loaded.find_map(|path| Library::open(path, OLDEST).ok()) {
        return Ok(library);
    }

    let mut fallback = Err(format!("the HIP runtime ({name}) was not found"));
    for path in libraries::installed_hip() {
        let exists = path.is_file();
        match Library::open(path, OLDEST) {
            Ok(library) if !libraries::MAY_START_SEVERAL || sees_a_gpu(&library) => {
                return Ok(library);
            }
            Ok(library) => {
                blind.extend(libraries::loaded_hip());
                fallback = fallback.or(Ok(library));
            }
            Err(failure) if exists => fallback = fallback.or(Err(failure)),
            Err(_) => {}
        }
    }
    let fix = || format!("{}; {variable} can also name its file", gpus::system().install_hip());
    fallback.map_err(|reason| Error::unavailable(reason, fix()))
}

fn sees_a_gpu(library: &Library) -> bool {
    let mut count = 0;
    // SAFETY: these are the signatures in `hip_runtime_api.h`, and `count` outlives the call.
    unsafe {
        let init = library.function::<unsafe extern "C" fn(c_uint) -> Status>("hipInit");
        let get =
            library.function::<unsafe extern "C" fn(*mut c_int) -> Status>("hipGetDeviceCount");
        init.is_ok_and(|init| (init.call)(0) == SUCCESS)
            && get.is_ok_and(|get| (get.call)(&mut count) == SUCCESS)
            && count > 0
    }
}
