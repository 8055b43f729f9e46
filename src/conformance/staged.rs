//! A call's tensors on a device, and the run of both passes on them.

use ndarray::{Array, Array1, ArrayRef, Dimension, SliceArg, s};

use super::placement::Placed;
use super::{BandSize, Call, Inputs, Placement, Results};
use crate::reference::Head;
use crate::{
    Attention, Backward, BackwardAlgorithm, BlockLists, DType, DeviceId, Dropout, Forward,
    KeyValuePhase, Pass, QueryPhase, Result, Saved, Stream, Tensor,
};

/// The tensors that a call reads, on a device. Whatever no sequence uses is NaN.
pub struct Staged<'a> {
    call: &'a Call,
    q: Placed,
    k: Placed,
    v: Placed,
    dout: Placed,
    dlse: Option<Placed>,
    alibi: Option<Placed>,
    bias: Option<Placed>,
    mask: Option<Placed>,
    /// The offsets and the indices, and then any mask indices and bit masks.
    block_lists: Vec<Placed>,
    sinks: Option<Placed>,
    cu_seqlens: [Option<Placed>; 2],
    used_queries: Option<Placed>,
    used_keys: Option<Placed>,
    seed: Option<Tensor>,
    descales: [Option<Placed>; 3],
}

impl Call {
    /// Copies the tensors to a device.
    pub fn stage(&self, stream: &Stream) -> Result<Staged<'_>> {
        let (Inputs { dtype, q, k, v, dout }, options) = (&self.inputs, &self.options);
        let heads: Vec<_> = self.reference()?.heads().collect();
        let [like_q, like_k, like_v, like_dout] = self.placements;
        let rows = |placement, values, rows: fn(&Head) -> _| {
            let values = nan_outside(values, placement, heads.iter().map(rows));
            Placed::input(stream, *dtype, placement, &values)
        };
        let (per_score, small) = (options.placement, options.placement.without_repeats());
        let indices = |indices: &Vec<i32>| {
            let indices: Array1<_> = indices.iter().copied().map(f64::from).collect();
            Placed::input(stream, DType::I32, small, &indices)
        };
        let starts = |side: usize| options.packed.as_ref().map(|starts| indices(&starts[side]));
        let dlse = options.dlse.as_ref().map(|dlse| {
            let dlse = nan_outside(dlse, small, heads.iter().map(Head::per_query));
            Placed::input(stream, DType::F32, small, &dlse)
        });
        let bias = options.bias.as_ref().map(|bias| {
            let used = heads.iter().map(|head| head.scores_in(bias.shape()));
            let bias = nan_outside(bias, per_score, used);
            Placed::input(stream, options.bias_dtype(*dtype), per_score, &bias)
        });
        let mask = options.mask.as_ref().map(|mask| mask.mapv(f64::from));
        let mask = mask.map(|mask| Placed::input(stream, DType::U8, per_score, &mask));
        let alibi = options.alibi.as_ref().map(|x| Placed::input(stream, DType::F32, small, x));
        let sinks = options.sinks.as_ref().map(|x| Placed::input(stream, DType::F32, small, x));
        let mut block_lists = Vec::new();
        if let Some(lists) = options.block_lists.as_ref().map(|pattern| pattern.lists(k.dim().1)) {
            block_lists.push(Placed::input(stream, DType::I32, small, &lists.offsets)?);
            block_lists.push(Placed::input(stream, DType::I32, small, &lists.indices)?);
            if let Some((mask_indices, bit_masks)) = &lists.partial {
                block_lists.push(Placed::input(stream, DType::I32, small, mask_indices)?);
                block_lists.push(Placed::input(stream, DType::U8, small, bit_masks)?);
            }
        }
        let seed = options.dropout.filter(|_| options.seed_is_in_tensor);
        let descale = |n: usize| {
            self.descales[n]
                .as_ref()
                .map(|x| Placed::input(stream, DType::F32, small, x))
                .transpose()
        };
        // A cache has lengths of its own.
        let used_keys = options.used_keys.as_ref().filter(|_| self.filled.is_none());
        Ok(Staged {
            call: self,
            q: rows(like_q, q, Head::query_rows)?,
            k: rows(like_k, k, Head::key_rows)?,
            v: rows(like_v, v, Head::key_rows)?,
            dout: rows(like_dout, dout, Head::query_rows)?,
            dlse: dlse.transpose()?,
            alibi: alibi.transpose()?,
            bias: bias.transpose()?,
            mask: mask.transpose()?,
            block_lists,
            sinks: sinks.transpose()?,
            cu_seqlens: [starts(0).transpose()?, starts(1).transpose()?],
            used_queries: options.used_queries.as_ref().map(indices).transpose()?,
            used_keys: used_keys.map(indices).transpose()?,
            seed: seed.map(|(_, seed)| Tensor::from_array(stream, &[seed])).transpose()?,
            descales: [descale(0)?, descale(1)?, descale(2)?],
        })
    }

    /// Runs the passes that it has on a device.
    pub fn run(&self, stream: &Stream) -> Result<Results> {
        if self.is_inference() {
            return self.infer(stream);
        }
        let staged = self.stage(stream)?;
        staged.run(stream, &staged.attention()?)
    }
}

