//! The shapes that `bench` times: those of its flags, or else some that suit the device.

use std::num::NonZeroUsize;
use std::time::Duration;

use super::fused::Fused;
use super::{Args, Pass};
use crate::cli::device;
use crate::cli::failure::{Failure, Result};
use crate::conformance::Shape;
use crate::{DType, Device, DeviceId, Stream};

/// Queries, keys, heads and key heads of one sequence: few queries, small grids and long sums.
const THIN: [[usize; 4]; 7] = [
    [1, 16_384, 32, 8],
    [4, 16_384, 32, 8],
    [1024, 1024, 8, 8],
    [1024, 1024, 8, 1],
    [1024, 1024, 32, 8],
    [128, 65_536, 4, 4],
    [65_536, 128, 4, 4],
];

impl Args {
    pub(super) fn shapes(&self, stream: &Stream, dtype: DType) -> Result<Vec<Shape>> {
        if self.thin {
            return Ok(self.thin_shapes(stream.device()));
        }
        let (batch, heads, longest) = match stream.device().info() {
            info if info.id == DeviceId::Cpu => (1, 8, 2048),
            info if device::is_simulated(&info) => (1, 2, 128),
            _ => (2, 16, 8192),
        };
        let batch = if self.variant.packed.is_some() { 1 } else { flag_or(self.batch, batch) };
        let (heads, kv_heads) = self.head_counts(heads, None)?;
        let shape = |queries, head_dim: &NonZeroUsize| {
            let (keys, head_dim) = (flag_or(self.kv_seq, queries), head_dim.get());
            Shape {
                batch,
                queries,
                keys,
                heads,
                kv_heads,
                head_dim,
                causal: self.variant.flags.causal,
            }
        };

        let mut lengths: Vec<_> = self.seq.iter().map(|length| length.get()).collect();
        if lengths.is_empty() {
            let widest = self.head_dim.iter().max().expect("the flag has a default");
            let fused = |length| Fused::new(stream, shape(length, widest), dtype, self);
            let length =
                affordable_length(longest, |length| fused(length)?.time(Pass::Forward, 1))?;
            lengths = vec![length / 4, length];
        }
        let at_length = |length| self.head_dim.iter().map(move |dim| shape(length, dim));
        Ok(lengths.into_iter().flat_map(at_length).collect())
    }

    fn thin_shapes(&self, device: &Device) -> Vec<Shape> {
        let shrink = if device::is_simulated(&device.info()) { [256, 8] } else { [1, 1] };
        let at_sizes = |[queries, keys, heads, kv_heads]: [usize; 4]| {
            self.head_dim.iter().map(move |dim| Shape {
                batch: 1,
                queries: queries.div_ceil(shrink[0]),
                keys: keys.div_ceil(shrink[0]),
                heads: heads.div_ceil(shrink[1]),
                kv_heads: kv_heads.div_ceil(shrink[1]),
                head_dim: dim.get(),
                causal: self.variant.flags.causal,
            })
        };
        THIN.into_iter().flat_map(at_sizes).collect()
    }

    /// By default, a long context of a common model.
    pub(super) fn decode_shapes(&self, device: &Device) -> Result<Vec<Shape>> {
        let (batch, heads, keys) = match device.info() {
            info if info.id == DeviceId::Cpu => (1, 32, 32_768),
            info if device::is_simulated(&info) => (1, 8, 128),
            _ => (8, 32, 32_768),
        };
        let grouped =
            if self.cache.latent { Some(1) } else { self.heads.is_none().then_some(heads / 4) };
        let (batch, (heads, kv_heads)) =
            (flag_or(self.batch, batch), self.head_counts(heads, grouped)?);
        let lengths: Vec<_> = match (self.kv_seq, &self.seq[..]) {
            (None, given @ [_, ..]) => given.iter().map(|length| length.get()).collect(),
            (given, _) => vec![flag_or(given, keys)],
        };
        if let Some(keys) = lengths.iter().find(|&&keys| keys < flag_or(self.cache.top_k, 0)) {
            let message = format!("--top-k is more than the {keys} keys; raise --kv-seq");
            return Err(Failure::Input(message));
        }
        let causal = self.variant.flags.causal;
        let shape =
            |keys, head_dim| Shape { batch, queries: 1, keys, heads, kv_heads, head_dim, causal };
        let at_length = |keys| self.head_dim.iter().map(move |dim| shape(keys, dim.get()));
        Ok(lengths.into_iter().flat_map(at_length).collect())
    }

    /// The query heads and the key heads, which are as many unless something says otherwise.
    fn head_counts(&self, heads: usize, kv_heads: Option<usize>) -> Result<(usize, usize)> {
        let heads = flag_or(self.heads, heads);
        let kv_heads = flag_or(self.kv_heads, kv_heads.unwrap_or(heads));
        if !heads.is_multiple_of(kv_heads) {
            let message = format!(
                "--kv-heads {kv_heads} does not divide the {heads} query heads; make --heads a multiple of it"
            );
            return Err(Failure::Input(message));
        }
        Ok((heads, kv_heads))
    }
}

fn flag_or(flag: Option<NonZeroUsize>, default: usize) -> usize {
    flag.map_or(default, NonZeroUsize::get)
}

/// The largest power of two up to `longest` at which a forward pass is still quick.
fn affordable_length(
    longest: usize,
    time: impl Fn(usize) -> crate::Result<Duration>,
) -> Result<usize> {
    /// Twice the length takes four times as long.
    const WORTH_DOUBLING: Duration = Duration::from_millis(100);
    let mut length = 128;
    while length < longest && time(length)? < WORTH_DOUBLING {
        length *= 2;
    }
    Ok(length)
}
