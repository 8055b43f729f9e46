//! The kernels that a chip has.

use super::{Family, HOPPER, Vendor};

/// The dtypes that have plain kernels, and those that have general ones.
const PLAIN_DTYPES: [&str; 2] = ["fp16", "bf16"];
const GENERAL_DTYPES: [&str; 3] = ["fp16", "bf16", "fp32"];
/// A bucket is a head dim that kernels are compiled for. A call runs in the smallest bucket that
/// [holds](bucket_holds) both its head dims.
pub const HEAD_DIM_BUCKETS: &[usize] = &[32, 64, 128, MLA_BUCKET, 256, 512];
/// Those of the decode and fp8 kernels.
pub const INFERENCE_BUCKETS: &[usize] = &[64, 128, 256, 512];
/// DeepSeek's and its kin's. It has only plain kernels, and narrower values.
const MLA_BUCKET: usize = 192;
/// Those whose plain kernels [`HOPPER`] has too.
const HOPPER_BUCKETS: [usize; 2] = [64, 128];
/// Those whose plain kernels have a form for block lists. Other calls with lists take general kernels.
const SPARSE_BUCKETS: [usize; 2] = [64, 128];
/// No device takes a larger head dim, in any language.
pub const MAX_HEAD_DIM: usize = HEAD_DIM_BUCKETS[HEAD_DIM_BUCKETS.len() - 1];
/// The same for the keys of a latent cache, which are thus the widest rows of all.
pub const MAX_LATENT_DIM: usize = 576;

/// The head dim of V in a bucket's kernels.
pub const fn value_dim_of(bucket: usize) -> usize {
    if bucket == MLA_BUCKET { 128 } else { bucket }
}

pub const fn bucket_holds(bucket: usize, head_dim: usize, value_dim: usize) -> bool {
    head_dim <= bucket && value_dim <= value_dim_of(bucket)
}

/// A kernel that takes little time beside attention, and is the same for every dtype.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Utility {
    /// Copies between awkward layouts and the workspace.
    Copy,
    DropoutMask,
    SinkGradient,
    Merge,
    /// Writes new tokens into a cache.
    Append,
    /// Adds up the splits of a decode kernel.
    Combine,
    /// The same for the forward kernel, and for the backward ones.
    MergeSplits,
    SumSplits,
    /// Finds the tiles that are not hidden, with the kernels of [`RouteRole`].
    Routes,
}

impl Utility {
    const ALL: [Self; 9] = [
        Self::Copy,
        Self::DropoutMask,
        Self::SinkGradient,
        Self::Merge,
        Self::Append,
        Self::Combine,
        Self::MergeSplits,
        Self::SumSplits,
        Self::Routes,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Copy => "copy",
            Self::DropoutMask => "dropout_mask",
            Self::SinkGradient => "sink_gradient",
            Self::Merge => "merge",
            Self::Append => "append",
            Self::Combine => "combine",
            Self::MergeSplits => "merge_splits",
            Self::SumSplits => "sum_splits",
            Self::Routes => "routes",
        }
    }
}

/// The kernels of a unit, in their order. A unit may have only the first few.
#[derive(Clone, Copy)]
pub enum Role {
    Forward,
    QueryPhase,
    KeyValuePhase,
    BiasGradient,
}

/// The kernels of [`Unit::FiveProducts`], in their order.
#[derive(Clone, Copy)]
pub enum FiveProductRole {
    ForwardWithResidual,
    Prepare,
    BandDkv,
    BandDq,
    FirstKey,
}

/// The kernels of [`Unit::Decode`], in their order.
#[derive(Clone, Copy)]
pub enum DecodeRole {
    FourWaves,
    OneWave,
}

/// The kernels of [`Utility::Routes`], in their order.
#[derive(Clone, Copy)]
pub enum RouteRole {
    Survey,
    Count,
    Place,
    Write,
}