impl Staged<'_> {
    /// The call, with all its options.
    pub fn attention(&self) -> Result<Attention<'_>> {
        self.with_options(Attention::new(self.q.view()?, self.k.view()?, self.v.view()?))
    }

    pub(super) fn with_options<'a>(&'a self, attention: Attention<'a>) -> Result<Attention<'a>> {
        let Call { shape, scale, options, .. } = self.call;
        let mut attention = attention
            .causal(shape.causal)
            .window(options.window[0], options.window[1])
            .alignment(options.alignment);
        if self.call.filled.is_none() {
            attention = attention.splits(self.call.splits);
        }
        if let Some(scale) = *scale {
            attention = attention.scale(scale);
        }
        if let Some(cap) = options.softcap {
            attention = attention.softcap(cap);
        }
        if let [Some(queries), Some(keys)] = &self.cu_seqlens {
            attention = attention.packed(queries.view()?, keys.view()?);
        }
        if let (Some(pattern), [offsets, indices, partial @ ..]) =
            (&options.block_lists, &self.block_lists[..])
        {
            let mut lists = BlockLists::new(pattern.block_size, offsets.view()?, indices.view()?);
            if let [mask_indices, bit_masks] = partial {
                lists = lists.partial(mask_indices.view()?, bit_masks.view()?);
            }
            attention = attention.block_lists(lists);
        }
        if let Some((probability, seed)) = options.dropout {
            attention = attention.dropout(match &self.seed {
                Some(tensor) => Dropout::with_seed_in(probability, tensor),
                None => Dropout::new(probability, seed),
            });
        }
        for (tensor, option) in [
            (&self.alibi, Attention::alibi as fn(_, _) -> _),
            (&self.bias, Attention::bias),
            (&self.mask, Attention::mask),
            (&self.sinks, Attention::sinks),
            (&self.used_queries, Attention::used_queries),
            (&self.used_keys, Attention::used_keys),
            (&self.descales[0], Attention::q_descale),
            (&self.descales[1], Attention::k_descale),
            (&self.descales[2], Attention::v_descale),
        ] {
            if let Some(tensor) = tensor {
                attention = option(attention, tensor.view()?);
            }
        }
        Ok(attention)
    }

    fn with_algorithm<'a>(&self, stream: &Stream, attention: Attention<'a>) -> Attention<'a> {
        let five_products = attention.clone().backward_algorithm(BackwardAlgorithm::FiveProducts);
        // An empty call has no residual, and takes two phases.
        let runs = |attention: &Attention| matches!(attention.residual_shape(stream), Ok(Some(_)));
        match self.call.five_products.filter(|_| runs(&five_products)) {
            None => attention,
            Some(BandSize::Planned) => five_products,
            Some(BandSize::Smallest) => {
                let limited =
                    |log2_bytes: u32| five_products.clone().workspace_limit(1 << log2_bytes);
                (0..usize::BITS).map(limited).find(runs).expect("it runs without a limit")
            }
        }
    }

    /// Runs both passes of [`attention`](Self::attention), in which the caller may have replaced
    /// options.
    pub fn run(&self, stream: &Stream, attention: &Attention) -> Result<Results> {
        let Call { inputs, options, placements, .. } = self.call;
        let [like_q, like_k, like_v, like_dout] = *placements;
        let (batch, queries, heads, _) = inputs.q.dim();
        let dtype = self.call.result_dtype(inputs.dtype);
        let result = |placement, shape| Placed::result(stream, dtype, placement, shape);
        let per_query = |shape: &[usize]| Placed::result(stream, DType::F32, like_dout, shape);
        let mut out = result(like_dout, inputs.dout.shape())?;
        let mut lse = per_query(&[batch, heads, queries])?;
        let mut state = per_query(&[batch, heads, queries, 2])?;
        let mut dq = result(like_q, inputs.q.shape())?;
        let mut dk = result(like_k, inputs.k.shape())?;
        let mut dv = result(like_v, inputs.v.shape())?;
        let gradient = |dtype, shape| Placed::result(stream, dtype, options.placement, shape);
        let dbias_dtype = self.call.result_dtype(options.bias_dtype(inputs.dtype));
        let mut dbias =
            options.bias.as_ref().map(|x| gradient(dbias_dtype, x.shape())).transpose()?;
        let mut dsinks =
            options.sinks.as_ref().map(|x| gradient(DType::F32, x.shape())).transpose()?;
        let row_terms = self.call.runs_in_phases.then(|| per_query(&[batch, heads, queries, 4]));
        let mut row_terms = row_terms.transpose()?;

        let forward = Forward::new(out.view_mut()?).lse(lse.view_mut()?).state(state.view_mut()?);
        let attention = &self.with_algorithm(stream, attention.clone());
        let residual_shape = if self.call.five_products.is_some() {
            attention.residual_shape(stream)?
        } else {
            None
        };
        let mut residual =
            residual_shape.map(|shape| Tensor::zeros(stream, DType::U8, &shape)).transpose()?;
        run_pass(stream, attention, residual.iter_mut().fold(forward, Forward::residual))?;
        let saved = Saved::new(out.view()?, state.view()?, self.dout.view()?);
        let mut saved = residual.iter().fold(saved, Saved::residual);
        if let Some(dlse) = &self.dlse {
            saved = saved.dlse(dlse.view()?);
        }
        let (dq_view, dk_view, dv_view) = (dq.view_mut()?, dk.view_mut()?, dv.view_mut()?);
        let dbias_view = dbias.as_mut().map(Placed::view_mut).transpose()?;
        let dsinks_view = dsinks.as_mut().map(Placed::view_mut).transpose()?;
        if let Some(terms) = &mut row_terms {
            run_pass(stream, attention, QueryPhase::new(saved, dq_view, terms.view_mut()?))?;
            let (state, dout) = (state.view()?, self.dout.view()?);
            let phase = KeyValuePhase::new(state, dout, terms.view()?, dk_view, dv_view);
            let phase = dbias_view.into_iter().fold(phase, KeyValuePhase::dbias);
            run_pass(
                stream,
                attention,
                dsinks_view.into_iter().fold(phase, KeyValuePhase::dsinks),
            )?;
        } else {
            let pass = Backward::new(saved, dq_view, dk_view, dv_view);
            let pass = dbias_view.into_iter().fold(pass, Backward::dbias);
            run_pass(stream, attention, dsinks_view.into_iter().fold(pass, Backward::dsinks))?;
        }

        let mut strays = 0;
        Ok(Results {
            out: out.read(stream, &mut strays)?,
            lse: lse.read(stream, &mut strays)?,
            dq: dq.read(stream, &mut strays)?,
            dk: dk.read(stream, &mut strays)?,
            dv: dv.read(stream, &mut strays)?,
            dbias: dbias.map(|dbias| dbias.read(stream, &mut strays)).transpose()?,
            dsinks: dsinks.map(|dsinks| dsinks.read(stream, &mut strays)).transpose()?,
            state: state.read(stream, &mut strays)?,
            row_terms: row_terms.map(|terms| terms.read(stream, &mut strays)).transpose()?,
            strays,
        })
    }
}

/// On the CPU, where a new workspace would be aligned zeros, this passes one that is misaligned,
/// full of NaNs, and no larger than the call asks for.
pub(super) fn run_pass(stream: &Stream, attention: &Attention, pass: impl Pass) -> Result<()> {
    if stream.device().id() != DeviceId::Cpu {
        return attention.run(stream, pass);
    }
    attention.plan(stream, pass, |plan| {
        let mut workspace = Array1::from_elem(1 + plan.workspace_size(), u8::MAX);
        plan.run_with_workspace(workspace.slice_mut(s![1..]).into())
    })?
}

/// `values` with NaN outside the `used` parts, unless those share their memory with the others.
fn nan_outside<D: Dimension>(
    values: &ArrayRef<f64, D>,
    placement: Placement,
    used: impl Iterator<Item = impl SliceArg<D>>,
) -> Array<f64, D> {
    if placement == Placement::Broadcast {
        return values.to_owned();
    }
    let mut poisoned = Array::from_elem(values.raw_dim(), f64::NAN);
    for part in used {
        poisoned.slice_mut(&part).assign(&values.slice(&part));
    }
    poisoned
}
