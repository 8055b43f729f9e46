//! How long one launch may run.
//!
//! Windows resets a GPU that has been busy with one piece of work for two seconds, and Linux can do
//! the same to a GPU that draws a desktop.

use std::env;

use super::chip;
use super::runtime::Runtime;
use crate::machine::gpus;
use crate::{DeviceId, DeviceInfo, Error, Result};

pub const VARIABLE: &str = "FLASH_ATTN_HIP_LAUNCH_MS";
const DEFAULT_SECONDS: f64 = 0.5;

/// In seconds, or `None` without a limit.
pub fn launch_limit(runtime: &Runtime, gpu: &DeviceInfo) -> Result<Option<f64>> {
    if let Some(setting) = env::var_os(VARIABLE).filter(|setting| !setting.is_empty()) {
        let setting = setting.to_string_lossy();
        let milliseconds = setting.trim().parse::<f64>().ok().filter(|&number| number >= 0.0);
        let milliseconds = milliseconds.ok_or_else(|| {
            let fix = "set it to a number of milliseconds, such as 500, or to 0 for no limit";
            Error::invalid(VARIABLE, format!("it is {setting:?}"), fix)
        })?;
        return Ok((milliseconds > 0.0).then_some(milliseconds / 1e3));
    }
    let is_watched = match gpu.id {
        DeviceId::Cuda(index) => runtime.reports_a_watchdog(index)?,
        // HIP always reports that there is none.
        _ => !chip::is_cdna(&gpu.arch) && gpus::watches_amd_gpus(),
    };
    Ok(is_watched.then_some(DEFAULT_SECONDS))
}
