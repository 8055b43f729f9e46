//! What the system's drivers tell of the GPUs, with or without a runtime.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::machine::advice::{self, AMD_DRIVER};
use crate::machine::{Maker, System, Trouble, arch_override};

const TOPOLOGY: &str = "/sys/class/kfd/kfd/topology/nodes";
const NVIDIA_DRIVER: &str = "/dev/nvidiactl";

pub fn system() -> System {
    let kernel = read("/proc/sys/kernel/osrelease");
    if kernel.to_lowercase().contains("microsoft") { System::Wsl } else { System::Linux }
}

/// Whether the driver has a GPU and this process, perhaps in a container, has been given it.
pub fn is_driven(maker: Maker) -> bool {
    match maker {
        Maker::Amd => Path::new(AMD_DRIVER).exists() && !amd_nodes().is_empty(),
        Maker::Nvidia => Path::new(NVIDIA_DRIVER).exists(),
    }
}

/// Whether the machine has a display controller or an accelerator of this maker, driven or not.
pub fn is_on_the_bus(maker: Maker) -> bool {
    entries("/sys/bus/pci/devices").any(|device| {
        is_of(maker, &device)
            && matches!(read(device.join("class")).get(..4), Some("0x03" | "0x12"))
    })
}

/// Why the driver gives no GPU, for a runtime that sees none.
pub fn check_driver(maker: Maker) -> Result<(), Trouble> {
    match maker {
        Maker::Amd if system() == System::Wsl => Err(advice::no_gpu_in_wsl()),
        Maker::Amd => try_to_open(Path::new(AMD_DRIVER)),
        Maker::Nvidia if is_driven(maker) => Ok(()),
        Maker::Nvidia => Err(Trouble {
            what: format!("{NVIDIA_DRIVER} is missing"),
            fix: system().install_nvidia_driver(),
        }),
    }
}

/// Whether the system may reset an AMD GPU that is busy with one launch for seconds. Linux does when
/// that holds up a desktop, and so when a screen is connected to one.
pub fn watches_amd_gpus() -> bool {
    system() == System::Wsl || has_a_screen(Path::new("/sys/class/drm"))
}

fn has_a_screen(connectors: &Path) -> bool {
    entries(connectors).any(|connector| {
        is_of(Maker::Amd, &connector.join("device/device"))
            && read(connector.join("status")).trim() == "connected"
    })
}

fn is_of(maker: Maker, pci_device: &Path) -> bool {
    read(pci_device.join("vendor")).trim() == format!("{:#x}", maker as u16)
}

/// The true architecture of each AMD GPU, by the driver's number for it, if the driver tells.
pub fn amd_nodes() -> BTreeMap<u32, String> {
    let describe = |node: PathBuf| {
        let arch = node_arch(&read(node.join("properties")))?;
        Some((node.file_name()?.to_str()?.parse().ok()?, arch))
    };
    entries(TOPOLOGY).filter_map(describe).collect()
}

/// The architecture of each AMD GPU, as the HIP runtime would report it.
#[allow(dead_code, reason = "only the build uses it")]
pub fn amd_archs() -> Vec<String> {
    let posed = |node| {
        let variable = arch_override::VARIABLE;
        let version = env::var(format!("{variable}_{node}")).or_else(|_| env::var(variable));
        arch_override::chip(&version.ok()?)
    };
    amd_nodes().into_iter().map(|(node, arch)| posed(node).unwrap_or(arch)).collect()
}

fn try_to_open(driver: &Path) -> Result<(), Trouble> {
    let opened = fs::File::options().read(true).write(true).open(driver);
    opened.map(drop).map_err(|error| advice::unopened_driver(error.kind()))
}

/// `gfx_target_version 90010` is gfx90a. CPU nodes have the version 0.
fn node_arch(properties: &str) -> Option<String> {
    let version = properties.lines().find_map(|line| line.strip_prefix("gfx_target_version"))?;
    let version: u32 = version.trim().parse().ok().filter(|&version| version != 0)?;
    arch_override::chip(&format!("{}.{}.{}", version / 10000, version / 100 % 100, version % 100))
}

/// Empty if there is no such file.
fn read(file: impl AsRef<Path>) -> String {
    fs::read_to_string(file).unwrap_or_default()
}

fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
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
    }

    #[test]
    fn only_a_screen_on_a_gpu_of_amds_counts() {
        let folder = tempfile::tempdir().unwrap();
        for (name, vendor, status, expected) in [
            ("card0-VGA-1", "0x1a03", "connected", false),
            ("card1-DP-1", "0x1002", "disconnected", false),
            ("card1-DP-2", "0x1002", "connected", true),
        ] {
            let connector = folder.path().join(name);
            fs::create_dir_all(connector.join("device/device")).unwrap();
            fs::write(connector.join("device/device/vendor"), format!("{vendor}\n")).unwrap();
            fs::write(connector.join("status"), format!("{status}\n")).unwrap();
            assert_eq!(has_a_screen(folder.path()), expected, "{name}");
        }
    }

    #[test]
    fn a_missing_driver_has_its_own_fix() {
        let folder = tempfile::tempdir().unwrap();
        let Trouble { what, fix } = try_to_open(&folder.path().join("kfd")).unwrap_err();
        assert!(what.contains("is missing") && fix.contains("--device /dev/kfd"), "{what}; {fix}");
    }
}
