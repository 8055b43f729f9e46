//! The CPU backend.

use crate::problem::{Problem, Workspace};
use crate::{DeviceId, DeviceInfo, Error, Result};

pub(crate) fn info() -> DeviceInfo {
    let processors = rayon::current_num_threads();
    DeviceInfo { id: DeviceId::Cpu, name: "CPU".into(), arch: "none".into(), processors }
}

pub(crate) fn workspace_size(_problem: &Problem) -> Result<usize> {
    Err(Error::unsupported(DeviceId::Cpu, "it has no kernels yet", "use a GPU"))
}

/// # Safety
///
/// The tensors and a workspace of [`workspace_size`] bytes must be valid host memory.
pub(crate) unsafe fn run(problem: &Problem, _workspace: Workspace) -> Result<()> {
    workspace_size(problem).map(drop)
}
