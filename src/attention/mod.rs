//! The attention call: inputs and options, checked and handed to a backend.

mod algorithm;
mod block_lists;
mod cache;
mod cache_checks;
mod checker;
mod descales;
mod dispatch;
mod dropout;
mod latent;
mod merge;
mod operands;
mod options;
mod passes;
mod sequences;
mod validate;

pub use block_lists::BlockLists;
pub use cache::{Append, CacheLayout, Rotary};
pub use dispatch::Plan;
pub use dropout::Dropout;
pub use merge::{Partial, merge};
pub use options::Alignment;
pub use passes::{Backward, Forward, KeyValuePhase, Pass, QueryPhase, Saved};

use crate::problem::state;
use crate::tensor::Edition;
use crate::{DType, Result, Stream, Tensor, TensorView, TensorViewMut};
use options::Options;

/// `softmax(scale · q·kᵀ) · v`: the inputs and options that both passes share.
///
/// `q` is `(batch, queries, heads, dim)`; `k` is `(batch, keys, kv_heads, dim)`, where `kv_heads`
/// divides `heads`; `v` is like `k`, but may have another head dim. All three have one dtype, and
/// any strides. The options work in any combination, except with a [cache](Self::cached) or fp8.
///
/// Inputs in fp8 have only the forward pass, on the chips that [`supports`](crate::Device::supports)
/// names. Its output is bf16 or fp32, and its softmax weights are rounded to fp8, which leaves an
/// error of up to 3.5%. It takes no softcap, ALiBi, bias, mask or dropout.
///
/// [`forward`](Self::forward) and [`backward`](Self::backward) allocate their results;
/// [`run`](Self::run) writes into the caller's tensors.
#[derive(Clone, Debug)]
#[must_use]
pub struct Attention<'a> {
    q: TensorView<'a>,
    k: TensorView<'a>,
    v: TensorView<'a>,
    options: Options<'a>,
}

/// The results of [`Attention::forward`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Output {
    /// The attention output, like `q` but with the head dim of `v`.
    pub out: Tensor,
    /// See [`Forward::lse`].
    pub lse: Tensor,
    /// See [`Forward::state`].
    pub state: Tensor,
    /// If the backward pass will use one, and the edition of `out` that it belongs to.
    residual: Option<(Tensor, Edition)>,
}

/// The results of [`Attention::backward`], each with the shape and dtype of its input.
#[derive(Debug)]
#[non_exhaustive]
pub struct Gradients {
    /// The gradient of `q`.
    pub dq: Tensor,
    /// The gradient of `k`.
    pub dk: Tensor,
    /// The gradient of `v`.
    pub dv: Tensor,
    /// The gradient of a bias that was given by [`Attention::learned_bias`].
    pub dbias: Option<Tensor>,
    /// The gradient of the sinks, if there are any.
    pub dsinks: Option<Tensor>,
}

impl<'a> Attention<'a> {
    /// Attention without a mask, scaled by `1 / sqrt(dim)`.
    pub fn new(
        q: impl Into<TensorView<'a>>,
        k: impl Into<TensorView<'a>>,
        v: impl Into<TensorView<'a>>,
    ) -> Self {
        Self { q: q.into(), k: k.into(), v: v.into(), options: Options::default() }
    }

    /// Runs the forward pass into new tensors, and saves all that the backward pass can use.
    pub fn forward(&self, stream: &Stream) -> Result<Output> {
        self.forward_saving(stream, true)
    }

    /// The same without a [residual](Forward::residual), for a call that wants no gradients.
    pub fn forward_only(&self, stream: &Stream) -> Result<Output> {
        self.forward_saving(stream, false)
    }

    fn forward_saving(&self, stream: &Stream, wants_gradients: bool) -> Result<Output> {
        let mut output = self.allocate_output(stream, false)?;
        let shape = if wants_gradients { self.residual_shape(stream)? } else { None };
        let mut residual =
            shape.map(|shape| Tensor::allocate(stream, DType::U8, &shape)).transpose()?;
        let pass = residual.iter_mut().fold(output.as_pass(), Forward::residual);
        self.plan(stream, pass, |plan| plan.run_in_streams_workspace())??;
        output.residual = residual.map(|residual| (residual, output.out.edition()));
        Ok(output)
    }

