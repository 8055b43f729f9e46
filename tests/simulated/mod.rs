//! For tests that need the simulator itself, not just any GPU.

use flash_attn_hip::Device;

use crate::common;

/// The simulated GPU of this architecture. If there is none, that counts as a skip.
pub fn gpu(arch: &str) -> Option<Device> {
    let found =
        common::gpus().into_iter().find(|gpu| gpu.info().name == format!("simulated {arch}"));
    if found.is_none() {
        common::skip(&format!("on simulated {arch}: run it with `scripts/sim {arch}`"));
    }
    found
}
