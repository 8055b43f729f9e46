//! Which GPUs there are, which one is the default, and why there is none.

use std::cmp::Reverse;

use super::runtime::Runtime;
use super::runtime::library::named_library;
use super::table::Vendor;
use super::{catalog, chip, visibility};
use crate::machine::{Maker, gpus};
use crate::{DeviceId, DeviceInfo, Error, Result};

/// Every GPU. It is an error if the machine has some and the runtimes reach none.
pub(crate) fn list() -> Result<Vec<DeviceInfo>> {
    let (mut gpus, mut unreachable) = (Vec::new(), None);
    for vendor in [Vendor::Amd, Vendor::Nvidia] {
        match list_of(vendor) {
            Ok(found) => gpus.extend(found),
            Err(error) if named_library(vendor).is_some() => return Err(error),
            // One maker's integrated GPU without a runtime must not hide the other's card.
            Err(error) => unreachable = Some(error),
        }
    }
    unreachable.filter(|_| gpus.is_empty()).map_or(Ok(gpus), Err)
}

fn list_of(vendor: Vendor) -> Result<Vec<DeviceInfo>> {
    let expects_one = gpus::is_driven(vendor.into()) && !visibility::hides_all(vendor);
    match Runtime::get(vendor) {
        Ok(runtime) if runtime.device_count == 0 && expects_one => Err(sees_no_device(vendor)),
        Ok(runtime) => runtime.gpus(),
        Err(error) if expects_one || named_library(vendor).is_some() => Err(error),
        Err(_) => Ok(Vec::new()),
    }
}

/// The first in [`chip::rank`] of the GPUs with kernels.
pub(crate) fn best() -> Result<Option<DeviceId>> {
    let mut gpus = list()?;
    gpus.sort_by_key(|gpu| Reverse(chip::rank(&gpu.arch, chip::compute_units(gpu))));
    match gpus.iter().find(|gpu| catalog::for_gpu(gpu).is_ok()).or(gpus.first()) {
        Some(gpu) => catalog::for_gpu(gpu).map(|_| Some(gpu.id)),
        None => Ok(None),
    }
}

/// The vendor's runtime, if it has the GPU `index`.
pub(super) fn runtime_with(vendor: Vendor, index: u32) -> Result<&'static Runtime> {
    let runtime = Runtime::get(vendor)?;
    match runtime.device_count {
        0 => Err(sees_no_device(vendor)),
        count if index >= count => Err(Error::invalid(
            "device",
            format!("there is no {}", DeviceId::of(vendor, index)),
            format!("the last GPU is {}", DeviceId::of(vendor, count - 1)),
        )),
        _ => Ok(runtime),
    }
}

impl From<Vendor> for Maker {
    fn from(vendor: Vendor) -> Self {
        if vendor == Vendor::Amd { Self::Amd } else { Self::Nvidia }
    }
}

fn sees_no_device(vendor: Vendor) -> Error {
    match vendor {
        Vendor::Amd => gpus::check_driver(Maker::Amd).map_or_else(Error::of_trouble, |()| {
            let system = gpus::system();
            let filters = visibility::filters(vendor, system).join(", ");
            let fix = format!("check {filters}; {}", system.reach_amd_gpu());
            Error::unavailable("the HIP runtime sees no device", fix)
        }),
        Vendor::Nvidia => {
            let fix = "check CUDA_VISIBLE_DEVICES and `nvidia-smi`";
            Error::unavailable("the CUDA driver sees no device", fix)
        }
    }
}
