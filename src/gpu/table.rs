//! The kernel table: which kernels exist, and for which chips.
//!
//! `build.rs` and the simulator include this file too, so it depends on nothing.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Amd,
    Nvidia,
}

impl Vendor {
    /// Of the files that hold its kernels.
    pub fn extension(self) -> &'static str {
        match self {
            Self::Amd => "co",
            Self::Nvidia => "ptx",
        }
    }
}

/// NVIDIA's driver compiles PTX for this chip into code for any later one.
pub const PTX_TARGET: &str = "sm_80";

/// Chips that share a header in `hip/arch/`.
#[derive(Debug, PartialEq, Eq)]
pub struct Family {
    /// The header's name, without `.h`.
    pub name: &'static str,
    pub vendor: Vendor,
    pub chips: &'static [&'static str],
    /// The target whose code runs on all the chips, if there are several.
    pub generic: Option<&'static str>,
    /// The first major version of clang that compiles the header.
    pub oldest_clang: u32,
}

pub const FAMILIES: &[Family] = &[
    Family {
        name: "gfx90a",
        vendor: Vendor::Amd,
        chips: &["gfx90a"],
        generic: None,
        oldest_clang: 16,
    },
    Family {
        name: "gfx950",
        vendor: Vendor::Amd,
        chips: &["gfx950"],
        generic: None,
        oldest_clang: 20,
    },
    Family {
        name: "gfx11",
        vendor: Vendor::Amd,
        chips: &[
            "gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153",
        ],
        generic: Some("gfx11-generic"),
        oldest_clang: 16,
    },
    Family {
        name: "sm80",
        vendor: Vendor::Nvidia,
        chips: &[PTX_TARGET],
        generic: Some(PTX_TARGET),
        oldest_clang: 16,
    },
];

impl Family {
    /// The family of a chip or of a generic target.
    pub fn of(arch: &str) -> Option<&'static Self> {
        let capability = arch.strip_prefix("sm_").and_then(|digits| digits.parse::<u32>().ok());
        let arch =
            if capability.is_some_and(|capability| capability >= 80) { PTX_TARGET } else { arch };
        FAMILIES.iter().find(|family| family.chips.contains(&arch) || family.generic == Some(arch))
    }

    /// What to compile when one of the family's chips is asked for.
    pub fn target_for<'a>(&self, arch: &'a str) -> &'a str {
        if self.vendor == Vendor::Nvidia { PTX_TARGET } else { arch }
    }

    /// The one target that covers the family.
    pub fn widest_target(&self) -> &'static str {
        self.generic.unwrap_or(self.chips[0])
    }
}

/// `gfx90a` from `gfx90a:sramecc+:xnack-`. Kernels are built to run under any such features.
pub fn without_features(arch: &str) -> &str {
    arch.split_once(':').map_or(arch, |(name, _)| name)
}

/// Whether `arch` is one of AMD's generic targets, which exist only as version 6 code objects.
pub fn is_generic(arch: &str) -> bool {
    arch.ends_with("-generic")
}

/// Every supported chip, for messages.
pub fn supported_chips() -> String {
    let chips: Vec<_> = FAMILIES.iter().flat_map(|family| family.chips).copied().collect();
    chips.join(", ").replace(PTX_TARGET, "sm_80 and later")
}

pub const DTYPES: [&str; 2] = ["fp16", "bf16"];
/// A call runs in the smallest bucket that holds its head dim.
pub const HEAD_DIM_BUCKETS: [usize; 4] = [32, 64, 128, 256];

/// The kernel that copies between awkward layouts and the workspace.
pub const COPY_KERNEL: &str = "flash_copy";

/// One run of the compiler, which gives one code object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    /// The three attention kernels of one dtype and head-dim bucket.
    Attention {
        dtype: &'static str,
        head_dim: usize,
    },
    Copy,
}

impl Unit {
    pub fn all() -> impl Iterator<Item = Self> {
        let buckets = |dtype| HEAD_DIM_BUCKETS.map(|head_dim| Self::Attention { dtype, head_dim });
        DTYPES.into_iter().flat_map(buckets).chain([Self::Copy])
    }

    pub fn name(self) -> String {
        match self {
            Self::Attention { dtype, head_dim } => format!("{dtype}_d{head_dim}"),
            Self::Copy => "copy".into(),
        }
    }

    /// The file in `hip/` to compile.
    pub fn source(self) -> &'static str {
        match self {
            Self::Attention { .. } => "attention.hip",
            Self::Copy => "copy.hip",
        }
    }

    /// The preprocessor flags that select this unit.
    pub fn defines(self, family: &Family) -> Vec<String> {
        let mut defines = vec![format!("-DFLASH_FAMILY_HEADER=\"arch/{}.h\"", family.name)];
        if let Self::Attention { dtype, head_dim } = self {
            defines.push(format!("-DFLASH_DTYPE={dtype}"));
            defines.push(format!("-DFLASH_HEAD_DIM={head_dim}"));
        }
        defines
    }

    /// Its kernels: for attention, the forward pass, the dQ phase and the dK/dV phase.
    pub fn symbols(self) -> Vec<String> {
        match self {
            Self::Attention { .. } => ["fwd", "bwd_dq", "bwd_dkv"]
                .map(|pass| format!("flash_{pass}_{}", self.name()))
                .into(),
            Self::Copy => vec![COPY_KERNEL.into()],
        }
    }
}