    /// Runs the backward pass into new tensors. `dout` is the gradient of `output.out`.
    pub fn backward<'b>(
        &self,
        stream: &Stream,
        output: &'b Output,
        dout: impl Into<TensorView<'b>>,
    ) -> Result<Gradients> {
        self.backward_from(stream, output.saved(dout.into()))
    }

    /// As [`backward`](Self::backward), from any saved tensors, such as with [`Saved::dlse`].
    pub fn backward_from(&self, stream: &Stream, saved: Saved) -> Result<Gradients> {
        self.check_inputs(stream, false)?;
        let like = |input: &TensorView| Tensor::allocate(stream, input.dtype, input.shape());
        let (mut dq, mut dk, mut dv) = (like(&self.q)?, like(&self.k)?, like(&self.v)?);
        let Options { bias, bias_is_learned, sinks, .. } = &self.options;
        let mut dbias = bias.as_ref().filter(|_| *bias_is_learned).map(like).transpose()?;
        let mut dsinks = sinks.as_ref().map(like).transpose()?;

        let mut pass = Backward::new(saved, &mut dq, &mut dk, &mut dv);
        if let Some(dbias) = &mut dbias {
            pass = pass.dbias(dbias);
        }
        if let Some(dsinks) = &mut dsinks {
            pass = pass.dsinks(dsinks);
        }
        self.plan(stream, pass, |plan| plan.run_in_streams_workspace())??;
        Ok(Gradients { dq, dk, dv, dbias, dsinks })
    }

    /// Runs a pass into the caller's tensors, with the stream's own workspace. A raw stream has none,
    /// so there a small call cannot split its sums to fill the GPU.
    pub fn run(&self, stream: &Stream, pass: impl Pass) -> Result<()> {
        self.plan(stream, pass, |plan| plan.run())?
    }

    /// Runs a pass with the caller's workspace: a dense tensor of any dtype and contents, of at
    /// least [`workspace_size`](Self::workspace_size) bytes. If a smaller one lacks only the room for
    /// a GPU's splits, the call runs without those.
    pub fn run_with_workspace<'w>(
        &self,
        stream: &Stream,
        pass: impl Pass,
        workspace: impl Into<TensorViewMut<'w>>,
    ) -> Result<()> {
        self.plan(stream, pass, |plan| plan.run_with_workspace(workspace.into()))?
    }

    /// The bytes of workspace that `pass` needs. They are linear in the sequence lengths, but for a
    /// part that [has a limit](Self::workspace_limit).
    ///
    /// They depend on the shapes, the strides and the alignment of the tensors, and on the CPU on
    /// the number of threads and the lengths of the sequences.
    pub fn workspace_size(&self, stream: &Stream, pass: &impl Pass) -> Result<usize> {
        Ok(Plan::new(&self.check(stream, pass)?)?.workspace_size())
    }

    /// Checks and plans a pass once, and hands the plan to `then`, which can allocate a workspace
    /// for it and run it.
    #[doc(hidden)]
    pub fn plan<T>(
        &self,
        stream: &Stream,
        pass: impl Pass,
        then: impl FnOnce(Plan) -> T,
    ) -> Result<T> {
        Ok(then(Plan::new(&self.check(stream, &pass)?)?))
    }

    fn allocate_output(&self, stream: &Stream, appends: bool) -> Result<Output> {
        let shape @ [batch, queries, heads, _] = self.check_inputs(stream, appends)?.out_shape;
        Ok(Output {
            out: Tensor::allocate(stream, self.q.dtype.of_output(), &shape)?,
            lse: Tensor::allocate(stream, DType::F32, &[batch, heads, queries])?,
            state: Tensor::allocate(stream, DType::F32, &[batch, heads, queries, state::LEN])?,
            residual: None,
        })
    }
}

impl Output {
    /// What the backward pass reads of this, with the gradient of `out`. That includes the
    /// [residual](Forward::residual), unless `out` may have changed since the forward pass.
    pub fn saved<'a>(&'a self, dout: impl Into<TensorView<'a>>) -> Saved<'a> {
        let saved = Saved::new(&self.out, &self.state, dout);
        match &self.residual {
            Some((residual, edition)) if *edition == self.out.edition() => saved.residual(residual),
            _ => saved,
        }
    }

    fn as_pass(&mut self) -> Forward<'_> {
        Forward::new(&mut self.out).lse(&mut self.lse).state(&mut self.state)
    }
}
