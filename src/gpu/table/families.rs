//! The chips that have kernels.

use super::speeds::{self, Speeds};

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
/// PTX with Hopper's own instructions, which no other chip has.
pub const HOPPER_TARGET: &str = "sm_90a";

/// A family's matrix instructions for fp8.
#[derive(Debug, PartialEq, Eq)]
pub struct Fp8 {
    pub header: &'static str,
    /// The one encoding that they take.
    pub dtype: &'static str,
}

/// Chips that run the same kernels.
#[derive(Debug, PartialEq, Eq)]
pub struct Family {
    pub name: &'static str,
    /// The header in `hip/arch/`, without `.h`, and the one that takes its place for fp32.
    pub header: &'static str,
    pub fp32_header: &'static str,
    pub fp8: Option<Fp8>,
    /// Only with matrix instructions.
    pub speeds: Option<&'static Speeds>,
    pub vendor: Vendor,
    pub chips: &'static [&'static str],
    /// The target whose code runs on all the chips, if there are several.
    pub generic: Option<&'static str>,
    /// The first major version of clang that compiles the header and knows the chips' errata.
    pub oldest_clang: u32,
    /// Whether a machine without a GPU builds it unasked.
    pub is_default: bool,
    /// The chip that `scripts/test` simulates for it.
    pub test_chip: &'static str,
    /// Whether that gets only a sample of the tests, except in the full run.
    pub is_sampled: bool,
}

pub const FAMILIES: &[Family] = &[
    Family {
        name: "gfx803",
        header: "gfx803",
        fp32_header: "gfx803",
        fp8: None,
        speeds: None,
        vendor: Vendor::Amd,
        chips: &["gfx803"],
        generic: None,
        oldest_clang: 16,
        is_default: false,
        test_chip: "gfx803",
        is_sampled: true,
    },
    Family {
        name: "gfx900",
        header: "fma",
        fp32_header: "fma_fp32",
        fp8: None,
        speeds: None,
        vendor: Vendor::Amd,
        chips: &["gfx900", "gfx902", "gfx904", "gfx909", "gfx90c"],
        generic: Some("gfx9-generic"),
        oldest_clang: 16,
        is_default: false,
        test_chip: "gfx900",
        is_sampled: true,
    },
    Family {
        name: "gfx906",
        header: "dot2",
        fp32_header: "fma_fp32",
        fp8: None,
        speeds: None,
        vendor: Vendor::Amd,
        chips: &["gfx906"],
        generic: None,
        oldest_clang: 16,
        is_default: false,
        test_chip: "gfx906",
        is_sampled: true,
    },
    Family {
        name: "gfx908",
        header: "gfx908",
        fp32_header: "gfx908_fp32",
        fp8: None,
        speeds: Some(&speeds::GFX908),
        vendor: Vendor::Amd,
        chips: &["gfx908"],
        generic: None,
        oldest_clang: 19,
        is_default: false,
        test_chip: "gfx908",
        is_sampled: true,
    },
    Family {
        name: "gfx90a",
        header: "gfx90a",
        fp32_header: "gfx90a_fp32",
        fp8: None,
        speeds: Some(&speeds::GFX90A),
        vendor: Vendor::Amd,
        chips: &["gfx90a"],
        generic: None,
        oldest_clang: 16,
        is_default: true,
        test_chip: "gfx90a",
        is_sampled: false,
    },
    Family {
        name: "gfx942",
        header: "gfx942",
        fp32_header: "gfx942_fp32",
        fp8: Some(Fp8 { header: "gfx942_fp8", dtype: "fp8_e4m3fnuz" }),
        speeds: Some(&speeds::GFX942),
        vendor: Vendor::Amd,
        chips: &["gfx942"],
        generic: None,
        oldest_clang: 17,
        is_default: true,
        test_chip: "gfx942",
        is_sampled: true,
    },
    Family {
        name: "gfx950",
        header: "gfx950",
        fp32_header: "gfx942_fp32",
        fp8: Some(Fp8 { header: "gfx950_fp8", dtype: "fp8_e4m3" }),
        speeds: Some(&speeds::GFX950),
        vendor: Vendor::Amd,
        chips: &["gfx950"],
        generic: None,
        oldest_clang: 20,
        is_default: true,
        test_chip: "gfx950",
        is_sampled: false,
    },
    Family {
        name: "gfx101x",
        header: "fma",
        fp32_header: "fma_fp32",
        fp8: None,
        speeds: None,
        vendor: Vendor::Amd,
        chips: &["gfx1010", "gfx1011", "gfx1012", "gfx1013"],
        generic: Some("gfx10-1-generic"),
        oldest_clang: 19,
        is_default: false,
        test_chip: "gfx1010",
        is_sampled: true,
    },
    Family {
        name: "gfx103x",
        header: "dot2",
        fp32_header: "fma_fp32",
        fp8: None,
        speeds: None,
        vendor: Vendor::Amd,
        chips: &["gfx1030", "gfx1031", "gfx1032", "gfx1033", "gfx1034", "gfx1035", "gfx1036"],
        generic: Some("gfx10-3-generic"),
        oldest_clang: 16,
        is_default: false,
        test_chip: "gfx1036",
        is_sampled: true,
    },
    Family {
        name: "gfx11",
        header: "gfx11",
        fp32_header: "fma_fp32",
        fp8: None,
        speeds: Some(&speeds::GFX11),
        vendor: Vendor::Amd,
        // Not gfx117x: despite the name, its WMMA takes its operands as gfx12's does.
        chips: &[
            "gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153",
        ],
        generic: Some("gfx11-generic"),
        oldest_clang: 17,
        is_default: true,
        test_chip: "gfx1101",
        is_sampled: false,
    },
    Family {
        name: "gfx12",
        header: "gfx12",
        fp32_header: "fma_fp32",
        fp8: Some(Fp8 { header: "gfx12_fp8", dtype: "fp8_e4m3" }),
        speeds: Some(&speeds::GFX12),
        vendor: Vendor::Amd,
        chips: &["gfx1200", "gfx1201"],
        generic: Some("gfx12-generic"),
        oldest_clang: 20,
        is_default: false,
        test_chip: "gfx1201",
        is_sampled: true,
    },
    Family {
        name: "sm80",
        header: "sm80",
        fp32_header: "sm80_fp32",
        fp8: None,
        speeds: Some(&speeds::SM80),
        vendor: Vendor::Nvidia,
        chips: &[PTX_TARGET],
        generic: Some(PTX_TARGET),
        oldest_clang: 16,
        is_default: true,
        test_chip: "sm_80",
        is_sampled: true,
    },
];

