//! Both passes over views of a call's tensors, into new memory of the framework.

use std::collections::BTreeMap;

use flash_attn_hip::{Append, Backward, DType, Forward, Saved, TensorView, TensorViewMut};

use super::{Call, DIFFERENTIABLE, Error, Input, Place};

pub struct Results<B> {
    pub out: B,
    pub lse: B,
    /// What the backward pass reads, beside the call's tensors and `out`.
    pub saved: BTreeMap<Input, B>,
}

impl Call<TensorView<'_>> {
    /// Saves nothing unless gradients are wanted, since few queries are then faster. With `caches`,
    /// it first appends the keys and values to them.
    pub fn forward<P: Place>(
        &self,
        place: &P,
        caches: Option<[TensorViewMut; 2]>,
        wants_gradients: bool,
    ) -> Result<Results<P::Buffer>, Error> {
        let attention = self.attention()?;
        let (q, v) = (&self.tensors[&Input::Query], &self.tensors[&Input::Value]);
        // The library refuses other ranks and dtypes, before it looks at the results.
        let [batch, queries, heads, dim] = match (q.shape(), v.shape()) {
            (&[batch, queries, heads, _], &[_, _, _, dim]) => {
                [batch, queries, heads, self.settings.latent_value_dim.map_or(dim, |x| x.min(dim))]
            }
            _ => [0; 4],
        };
        let dtype = if q.dtype().size() == 2 { q.dtype() } else { DType::F32 };
        let mut out = place.allocate(dtype, &[batch, queries, heads, dim])?;
        let mut lse = place.allocate(DType::F32, &[batch, heads, queries])?;
        let mut saved = BTreeMap::new();
        if wants_gradients {
            saved.insert(Input::State, place.allocate(DType::F32, &[batch, heads, queries, 2])?);
            if let Some(shape) = attention.residual_shape(place.queue().stream())? {
                saved.insert(Input::Residual, place.allocate(DType::U8, &shape)?);
            }
        }

        let mut pass = Forward::new(place.view_mut(&mut out)?).lse(place.view_mut(&mut lse)?);
        for (&input, buffer) in &mut saved {
            let view = place.view_mut(buffer)?;
            pass = if input == Input::State { pass.state(view) } else { pass.residual(view) };
        }
        match caches {
            Some([keys, values]) => place.run(&attention, Append::new(keys, values, pass))?,
            None => place.run(&attention, pass)?,
        }
        Ok(Results { out, lse, saved })
    }

    /// The gradients that are `wanted`. By now the call must also hold its output, what the forward
    /// pass saved, and the gradient of the output.
    pub fn backward<P: Place>(
        &self,
        place: &P,
        wanted: impl Fn(Input) -> bool,
    ) -> Result<BTreeMap<Input, P::Buffer>, Error> {
        let [out, state, dout] =
            [Input::Out, Input::State, Input::OutGradient].map(|input| &self.tensors[&input]);
        let mut saved = Saved::new(out, state, dout);
        saved = self.tensors.get(&Input::LseGradient).into_iter().fold(saved, Saved::dlse);
        saved = self.tensors.get(&Input::Residual).into_iter().fold(saved, Saved::residual);

        let like = |input| {
            let tensor: &TensorView = &self.tensors[&input];
            place.allocate(tensor.dtype(), tensor.shape())
        };
        let (mut dq, mut dk, mut dv) =
            (like(Input::Query)?, like(Input::Key)?, like(Input::Value)?);
        let optional = |input| wanted(input).then(|| like(input)).transpose();
        let (mut dbias, mut dsinks) = (optional(Input::Bias)?, optional(Input::Sinks)?);

        let [to_dq, to_dk, to_dv] = [&mut dq, &mut dk, &mut dv].map(|x| place.view_mut(x));
        let mut pass = Backward::new(saved, to_dq?, to_dk?, to_dv?);
        if let Some(dbias) = &mut dbias {
            pass = pass.dbias(place.view_mut(dbias)?);
        }
        if let Some(dsinks) = &mut dsinks {
            pass = pass.dsinks(place.view_mut(dsinks)?);
        }
        place.run(&self.attention()?, pass)?;

        let all = DIFFERENTIABLE.into_iter().zip([Some(dq), Some(dk), Some(dv), dbias, dsinks]);
        Ok(all.filter_map(|(input, x)| Some((input, x.filter(|_| wanted(input))?))).collect())
    }
}
