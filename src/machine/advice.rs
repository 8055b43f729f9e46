//! What to tell the user of each system. Every build has all of it, since `doctor` also judges
//! other machines.

use std::io::ErrorKind;

pub const AMD_DRIVER: &str = "/dev/kfd";

/// The three ways in which AMD's GPUs are driven.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum System {
    #[default]
    Linux,
    /// Linux under Windows, whose own driver runs the GPU. It has no amdgpu module.
    Wsl,
    Windows,
}

/// Why there is no GPU, and what to do about it.
#[derive(Clone, Debug)]
pub struct Trouble {
    pub what: String,
    pub fix: &'static str,
}

impl System {
    pub fn name(self) -> &'static str {
        match self {
            Self::Linux => "Linux",
            Self::Wsl => "WSL",
            Self::Windows => "Windows",
        }
    }

    /// Whether HIP runs on ROCr, which reads the variables that start with `HSA_` and `ROCR_`.
    pub fn has_rocr(self) -> bool {
        self != Self::Windows
    }

    /// The program that lists AMD's GPUs.
    pub fn lister(self) -> &'static str {
        if self == Self::Windows { "hipInfo" } else { "rocminfo" }
    }

    /// The command that removes an environment variable.
    pub fn unset(self, name: &str) -> String {
        match self {
            Self::Windows => format!("`Remove-Item Env:{name}` (in cmd, `set {name}=`)"),
            _ => format!("`unset {name}`"),
        }
    }

    /// For a HIP runtime that is missing, or too old.
    pub fn install_hip(self) -> &'static str {
        match self {
            Self::Linux => "install ROCm 5.7 or later, or set ROCM_PATH to such a release",
            Self::Wsl => {
                "install ROCm by AMD's instructions for WSL, or set ROCM_PATH to such a release"
            }
            Self::Windows => {
                "install AMD's Adrenalin driver, which has the runtime, or AMD's HIP SDK 5.7 or \
                 later, or set HIP_PATH to such a release"
            }
        }
    }

    /// For a HIP runtime that loads, but sees fewer GPUs than there are.
    pub fn reach_amd_gpu(self) -> &'static str {
        match self {
            Self::Linux => {
                "let this user or container open /dev/dri/renderD*, and use a ROCm release and a \
                 driver that know the chip (see `dmesg | grep -i kfd`)"
            }
            Self::Wsl => {
                "check that AMD lists the GPU for WSL; update AMD's driver in Windows; in WSL 2 \
                 install ROCm by AMD's instructions for WSL, which from ROCm 7.2 on add librocdxg \
                 and HSA_ENABLE_DXG_DETECTION=1; and give a container --device /dev/dxg"
            }
            Self::Windows => {
                "update AMD's Adrenalin driver, and check that Device Manager shows the GPU \
                 without an error; HIP 7 can miss an RX 6000 or older card that HIP 6 sees, so \
                 for one of those install AMD's HIP SDK 6.4"
            }
        }
    }

    pub fn install_nvidia_driver(self) -> &'static str {
        match self {
            Self::Linux => "install NVIDIA's driver, or start the container with --gpus all",
            Self::Wsl => "install NVIDIA's driver in Windows, and none inside WSL",
            Self::Windows => "install NVIDIA's driver",
        }
    }

    /// For a failure of the runtime that says nothing more.
    pub fn inspect_driver(self) -> String {
        let log = match self {
            Self::Linux => "`dmesg`",
            Self::Wsl | Self::Windows => "the System log of Windows' Event Viewer",
        };
        format!(
            "look for the driver's errors in {log}, and check with `{}` or `nvidia-smi` that the \
             driver and the runtime belong together",
            self.lister()
        )
    }

    pub fn raise_thread_limits(self) -> &'static str {
        match self {
            Self::Windows => "free some memory",
            _ => "raise the limits on memory and processes (`ulimit -v`, `-d` and `-u`)",
        }
    }
}

pub fn no_gpu_in_wsl() -> Trouble {
    let what =
        "ROCm reaches no GPU under WSL, where GPUs come from Windows' driver through /dev/dxg";
    Trouble { what: what.into(), fix: System::Wsl.reach_amd_gpu() }
}

/// For a failure to open [`AMD_DRIVER`].
pub fn unopened_driver(kind: ErrorKind) -> Trouble {
    match kind {
        ErrorKind::NotFound => Trouble {
            what: format!("{AMD_DRIVER} is missing"),
            fix: "load the driver with `sudo modprobe amdgpu`, or start the container with \
                  --device /dev/kfd --device /dev/dri",
        },
        ErrorKind::PermissionDenied => Trouble {
            what: format!("this user may not open {AMD_DRIVER}"),
            fix: "run `sudo usermod -aG render,video $USER` and log in again; in a container, pass \
                  --group-add with the group of /dev/kfd; on a cluster, ask the scheduler for a GPU",
        },
        other => Trouble {
            what: format!("{AMD_DRIVER} does not open ({other})"),
            fix: "look for amdgpu errors in `dmesg`",
        },
    }
}