/// Hopper is of the family `sm80`, and runs on its kernels alone if a build has no others. These
/// take the place of some of them.
pub const HOPPER: Family = Family {
    name: "sm90",
    header: "sm90",
    fp32_header: "sm80_fp32",
    fp8: None,
    speeds: Some(&speeds::SM90),
    vendor: Vendor::Nvidia,
    chips: &["sm_90"],
    generic: Some(HOPPER_TARGET),
    oldest_clang: 18,
    is_default: true,
    test_chip: "sm_90",
    is_sampled: true,
};

impl Family {
    /// The family of a chip or of a target.
    pub fn of(arch: &str) -> Option<&'static Self> {
        if arch == HOPPER_TARGET {
            return Some(&HOPPER);
        }
        let capability = arch.strip_prefix("sm_").and_then(|digits| digits.parse::<u32>().ok());
        let arch =
            if capability.is_some_and(|capability| capability >= 80) { PTX_TARGET } else { arch };
        FAMILIES.iter().find(|family| family.chips.contains(&arch) || family.generic == Some(arch))
    }

    /// What to compile when one of the family's chips is asked for. [`HOPPER_TARGET`] brings
    /// [`PTX_TARGET`] with it.
    pub fn target_for<'a>(&self, arch: &'a str) -> &'a str {
        match self.vendor {
            Vendor::Amd => arch,
            Vendor::Nvidia if *self == HOPPER || HOPPER.chips.contains(&arch) => HOPPER_TARGET,
            Vendor::Nvidia => PTX_TARGET,
        }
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
