//! The `--device` flag, and how reports name a device.

use serde_json::{Value, json};

use crate::cli::failure::{Failure, Result};
use crate::{Device, DeviceId, DeviceInfo, Stream};

#[derive(clap::Args)]
pub struct DeviceFlag {
    /// `cpu`, `hip:N` or `cuda:N` [default: the best usable GPU, or the CPU if there is no GPU]
    #[arg(long)]
    device: Option<DeviceId>,
}

impl DeviceFlag {
    pub fn open(&self) -> Result<Stream> {
        let device = match self.device {
            Some(id) => Device::open(id)?,
            None => Device::best().map_err(|error| {
                Failure::System(format!("{error}\nTo use the CPU instead, pass `--device cpu`."))
            })?,
        };
        Ok(Stream::new(&device)?)
    }
}

pub fn is_simulated(device: &DeviceInfo) -> bool {
    device.name.contains("simulated")
}

pub fn describe(device: &DeviceInfo) -> String {
    let DeviceInfo { id, name, arch, processors, .. } = device;
    let unit = if *id == DeviceId::Cpu { "thread" } else { "multiprocessor" };
    let plural = if *processors == 1 { "" } else { "s" };
    format!("{id} ({name}, {arch}, {processors} {unit}{plural})")
}

pub fn to_json(device: &DeviceInfo) -> Value {
    json!({
        "id": device.id.to_string(),
        "name": device.name,
        "arch": device.arch,
        "processors": device.processors,
        "simulated": is_simulated(device),
    })
}