/// One run of the compiler, which gives one code object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    /// The attention kernels of one dtype and head-dim bucket. General ones also have the options
    /// that touch every score: softcap, ALiBi, bias, mask and dropout.
    Attention {
        dtype: &'static str,
        head_dim: usize,
        general: bool,
    },
    /// The five-product backward pass for plain calls, and the forward pass that it needs.
    FiveProducts {
        dtype: &'static str,
        head_dim: usize,
    },
    /// The plain kernels of two phases again, for calls with block lists.
    Sparse {
        dtype: &'static str,
        head_dim: usize,
    },
    /// The forward pass for few queries, and over a cache, which holds `dtype` or either fp8.
    Decode {
        dtype: &'static str,
        head_dim: usize,
        /// Whether it also has the kernel whose blocks are one wave. A whole tile must then fit that
        /// wave's registers.
        one_wave: bool,
    },
    /// The same over a latent cache, whole or by lists of slots.
    Latent {
        dtype: &'static str,
    },
    /// The forward pass on a family's own fp8.
    Fp8 {
        head_dim: usize,
    },
    Utility(Utility),
}

impl Unit {
    /// From the fastest to the most capable, so the first that can run a call is the one to take.
    pub fn of(family: &Family) -> impl Iterator<Item = Self> {
        let plain = PLAIN_DTYPES.into_iter().map(|dtype| (dtype, false));
        let kinds = plain.chain(GENERAL_DTYPES.map(|dtype| (dtype, true)));
        let buckets = |(dtype, general): (_, bool)| {
            let own = HEAD_DIM_BUCKETS.iter().filter(move |&&dim| !general || dim != MLA_BUCKET);
            own.map(move |&head_dim| Self::Attention { dtype, head_dim, general })
        };
        let decode = move |dtype| {
            let has_matrices = family.speeds.is_some() && PLAIN_DTYPES.contains(&dtype);
            let widest = if family.vendor == Vendor::Nvidia { 64 } else { 128 };
            INFERENCE_BUCKETS.iter().map(move |&head_dim| Self::Decode {
                dtype,
                head_dim,
                one_wave: has_matrices && head_dim <= widest,
            })
        };
        let fp8 = |_| INFERENCE_BUCKETS.iter().map(move |&head_dim| Self::Fp8 { head_dim });
        let five_products = |dtype| {
            HEAD_DIM_BUCKETS.iter().map(move |&head_dim| Self::FiveProducts { dtype, head_dim })
        };
        let sparse = |dtype| SPARSE_BUCKETS.map(|head_dim| Self::Sparse { dtype, head_dim });
        (kinds.flat_map(buckets))
            .chain(family.speeds.iter().flat_map(|_| PLAIN_DTYPES).flat_map(five_products))
            .chain(family.speeds.iter().flat_map(|_| PLAIN_DTYPES).flat_map(sparse))
            .chain(GENERAL_DTYPES.into_iter().flat_map(decode))
            .chain(GENERAL_DTYPES.map(|dtype| Self::Latent { dtype }))
            .chain(family.fp8.iter().flat_map(fp8))
            .chain(Utility::ALL.map(Self::Utility))
            .filter(move |unit| *family != HOPPER || unit.has_hopper_kernels())
    }

    fn has_hopper_kernels(self) -> bool {
        match self {
            Self::Attention { head_dim, general: false, .. }
            | Self::FiveProducts { head_dim, .. } => HOPPER_BUCKETS.contains(&head_dim),
            _ => false,
        }
    }

    pub fn name(self) -> String {
        match self {
            Self::Attention { dtype, head_dim, general } => {
                format!("{dtype}_d{head_dim}{}", if general { "_general" } else { "" })
            }
            Self::FiveProducts { dtype, head_dim } => format!("{dtype}_d{head_dim}_five_products"),
            Self::Sparse { dtype, head_dim } => format!("{dtype}_d{head_dim}_sparse"),
            Self::Decode { dtype, head_dim, .. } => format!("{dtype}_d{head_dim}_decode"),
            Self::Latent { dtype } => format!("{dtype}_d{MAX_HEAD_DIM}_latent"),
            Self::Fp8 { head_dim } => format!("fp8_d{head_dim}"),
            Self::Utility(utility) => utility.name().into(),
        }
    }

