//! One call: its tensors by role, and both passes over views of them.

use std::collections::BTreeMap;

use flash_attn_hip::{Attention, Backward, DType, Device, Forward, Saved, Stream, TensorView};

use super::settings::Settings;
use super::{Buffer, Error};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Input {
    Query,
    Key,
    Value,
    Bias,
    Sinks,
    Visible,
    AlibiSlopes,
    QueryStarts,
    KeyStarts,
    UsedQueries,
    UsedKeys,
}

pub const DIFFERENTIABLE: [Input; 5] =
    [Input::Query, Input::Key, Input::Value, Input::Bias, Input::Sinks];

impl Input {
    pub fn name(self) -> &'static str {
        match self {
            Self::Query => "q",
            Self::Key => "k",
            Self::Value => "v",
            Self::Bias => "bias",
            Self::Sinks => "sinks",
            Self::Visible => "mask",
            Self::AlibiSlopes => "alibi_slopes",
            Self::QueryStarts => "cu_seqlens_q",
            Self::KeyStarts => "cu_seqlens_k",
            Self::UsedQueries => "used_queries",
            Self::UsedKeys => "used_keys",
        }
    }
}

/// `T` is first the framework's tensor, and at last a view of its memory.
#[derive(Clone, Debug)]
pub struct Call<T> {
    pub tensors: BTreeMap<Input, T>,
    pub(super) settings: Settings,
}

impl<T> Call<T> {
    pub fn new(q: T, k: T, v: T) -> Self {
        let tensors = [(Input::Query, q), (Input::Key, k), (Input::Value, v)].into();
        Self { tensors, settings: Settings::default() }
    }

    pub fn try_map<'a, U, E>(
        &'a self,
        convert: impl Fn(Input, &'a T) -> Result<U, E>,
    ) -> Result<Call<U>, E> {
        let tensors = self.tensors.iter().map(|(&input, x)| Ok((input, convert(input, x)?)));
        Ok(Call { tensors: tensors.collect::<Result<_, E>>()?, settings: self.settings })
    }
}

impl<'a> Call<TensorView<'a>> {
    /// The output, the log-sum-exp and the softmax state. Few queries are faster without a state,
    /// so that is empty unless gradients are wanted.
    pub fn forward(&self, wants_gradients: bool) -> Result<[Buffer; 3], Error> {
        let (q, v) = (&self.tensors[&Input::Query], &self.tensors[&Input::Value]);
        // The library refuses other ranks, before it looks at the results.
        let [batch, queries, heads, dim] = match (q.shape(), v.shape()) {
            (&[batch, queries, heads, _], &[_, _, _, dim]) => [batch, queries, heads, dim],
            _ => [0; 4],
        };
        let mut out = Buffer::zeros(q.dtype(), &[batch, queries, heads, dim])?;
        let mut lse = Buffer::zeros(DType::F32, &[batch, heads, queries])?;
        let state_len = if wants_gradients { 2 } else { 0 };
        let mut state = Buffer::zeros(DType::F32, &[batch, heads, queries, state_len])?;
        let mut pass = Forward::new(out.view_mut()).lse(lse.view_mut());
        if wants_gradients {
            pass = pass.state(state.view_mut());
        }
        self.attention().run(&Stream::new(&Device::cpu())?, pass)?;
        Ok([out, lse, state])
    }

    /// The gradients of `q`, `k` and `v`, and those of the bias and the sinks if they are `wanted`.
    pub fn backward(
        &self,
        saved: Saved,
        wanted: impl Fn(Input) -> bool,
    ) -> Result<BTreeMap<Input, Buffer>, Error> {
        let like = |input| {
            let tensor: &TensorView = &self.tensors[&input];
            Buffer::zeros(tensor.dtype(), tensor.shape())
        };
        let (mut dq, mut dk, mut dv) =
            (like(Input::Query)?, like(Input::Key)?, like(Input::Value)?);
        let optional = |input| wanted(input).then(|| like(input)).transpose();
        let (mut dbias, mut dsinks) = (optional(Input::Bias)?, optional(Input::Sinks)?);

        let mut pass = Backward::new(saved, dq.view_mut(), dk.view_mut(), dv.view_mut());
        if let Some(dbias) = &mut dbias {
            pass = pass.dbias(dbias.view_mut());
        }
        if let Some(dsinks) = &mut dsinks {
            pass = pass.dsinks(dsinks.view_mut());
        }
        self.attention().run(&Stream::new(&Device::cpu())?, pass)?;

        let gradients =
            DIFFERENTIABLE.into_iter().zip([Some(dq), Some(dk), Some(dv), dbias, dsinks]);
        Ok(gradients.filter_map(|(input, gradient)| Some((input, gradient?))).collect())
    }

    fn attention(&self) -> Attention<'a> {
        let tensor = |input| &self.tensors[&input];
        let plain = Attention::new(tensor(Input::Query), tensor(Input::Key), tensor(Input::Value));
        self.tensors.iter().fold(self.settings.apply(plain), |attention, (input, x)| match input {
            Input::Query | Input::Key | Input::Value | Input::KeyStarts => attention,
            Input::Bias => attention.bias(x),
            Input::Sinks => attention.sinks(x),
            Input::Visible => attention.mask(x),
            Input::AlibiSlopes => attention.alibi(x),
            Input::QueryStarts => attention.packed(x, tensor(Input::KeyStarts)),
            Input::UsedQueries => attention.used_queries(x),
            Input::UsedKeys => attention.used_keys(x),
        })
    }
}
