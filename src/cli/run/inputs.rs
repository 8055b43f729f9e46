//! The tensors that `run` reads, and the call that they describe.

use crate::cli::failure::{Failure, Result};
use crate::cli::tensor_file::{Kind, TensorFile};
use crate::{Attention, Device, Forward, Output, Saved, Stream, Tensor};

pub const NAMES: [&str; 13] = [
    "q",
    "k",
    "v",
    "dout",
    "dlse",
    "bias",
    "mask",
    "alibi_slopes",
    "sinks",
    "cu_seqlens_q",
    "cu_seqlens_k",
    "used_queries",
    "used_keys",
];

/// Each of these means nothing without the other.
const NEEDS: [(&str, &str); 3] =
    [("dlse", "dout"), ("cu_seqlens_q", "cu_seqlens_k"), ("cu_seqlens_k", "cu_seqlens_q")];

pub struct Inputs {
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dout: Option<Tensor>,
    dlse: Option<Tensor>,
    bias: Option<Tensor>,
    mask: Option<Tensor>,
    alibi_slopes: Option<Tensor>,
    sinks: Option<Tensor>,
    cu_seqlens: Option<(Tensor, Tensor)>,
    used_queries: Option<Tensor>,
    used_keys: Option<Tensor>,
}

impl Inputs {
    pub fn load(file: &TensorFile, stream: &Stream) -> Result<Self> {
        if let Some((name, other)) = NEEDS.iter().find(|(a, b)| file.has(a) && !file.has(b)) {
            let message = format!("there is a `{name}` but no `{other}`; add that, or remove both");
            return Err(Failure::Input(message));
        }
        let required = |name| file.load(name, Kind::Float, stream);
        let optional =
            |name, kind| file.has(name).then(|| file.load(name, kind, stream)).transpose();
        let indices = |name| optional(name, Kind::Index);
        Ok(Self {
            q: required("q")?,
            k: required("k")?,
            v: required("v")?,
            dout: optional("dout", Kind::Float)?,
            dlse: optional("dlse", Kind::Float)?,
            bias: optional("bias", Kind::Float)?,
            mask: optional("mask", Kind::Mask)?,
            alibi_slopes: optional("alibi_slopes", Kind::Float)?,
            sinks: optional("sinks", Kind::Float)?,
            cu_seqlens: indices("cu_seqlens_q")?.zip(indices("cu_seqlens_k")?),
            used_queries: indices("used_queries")?,
            used_keys: indices("used_keys")?,
        })
    }

    /// A GPU clamps wrong indices where the CPU refuses them, so this has the CPU check the call.
    pub fn check_indices(&self, file: &TensorFile) -> Result<()> {
        let has_indices =
            self.cu_seqlens.is_some() || self.used_queries.is_some() || self.used_keys.is_some();
        let cpu = Device::cpu();
        // Other shapes are refused by the call itself.
        let (&[batch, queries, heads, _], &[.., value_dim]) = (self.q.shape(), self.v.shape())
        else {
            return Ok(());
        };
        if has_indices && self.q.device() != cpu.id() {
            let stream = Stream::new(&cpu)?;
            let mut out =
                Tensor::zeros(&stream, self.q.dtype(), &[batch, queries, heads, value_dim])?;
            Self::load(file, &stream)?
                .attention()
                .workspace_size(&stream, &Forward::new(&mut out))?;
        }
        Ok(())
    }

    pub fn attention(&self) -> Attention<'_> {
        let mut attention = Attention::new(&self.q, &self.k, &self.v);
        if let Some((queries, keys)) = &self.cu_seqlens {
            attention = attention.packed(queries, keys);
        }
        let attention = self.bias.iter().fold(attention, Attention::learned_bias);
        let attention = self.mask.iter().fold(attention, Attention::mask);
        let attention = self.alibi_slopes.iter().fold(attention, Attention::alibi);
        let attention = self.sinks.iter().fold(attention, Attention::sinks);
        let attention = self.used_queries.iter().fold(attention, Attention::used_queries);
        self.used_keys.iter().fold(attention, Attention::used_keys)
    }

    /// What the backward pass reads, if it is asked for.
    pub fn saved<'a>(&'a self, output: &'a Output) -> Option<Saved<'a>> {
        let saved = output.saved(self.dout.as_ref()?);
        Some(self.dlse.iter().fold(saved, Saved::dlse))
    }

    /// `(sequences, heads, queries, keys)` of a call that has passed its checks.
    pub fn score_shape(&self, stream: &Stream) -> Result<[usize; 4]> {
        let (q, k) = (self.q.shape(), self.k.shape());
        let Some((queries, keys)) = &self.cu_seqlens else { return Ok([q[0], q[2], q[1], k[1]]) };
        let longest = |starts: &Tensor| -> Result<usize> {
            let starts: Vec<i32> = starts.to_array(stream)?.into_iter().collect();
            Ok(starts.windows(2).map(|pair| (pair[1] - pair[0]) as usize).max().unwrap_or(0))
        };
        Ok([queries.shape()[0] - 1, q[2], longest(queries)?, longest(keys)?])
    }
}
