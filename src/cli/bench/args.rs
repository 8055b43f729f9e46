//! The flags of `bench`, and what they ask for.

use std::num::NonZeroUsize;

use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::Pass;
use super::variant::Variant;
use crate::cli::device::DeviceFlag;
use crate::cli::failure::{Failure, Result};
use crate::cli::options::BackwardFlag;
use crate::conformance::{FLOAT_DTYPES, FP8_DTYPES};
use crate::problem::{GRANULE, scaled_fp8};
use crate::{BackwardAlgorithm, DType, Device, Workload};

const AFTER_HELP: &str = "\
Flags that take a LIST take values with commas between them; every combination is run.

Examples:
  flash-attn-hip bench
  flash-attn-hip bench --seq 1024,4096 --head-dim 128 --dtype bf16 --causal
  flash-attn-hip bench --seq 4096 --packed 8 --window 256,0 --softcap 30
  flash-attn-hip bench --device cpu --seq 8192 --head-dim 128 --sparse 0.1
  flash-attn-hip bench --pass decode --kv-seq 8192 --page-size 16 --cache-dtype fp8_e4m3
  flash-attn-hip bench --device cpu --latent --kv-seq 131072 --top-k 2048 --dtype bf16
  flash-attn-hip bench --device cpu --threads 4 --pass forward --no-baseline --no-error --json";

/// Measure time, TFLOP/s, memory and error beside unfused attention, and decoding in GB/s
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// Sequences in a call [default: 1 on the CPU; on a GPU 2, or 8 in decoding]
    #[arg(long, value_name = "N")]
    pub(super) batch: Option<NonZeroUsize>,

    /// Queries in a sequence; in decoding, keys [default: two lengths that suit the device]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub(super) seq: Vec<NonZeroUsize>,

    /// Keys in a sequence [default: --seq; in decoding without it, 32768]
    #[arg(long, value_name = "N")]
    pub(super) kv_seq: Option<NonZeroUsize>,

    /// Query heads [default: 8 on the CPU, 16 on a GPU, 32 in decoding]
    #[arg(long, value_name = "N")]
    pub(super) heads: Option<NonZeroUsize>,

    /// Key and value heads [default: as many as query heads; in decoding without --heads, 8]
    #[arg(long, value_name = "N")]
    pub(super) kv_heads: Option<NonZeroUsize>,

    /// Time shapes that easily leave a GPU idle: few queries, small grids and long sums
    #[arg(long, conflicts_with_all = ["batch", "seq", "kv_seq", "heads", "kv_heads", "packed"])]
    pub(super) thin: bool,

    /// Head dims
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "64,128")]
    #[arg(default_value_if("latent", "true", "576"))]
    pub(super) head_dim: Vec<NonZeroUsize>,

    /// Dtypes; fp8 has only the forward pass [default: fp16,bf16,fp32]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    #[arg(value_parser = dtype_parser(FLOAT_DTYPES.into_iter().chain(FP8_DTYPES).collect()))]
    dtype: Vec<DType>,

    /// Passes [default: all that the dtypes and the variant have]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pass: Vec<PassFlag>,

    /// On a GPU, time this backward pass [default: the one that is estimated to be faster]
    #[arg(long, value_name = "NAME")]
    backward: Option<BackwardFlag>,

    /// CPU threads, for the device `cpu` and for the baseline [default: one per processor]
    #[arg(long, value_name = "N")]
    pub(super) threads: Option<NonZeroUsize>,

    /// Do not time unfused attention
    #[arg(long)]
    pub(super) no_baseline: bool,

    /// Do not compare the results with float64 attention
    #[arg(long)]
    pub(super) no_error: bool,

    #[command(flatten)]
    pub(super) device: DeviceFlag,

    #[command(flatten, next_help_heading = "Variants")]
    pub(super) variant: Variant,

    #[command(flatten, next_help_heading = "Decoding")]
    pub(super) cache: CacheFlags,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum PassFlag {
    Forward,
    Backward,
    /// One token for each sequence, appended to a cache
    Decode,
}

#[derive(clap::Args)]
pub struct CacheFlags {
    /// Keep the cache in shuffled pages of N slots, a multiple of 16
    #[arg(long, value_name = "N")]
    pub page_size: Option<NonZeroUsize>,

    /// Keep the cache in fp8 [default: in the dtype of q]
    #[arg(long, value_name = "DTYPE", value_parser = dtype_parser(FP8_DTYPES.into()))]
    pub cache_dtype: Option<DType>,

    /// Decode from a latent cache (MLA): one key head of 576, whose first 512 are the values
    #[arg(long, conflicts_with_all = ["pass", "head_dim", "value_dim", "kv_heads", "thin"])]
    pub latent: bool,

    /// Attend to K random slots of the latent cache
    #[arg(long, value_name = "K", requires = "latent")]
    pub top_k: Option<NonZeroUsize>,
}

