//! What Windows and `hipInfo` tell of the GPUs.

use std::collections::BTreeMap;
use std::process::Command;
use std::ptr::{null, null_mut};

use windows_sys::Win32::Devices::DeviceAndDriverInstallation::{
    DIGCF_PRESENT, GUID_DEVCLASS_DISPLAY, MAX_DEVICE_ID_LEN, SP_DEVINFO_DATA,
    SetupDiDestroyDeviceInfoList, SetupDiEnumDeviceInfo, SetupDiGetClassDevsW,
    SetupDiGetDeviceInstanceIdW,
};

use super::libraries::hip_folders;
use crate::machine::{Maker, System, Trouble};

pub fn system() -> System {
    System::Windows
}

/// Windows gives every process every GPU.
pub fn is_driven(maker: Maker) -> bool {
    is_on_the_bus(maker)
}

pub fn is_on_the_bus(maker: Maker) -> bool {
    let start = format!(r"PCI\VEN_{:04X}&", maker as u16);
    display_adapters().iter().any(|id| id.starts_with(&start))
}

pub fn check_driver(maker: Maker) -> Result<(), Trouble> {
    let (name, fix) = match maker {
        Maker::Amd => ("AMD", "install AMD's Adrenalin driver, and look in Device Manager"),
        Maker::Nvidia => ("NVIDIA", System::Windows.install_nvidia_driver()),
    };
    let what = format!("Windows lists no display adapter of {name}");
    if is_driven(maker) { Ok(()) } else { Err(Trouble { what, fix }) }
}

pub fn watches_amd_gpus() -> bool {
    true
}

/// Only the HIP runtime knows a GPU's architecture.
pub fn amd_nodes() -> BTreeMap<u32, String> {
    BTreeMap::new()
}

/// From the first `hipInfo` that lists a GPU. Being a process of its own, it cannot take the build
/// down with a broken runtime. The driver alone does not install it.
#[allow(dead_code, reason = "only the build uses it")]
pub fn amd_archs() -> Vec<String> {
    let installed = hip_folders().into_iter().map(|folder| folder.join("hipInfo.exe"));
    let outputs = installed.chain(["hipInfo".into()]).flat_map(|path| Command::new(path).output());
    let mut lists = outputs.map(|output| archs_in(&String::from_utf8_lossy(&output.stdout)));
    lists.find(|archs| !archs.is_empty()).unwrap_or_default()
}

fn archs_in(hip_info: &str) -> Vec<String> {
    let values = hip_info.lines().filter_map(|line| line.strip_prefix("gcnArchName:"));
    values.filter_map(|value| Some(value.split(':').next()?.trim().into())).collect()
}

/// Their instance IDs, such as `PCI\VEN_1002&DEV_731F&...`.
fn display_adapters() -> Vec<String> {
    // SAFETY: the class outlives the call. If that fails, the calls below refuse what it returns.
    let list =
        unsafe { SetupDiGetClassDevsW(&GUID_DEVCLASS_DISPLAY, null(), null_mut(), DIGCF_PRESENT) };
    let id_of = |index| {
        let size = size_of::<SP_DEVINFO_DATA>() as u32;
        let mut device = SP_DEVINFO_DATA { cbSize: size, ..Default::default() };
        let mut id = [0; MAX_DEVICE_ID_LEN as usize];
        // SAFETY: the list is alive, and each call is told the size of what it writes.
        let exists = unsafe {
            SetupDiEnumDeviceInfo(list, index, &mut device) != 0
                && SetupDiGetDeviceInstanceIdW(
                    list,
                    &device,
                    id.as_mut_ptr(),
                    MAX_DEVICE_ID_LEN,
                    null_mut(),
                ) != 0
        };
        exists.then(|| String::from_utf16_lossy(&id).to_uppercase())
    };
    let ids = (0..).map_while(id_of).collect();
    // SAFETY: nothing uses the list any more.
    unsafe { SetupDiDestroyDeviceInfoList(list) };
    ids
}
