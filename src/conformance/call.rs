//! One attention call, forward and backward, and its answer in float64.

use std::fmt;

use ndarray::{Array1, Array2, Array3, Array4};

use super::cache::Filled;
use super::{Options, Placement, Quantity, Random, Shape, round};
use crate::reference::{Gradients, Output, Reference};
use crate::{DType, Device, Result, Stream, f16};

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
        Self::with_value_dim(dtype, shape, shape.head_dim, random)
    }

    /// As [`random`](Self::random), with another head dim for `v` and `dout`.
    pub fn with_value_dim(
        dtype: DType,
        shape: Shape,
        value_dim: usize,
        random: &mut Random,
    ) -> Self {
        let values = Shape { head_dim: value_dim, ..shape };
        let shapes = [shape.of_q(), shape.of_k(), values.of_k(), values.of_q()];
        let [q, k, v, dout] = shapes.map(|shape| random.normals(shape));
        Self { dtype, q, k, v, dout }
    }
}

/// The tensors that a call writes.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "the tensors are those of `Attention`")]
pub struct Results {
    pub out: Array4<f64>,
    pub lse: Array3<f64>,
    pub dq: Array4<f64>,
    pub dk: Array4<f64>,
    pub dv: Array4<f64>,
    pub dbias: Option<Array4<f64>>,
    pub dsinks: Option<Array1<f64>>,
    /// Of a call that has both passes. It is not judged itself, only through the gradients.
    pub state: Array4<f64>,
    /// Likewise, if the backward pass ran [in phases](Call::in_phases).
    pub row_terms: Option<Array4<f64>>,
    /// How many elements were written outside these tensors, or are wrong in a cache.
    pub strays: usize,
}

impl Results {
    pub(super) fn of(Output { out, lse }: Output, gradients: Gradients) -> Self {
        let Gradients { dq, dk, dv, dbias, dsinks } = gradients;
        Self { out, lse, dq, dk, dv, dbias, dsinks, ..Self::default() }
    }

    /// Whether all bits agree, those of NaNs aside, and as many elements have strayed.
    pub fn is_identical_to(&self, other: &Self) -> bool {
        self.strays == other.strays && self.elements().zip(other.elements()).all(has_same_bits)
    }

    /// The same for the results of the forward pass.
    pub(super) fn has_output_of(&self, other: &Self) -> bool {
        self.out.iter().zip(&other.out).chain(self.lse.iter().zip(&other.lse)).all(has_same_bits)
    }

    fn elements(&self) -> impl Iterator<Item = &f64> {
        Quantity::ALL.into_iter().filter_map(|x| x.of(self)).flatten().chain(&self.lse)
    }
}

fn has_same_bits((a, b): (&f64, &f64)) -> bool {
    a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan()
}

/// How much of the scores the five-product backward pass works on at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BandSize {
    /// What the plan picks.
    Planned,
    /// About as little as it can, so that small calls take many bands too.
    Smallest,
}

