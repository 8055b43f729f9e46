//! One attention call, forward and backward, on a device and in float64.

use std::fmt;

use ndarray::{Array3, Array4, Ix4, s};

use super::placement::Placed;
use super::{Placement, Random, Shape, round};
use crate::reference::Reference;
use crate::{Attention, Backward, DType, Forward, Result, Saved, Stream, f16};

/// The tensors that a call reads.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the tensors are those of `Attention`")]
pub struct Inputs {
    pub dtype: DType,
    pub q: Array4<f64>,
    pub k: Array4<f64>,
    pub v: Array4<f64>,
    pub dout: Array4<f64>,
}

impl Inputs {
    /// Standard normal numbers.
    pub fn random(dtype: DType, shape: Shape, random: &mut Random) -> Self {
        let shapes = [shape.of_q(), shape.of_k(), shape.of_k(), shape.of_q()];
        let [q, k, v, dout] = shapes.map(|shape| random.normals(shape));
        Self { dtype, q, k, v, dout }
    }
}

/// The tensors that a call writes.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the tensors are those of `Attention`")]
pub struct Results {
    pub out: Array4<f64>,
    pub lse: Array3<f64>,
    pub dq: Array4<f64>,
    pub dk: Array4<f64>,
    pub dv: Array4<f64>,
    /// How many elements were written outside these tensors.
    pub strays: usize,
}

impl Results {
    /// Whether all bits agree, those of NaNs aside.
    pub fn is_identical_to(&self, other: &Self) -> bool {
        let same = |(a, b): (&f64, &f64)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
        self.elements().zip(other.elements()).all(same)
    }

    fn elements(&self) -> impl Iterator<Item = &f64> {
        [&self.out, &self.dq, &self.dk, &self.dv].into_iter().flatten().chain(&self.lse)
    }
}

/// Inputs that their dtype holds exactly, and the options to run them with.
#[derive(Clone, Debug)]
pub struct Call {
    pub(super) shape: Shape,
    pub(super) inputs: Inputs,
    scale: Option<f32>,
    placements: [Placement; 4],
}

impl Call {
    /// Rounds `inputs`, which must have this `shape`.
    pub fn new(shape: Shape, mut inputs: Inputs) -> Self {
        let Inputs { dtype, q, k, v, dout } = &mut inputs;
        dout.mapv_inplace(|x| round(*dtype, x));
        // The contract lets a device take subnormal fp16 elements of these three for zero.
        let least = if *dtype == DType::F16 { f16::MIN_POSITIVE.into() } else { 0.0 };
        for tensor in [q, k, v] {
            tensor.mapv_inplace(|x| if x.abs() < least { 0.0 } else { round(*dtype, x) });
        }
        Self { shape, inputs, scale: None, placements: [Placement::Contiguous; 4] }
    }

    /// Replaces the default scale, unless `scale` is `None`.
    pub fn scale(self, scale: Option<f32>) -> Self {
        Self { scale, ..self }
    }

    /// Places `q`, `k`, `v` and `dout`. A gradient is placed like its input, and the results of the
    /// forward pass like `dout`.
    pub fn placed(mut self, placements: [Placement; 4]) -> Self {
        let Inputs { q, k, v, dout, .. } = &mut self.inputs;
        for (tensor, placement) in [q, k, v, dout].into_iter().zip(placements) {
            if placement == Placement::Broadcast {
                let first_head = tensor.slice(s![..1, .., ..1, ..]).to_owned();
                tensor.assign(&first_head);
            }
        }
        Self { placements, ..self }
    }

    /// The inputs, as rounded.
    pub fn inputs(&self) -> &Inputs {
        &self.inputs
    }

    /// Runs both passes on a device.
    pub fn run(&self, stream: &Stream) -> Result<Results> {
        let Inputs { dtype, q, k, v, dout } = &self.inputs;
        let [like_q, like_k, like_v, like_dout] = self.placements;
        let input =
            |placement, values: &Array4<_>| Placed::input(stream, *dtype, placement, values);
        let (q, k, v) = (input(like_q, q)?, input(like_k, k)?, input(like_v, v)?);
        let dout = input(like_dout, dout)?;

        let Shape { batch, heads, queries, causal, .. } = self.shape;
        let result = |placement, shape: [_; 4]| Placed::result(stream, *dtype, placement, &shape);
        let per_query = |shape: &[usize]| Placed::result(stream, DType::F32, like_dout, shape);
        let mut out = result(like_dout, self.shape.of_q())?;
        let mut lse = per_query(&[batch, heads, queries])?;
        let mut state = per_query(&[batch, heads, queries, 2])?;
        let mut dq = result(like_q, self.shape.of_q())?;
        let mut dk = result(like_k, self.shape.of_k())?;
        let mut dv = result(like_v, self.shape.of_k())?;

        let mut attention = Attention::new(q.view()?, k.view()?, v.view()?).causal(causal);
        if let Some(scale) = self.scale {
            attention = attention.scale(scale);
        }
        let forward = Forward::new(out.view_mut()?).lse(lse.view_mut()?).state(state.view_mut()?);
        attention.run(stream, forward)?;
        let saved = Saved::new(out.view()?, state.view()?, dout.view()?);
        let backward = Backward::new(saved, dq.view_mut()?, dk.view_mut()?, dv.view_mut()?);
        attention.run(stream, backward)?;

        let mut strays = 0;
        state.read::<Ix4>(stream, &mut strays)?;
        Ok(Results {
            out: out.read(stream, &mut strays)?,
            lse: lse.read(stream, &mut strays)?,
            dq: dq.read(stream, &mut strays)?,
            dk: dk.read(stream, &mut strays)?,
            dv: dv.read(stream, &mut strays)?,
            strays,
        })
    }

    /// Runs both passes in float64.
    pub fn exact(&self) -> Result<Results> {
        let reference = self.reference()?;
        let (output, gradients) =
            (reference.forward(), reference.backward(self.inputs.dout.view())?);
        let (dq, dk, dv) = (gradients.dq, gradients.dk, gradients.dv);
        Ok(Results { out: output.out, lse: output.lse, dq, dk, dv, strays: 0 })
    }

    pub(super) fn reference(&self) -> Result<Reference<'_>> {
        let Inputs { q, k, v, .. } = &self.inputs;
        let reference = Reference::new(q.view(), k.view(), v.view())?;
        Ok(reference.causal(self.shape.causal).scale(self.exact_scale()))
    }

    pub(super) fn exact_scale(&self) -> f64 {
        self.scale.map_or((self.shape.head_dim as f64).sqrt().recip(), f64::from)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shape, inputs, placements, .. } = self;
        write!(f, "{} {shape}, scale {}, placed {placements:?}", inputs.dtype, self.exact_scale())
    }
}
