//! The GPUs that Linux's drivers list, with or without a runtime.
//!
//! `build.rs` includes this file too, so it depends on nothing.

use std::collections::BTreeMap;
use std::{env, fs};

const TOPOLOGY: &str = "/sys/class/kfd/kfd/topology/nodes";

/// Makes the runtime take every GPU for another chip, or with `_N` appended, the node `N`.
pub const OVERRIDE: &str = "HSA_OVERRIDE_GFX_VERSION";

/// Whether the driver has a GPU and this process, perhaps in a container, has been given it.
pub fn has_nvidia_gpu() -> bool {
    std::path::Path::new("/dev/nvidiactl").exists()
}

/// The architecture of each AMD GPU, as the HIP runtime would report it.
pub fn amd_archs() -> Vec<String> {
    let posed = |node| {
        let version = env::var(format!("{OVERRIDE}_{node}")).or_else(|_| env::var(OVERRIDE));
        overridden(&version.ok()?)
    };
    amd_nodes().into_iter().map(|(node, arch)| posed(node).unwrap_or(arch)).collect()
}

/// The true architecture of each AMD GPU, by the driver's number for it.
pub fn amd_nodes() -> BTreeMap<u32, String> {
    let describe = |node: fs::DirEntry| {
        let arch = node_arch(&fs::read_to_string(node.path().join("properties")).ok()?)?;
        Some((node.file_name().to_str()?.parse().ok()?, arch))
    };
    fs::read_dir(TOPOLOGY).into_iter().flatten().flatten().filter_map(describe).collect()
}

/// `gfx_target_version 90010` is gfx90a. CPU nodes have the version 0.
fn node_arch(properties: &str) -> Option<String> {
    let version = properties.lines().find_map(|line| line.strip_prefix("gfx_target_version"))?;
    let version: u32 = version.trim().parse().ok().filter(|&version| version != 0)?;
    Some(arch_name(version / 10000, version / 100 % 100, version % 100))
}

/// The chip that a value of [`OVERRIDE`] names.
pub fn overridden(version: &str) -> Option<String> {
    let parts: Option<Vec<u32>> = version.split('.').map(|part| part.parse().ok()).collect();
    let [major, minor, stepping] = parts?.try_into().ok()?;
    Some(arch_name(major, minor, stepping))
}

fn arch_name(major: u32, minor: u32, stepping: u32) -> String {
    format!("gfx{major}{minor:x}{stepping:x}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_become_arch_names() {
        let node = |version| node_arch(&format!("simd_count 440\ngfx_target_version {version}\n"));
        assert_eq!(node(90010).as_deref(), Some("gfx90a"));
        assert_eq!(node(90500).as_deref(), Some("gfx950"));
        assert_eq!(node(110001).as_deref(), Some("gfx1101"));
        assert_eq!(node(0), None);
        assert_eq!(overridden("11.0.0").as_deref(), Some("gfx1100"));
        assert_eq!(["11", "11.0.0.0", "gfx1100", ""].map(overridden), [const { None }; 4]);
    }
}