/// Inputs that their dtype holds exactly, and the options to run them with.
#[derive(Clone, Debug)]
pub struct Call {
    pub(super) shape: Shape,
    pub(super) inputs: Inputs,
    pub(super) scale: Option<f32>,
    pub(super) options: Options,
    pub(super) placements: [Placement; 4],
    /// The mask of the dropout. It is the CPU's, which every device must agree with.
    kept: Option<Array4<u8>>,
    /// What the mask and the block lists show together, if there are lists.
    visible: Option<Array4<u8>>,
    /// Of those of `q`, `k` and `v` that are stored as fp8: `(sequences, kv_heads)`.
    pub(super) descales: [Option<Array2<f64>>; 3],
    pub(super) filled: Option<Box<Filled>>,
    /// Of the keys, over which the forward pass runs apart.
    pub(super) parts: usize,
    pub(super) has_fp32_results: bool,
    pub(super) runs_in_phases: bool,
    is_forward_only: bool,
    pub(super) five_products: Option<BandSize>,
    /// On a GPU, unless the call has a cache. Left to the plan, calls as small as these would always
    /// be split, and so would not test what large ones run.
    pub(super) splits: usize,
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
        let (options, placements, descales) = Default::default();
        Self {
            shape,
            inputs,
            scale: None,
            options,
            placements,
            kept: None,
            visible: None,
            descales,
            filled: None,
            parts: 1,
            has_fp32_results: false,
            runs_in_phases: false,
            is_forward_only: false,
            five_products: None,
            splits: 1,
        }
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
            placement.repeat(tensor);
        }
        Self { placements, ..self }
    }

    /// Rounds the tensors of `options`, which must fit the inputs.
    pub fn with(mut self, mut options: Options) -> Result<Self> {
        options.round(self.inputs.dtype);
        (self.options, self.kept, self.visible) = (options, None, None);
        let shape = self.reference()?.score_shape();
        let Options { block_lists, mask, .. } = &self.options;
        self.visible = block_lists.as_ref().map(|pattern| pattern.as_mask(shape, mask.as_ref()));
        if let Some(dropout) = self.options.dropout_by_value() {
            let cpu = Stream::new(&Device::cpu())?;
            self.kept = dropout.mask(&cpu, shape)?.to_array(&cpu)?.into_dimensionality().ok();
        }
        Ok(self)
    }

    /// Asks for the results in fp32, which leaves out their last rounding. The limits stay the same.
    pub fn with_fp32_results(self) -> Self {
        Self { has_fp32_results: true, ..self }
    }

    /// Runs the backward pass as its two phases.
    pub fn in_phases(self) -> Self {
        Self { runs_in_phases: true, ..self }
    }

    /// Makes each kernel of a GPU share its stream among so many blocks, and the heads of a group
    /// among up to as many.
    pub fn in_splits(self, splits: usize) -> Self {
        Self { splits, ..self }
    }

    /// Runs only the forward pass, and saves no state.
    pub fn forward_only(self) -> Self {
        Self { is_forward_only: true, ..self }
    }

    /// The same call with the five-product backward pass, if the device has that for it. Any other
    /// call takes two phases on a GPU.
    pub fn with_five_products(&self, device: &Device, bands: BandSize) -> Option<Self> {
        let Options { softcap, alibi, bias, mask, dropout, .. } = &self.options;
        let is_plain = softcap.is_none()
            && alibi.is_none()
            && bias.is_none()
            && mask.is_none()
            && dropout.is_none();
        let has_kernels =
            device.gpu().is_some_and(|gpu| gpu.speeds.is_some()) && self.inputs.dtype.size() == 2;
        let has_groups_in_fp16 =
            self.inputs.dtype == DType::F16 && self.inputs.q.dim().2 != self.inputs.k.dim().2;
        (has_kernels
            && is_plain
            && !has_groups_in_fp16
            && !self.is_inference()
            && !self.runs_in_phases)
            .then(|| Self { five_products: Some(bands), ..self.clone() })
    }

    /// The dtype in which to ask for a result that is usually of `dtype`.
    pub(super) fn result_dtype(&self, dtype: DType) -> DType {
        if self.has_fp32_results { DType::F32 } else { dtype }
    }

    pub(super) fn is_inference(&self) -> bool {
        self.is_forward_only
            || self.filled.is_some()
            || self.inputs.dtype.is_fp8()
            || self.parts > 1
    }

    /// Merges the results over so many parts of the keys. No option may depend on their positions.
    pub(super) fn in_parts(mut self, parts: usize) -> Self {
        self.parts = parts;
        self
    }

    pub(super) fn has_its_dropout_mask_on(&self, stream: &Stream) -> Result<bool> {
        let Some((dropout, kept)) = self.options.dropout_by_value().zip(self.kept.as_ref()) else {
            return Ok(true);
        };
        Ok(dropout.mask(stream, kept.dim().into())?.to_array::<u8>(stream)?
            == kept.view().into_dyn())
    }

    /// The inputs, as rounded.
    pub fn inputs(&self) -> &Inputs {
        &self.inputs
    }

    /// The options, as rounded.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Runs both passes in float64.
    pub fn exact(&self) -> Result<Results> {
        let reference = self.reference()?;
        Ok(Results::of(reference.forward(), reference.backward(self.inputs.dout.view())?))
    }

    pub(super) fn reference(&self) -> Result<Reference<'_>> {
        let (Inputs { q, k, v, .. }, options) = (&self.inputs, &self.options);
        let mut reference = Reference::new(q.view(), k.view(), v.view())?
            .causal(self.shape.causal)
            .window(options.window[0], options.window[1])
            .alignment(options.alignment)
            .scale(self.exact_scale());
        if let Some([queries, keys]) = &options.packed {
            reference = reference.packed(queries, keys)?;
        }
        if let Some(lengths) = &options.used_queries {
            reference = reference.used_queries(lengths)?;
        }
        if let Some(lengths) = &options.used_keys {
            reference = reference.used_keys(lengths)?;
        }
        if let Some(cap) = options.softcap {
            reference = reference.softcap(cap.into())?;
        }
        if let Some(slopes) = &options.alibi {
            reference = reference.alibi(slopes.view())?;
        }
        if let Some(bias) = &options.bias {
            reference = reference.bias(bias.view())?;
        }
        if let Some(mask) = self.visible.as_ref().or(options.mask.as_ref()) {
            reference = reference.mask(mask.view())?;
        }
        if let Some(sinks) = &options.sinks {
            reference = reference.sinks(sinks.view())?;
        }
        if let Some(((probability, _), kept)) = options.dropout.zip(self.kept.as_ref()) {
            reference = reference.dropout(probability.into(), kept.view())?;
        }
        if let Some(dlse) = &options.dlse {
            reference = reference.dlse(dlse.view())?;
        }
        Ok(reference)
    }

    pub(super) fn exact_scale(&self) -> f64 {
        self.scale.map_or((self.shape.head_dim as f64).sqrt().recip(), f64::from)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shape, inputs, options, placements, .. } = self;
        let (dtype, value_dim, scale) = (inputs.dtype, inputs.v.dim().3, self.exact_scale());
        write!(f, "{dtype} {shape}, value dim {value_dim}, scale {scale}, placed {placements:?}")?;
        options.fmt(f)?;
        if self.splits > 1 {
            write!(f, ", in {} splits", self.splits)?;
        }
        self.five_products
            .map_or(Ok(()), |bands| write!(f, ", five products in {bands:?} bands"))?;
        self.filled.as_ref().map_or(Ok(()), |filled| write!(f, ", {:?}", filled.cache))
    }
}