impl Args {
    /// Refuses flags that would do nothing, or that would fail only after other rows are timed.
    pub(super) fn check(&self) -> Result<()> {
        if self.variant.bias_gradient && !self.has(PassFlag::Backward) {
            let message = "--bias-gradient does nothing without the backward pass; drop it";
            return Err(Failure::Input(message.into()));
        }
        if self.backward.is_some() && !self.has(PassFlag::Backward) {
            let message = "--backward does nothing without the backward pass; drop it";
            return Err(Failure::Input(message.into()));
        }
        let CacheFlags { page_size, cache_dtype, .. } = self.cache;
        if (page_size.is_some() || cache_dtype.is_some()) && !self.has(PassFlag::Decode) {
            let message =
                "--page-size and --cache-dtype do nothing without the decode pass; drop them";
            return Err(Failure::Input(message.into()));
        }
        if self.thin && self.has(PassFlag::Decode) {
            let message = "--thin has no shapes for the decode pass; drop one of the two";
            return Err(Failure::Input(message.into()));
        }
        if self.has(PassFlag::Decode) && !self.variant.can_decode() {
            let message =
                "decoding has no --packed, --bias, --mask, --sparse or --dropout; drop them";
            return Err(Failure::Input(message.into()));
        }
        if let Some(size) = page_size.filter(|size| !size.get().is_multiple_of(GRANULE)) {
            let message =
                format!("--page-size {size} does not fit the kernels; use a multiple of {GRANULE}");
            return Err(Failure::Input(message));
        }
        if self.passes().is_empty() && self.kv_seq.is_some() && !self.seq.is_empty() {
            let message = "--seq does nothing beside --kv-seq in decoding; drop one";
            return Err(Failure::Input(message.into()));
        }
        self.variant.flags.check(self.variant.alibi)
    }

    pub(super) fn has(&self, flag: PassFlag) -> bool {
        let is_fp8 = self.dtype.iter().any(|dtype| dtype.is_fp8());
        match flag {
            _ if self.cache.latent => flag == PassFlag::Decode,
            _ if !self.pass.is_empty() => self.pass.contains(&flag),
            PassFlag::Forward => true,
            PassFlag::Backward => !is_fp8,
            PassFlag::Decode => !is_fp8 && !self.thin && self.variant.can_decode(),
        }
    }

    pub(super) fn value_dim(&self, head_dim: usize) -> usize {
        if self.cache.latent { scaled_fp8::VALUE_DIM } else { self.variant.value_dim(head_dim) }
    }

    pub(super) fn algorithm(&self) -> BackwardAlgorithm {
        BackwardFlag::algorithm(self.backward)
    }

    pub(super) fn passes(&self) -> Vec<Pass> {
        let all = [(PassFlag::Forward, Pass::Forward), (PassFlag::Backward, Pass::Backward)];
        all.into_iter().filter_map(|(flag, pass)| self.has(flag).then_some(pass)).collect()
    }

    /// Unfused attention has no variants, and does not decode.
    pub(super) fn has_baseline(&self) -> bool {
        !self.no_baseline && self.variant.is_plain() && !self.passes().is_empty()
    }

    /// The reference would need the whole mask of dropout, which also makes the heads differ.
    pub(super) fn has_error(&self) -> bool {
        !self.no_error && self.variant.flags.dropout.is_none()
    }

    /// At least one dtype, each supported at every head dim.
    pub(super) fn dtypes(&self, device: &Device) -> Result<Vec<DType>> {
        let supports = |&dtype: &DType| {
            let workload = |dim| {
                let workload = Workload::new(dtype, dim).value_dim(self.value_dim(dim));
                let workload =
                    if self.variant.has_lists() { workload.block_sparse() } else { workload };
                let cache = self.cache.cache_dtype.unwrap_or(dtype);
                if self.cache.latent { workload.latent(cache) } else { workload }
            };
            self.head_dim.iter().try_for_each(|dim| device.supports(workload(dim.get())))
        };
        let mut dtypes = self.dtype.clone();
        if dtypes.is_empty() {
            dtypes.extend(FLOAT_DTYPES.iter().filter(|dtype| supports(dtype).is_ok()));
            dtypes.retain(|&dtype| {
                dtype != DType::F32 || self.algorithm() != BackwardAlgorithm::FiveProducts
            });
        }
        let required = if dtypes.is_empty() { &FLOAT_DTYPES[..] } else { &dtypes };
        required.iter().try_for_each(supports)?;
        Ok(dtypes)
    }
}

fn dtype_parser(dtypes: Vec<DType>) -> impl TypedValueParser<Value = DType> {
    PossibleValuesParser::new(dtypes.iter().map(|dtype| dtype.name())).map(move |name| {
        *dtypes.iter().find(|dtype| dtype.name() == name).expect("it is a possible value")
    })
}