    /// The file in `hip/` to compile.
    pub fn source(self) -> String {
        match self {
            Self::Attention { .. } => "attention.hip".into(),
            Self::FiveProducts { .. } => "five_products.hip".into(),
            Self::Sparse { .. } => "sparse.hip".into(),
            Self::Decode { .. } => "decode.hip".into(),
            Self::Latent { .. } => "latent.hip".into(),
            Self::Fp8 { .. } => "forward_fp8.hip".into(),
            Self::Utility(utility) => format!("utility/{}.hip", utility.name()),
        }
    }

    /// The preprocessor flags that select this unit.
    pub fn defines(self, family: &Family) -> Vec<String> {
        let sizes = match self {
            Self::Attention { dtype, head_dim, .. }
            | Self::FiveProducts { dtype, head_dim }
            | Self::Sparse { dtype, head_dim }
            | Self::Decode { dtype, head_dim, .. } => Some((dtype, head_dim)),
            Self::Latent { dtype } => Some((dtype, MAX_HEAD_DIM)),
            Self::Fp8 { head_dim } => Some(("fp8", head_dim)),
            Self::Utility(_) => None,
        };
        let header = match (sizes, &family.fp8) {
            (Some(("fp32", _)), _) => family.fp32_header,
            (Some(("fp8", _)), Some(fp8)) => fp8.header,
            _ => family.header,
        };
        let mut defines = vec![format!("-DFLASH_FAMILY_HEADER=\"arch/{header}.h\"")];
        if let Some((dtype, head_dim)) = sizes {
            defines.push(format!("-DFLASH_DTYPE={dtype}"));
            defines.push(format!("-DFLASH_HEAD_DIM={head_dim}"));
            defines.push(format!("-DFLASH_VALUE_DIM={}", value_dim_of(head_dim)));
        }
        if self == Self::Utility(Utility::Combine) {
            defines.push(format!("-DFLASH_MAX_HEAD_DIM={MAX_HEAD_DIM}"));
        }
        if let Self::Attention { general, .. } = self {
            defines.push(format!("-DFLASH_GENERAL={}", u8::from(general)));
        }
        if let Self::Decode { one_wave, .. } = self {
            defines.push(format!("-DFLASH_ONE_WAVE={}", u8::from(one_wave)));
        }
        defines
    }

    /// Its kernels, by [`Role`], [`FiveProductRole`], [`DecodeRole`] or [`RouteRole`].
    pub fn symbols(self) -> Vec<String> {
        let prefixes: &[_] = match self {
            Self::Attention { general: false, .. } | Self::Sparse { .. } => {
                &["fwd_", "bwd_dq_", "bwd_dkv_"]
            }
            Self::Attention { general: true, .. } => &["fwd_", "bwd_dq_", "bwd_dkv_", "bwd_dbias_"],
            Self::FiveProducts { dtype, head_dim } => {
                let forward = format!("flash_fwd_{dtype}_d{head_dim}_residual");
                let backward = ["prepare", "dkv", "dq", "first_key"]
                    .map(|name| format!("flash_bwd5_{name}_{dtype}_d{head_dim}"));
                return [forward].into_iter().chain(backward).collect();
            }
            Self::Decode { one_wave: true, .. } => {
                return ["", "_one_wave"]
                    .map(|end| format!("flash_fwd_{}{end}", self.name()))
                    .into();
            }
            Self::Decode { .. } | Self::Latent { .. } | Self::Fp8 { .. } => &["fwd_"],
            Self::Utility(Utility::Routes) => {
                return ["survey", "count", "place", "write"]
                    .map(|x| format!("flash_routes_{x}"))
                    .into();
            }
            Self::Utility(_) => &[""],
        };
        prefixes.iter().map(|prefix| format!("flash_{prefix}{}", self.name())).collect()
    }
}
