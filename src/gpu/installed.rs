//! The GPUs that Linux's drivers list, with or without a runtime.
//!
//! `build.rs` includes this file too, so it depends on nothing.

use std::fs;

const TOPOLOGY: &str = "/sys/class/kfd/kfd/topology/nodes";

/// Whether the driver has a GPU and this process, perhaps in a container, has been given it.
pub fn has_nvidia_gpu() -> bool {
    std::path::Path::new("/dev/nvidiactl").exists()
}

/// The architecture of each AMD GPU, as the HIP runtime would report it.
pub fn amd_archs() -> Vec<String> {
    let nodes = fs::read_dir(TOPOLOGY).into_iter().flatten().flatten();
    let posed = std::env::var("HSA_OVERRIDE_GFX_VERSION").ok().and_then(|text| overridden(&text));
    nodes
        .filter_map(|node| node_arch(&fs::read_to_string(node.path().join("properties")).ok()?))
        .map(|arch| posed.clone().unwrap_or(arch))
        .collect()
}

/// `gfx_target_version 90010` is gfx90a. CPU nodes have the version 0.
fn node_arch(properties: &str) -> Option<String> {
    let version = properties.lines().find_map(|line| line.strip_prefix("gfx_target_version"))?;
    let version: u32 = version.trim().parse().ok().filter(|&version| version != 0)?;
    Some(arch_name(version / 10000, version / 100 % 100, version % 100))
}

fn overridden(version: &str) -> Option<String> {
    let mut parts = version.split('.').map(|part| part.trim().parse().ok());
    Some(arch_name(parts.next()??, parts.next()??, parts.next()??))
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
        assert_eq!(overridden("11"), None);
    }
}
