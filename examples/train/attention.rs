//! Causal self-attention for the model: this library's, and the float64 reference.

use std::marker::PhantomData;

use flash_attn_hip::ndarray::{Array4, ArrayView4, Axis, concatenate};
use flash_attn_hip::reference::Reference;
use flash_attn_hip::{Attention, Element, Output, Result, Stream, Tensor, bf16, f16};

/// `qkv` is `(batch, seq, 3 · heads, dim)`: the heads of `q`, then those of `k`, then those of `v`.
pub trait SelfAttention {
    /// What the backward pass needs from the forward pass.
    type Saved;

    fn forward(&self, qkv: Array4<f64>) -> Result<(Array4<f64>, Self::Saved)>;

    /// The gradient of `qkv`.
    fn backward(&self, saved: &Self::Saved, dout: Array4<f64>) -> Result<Array4<f64>>;
}

/// A 16-bit float.
pub trait Half: Element + Into<f64> {
    const NEAREST: fn(f64) -> Self;
}

impl Half for f16 {
    const NEAREST: fn(f64) -> Self = Self::from_f64;
}

impl Half for bf16 {
    const NEAREST: fn(f64) -> Self = Self::from_f64;
}

/// Flash attention in the dtype `T`.
pub struct Flash<'a, T> {
    stream: &'a Stream,
    dtype: PhantomData<T>,
}

impl<'a, T: Half> Flash<'a, T> {
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, dtype: PhantomData }
    }

    /// The three inputs are strided views of one tensor; nothing is copied.
    fn over(qkv: &Tensor) -> Result<Attention<'_>> {
        let heads = qkv.shape()[2] / 3;
        let part = |index| qkv.view().narrow(2, index * heads..(index + 1) * heads);
        Ok(Attention::new(part(0)?, part(1)?, part(2)?).causal(true))
    }

    fn upload(&self, array: &Array4<f64>) -> Result<Tensor> {
        Tensor::from_array(self.stream, &array.mapv(T::NEAREST))
    }

    fn download(&self, tensor: &Tensor) -> Result<Array4<f64>> {
        let array = tensor.to_array::<T>(self.stream)?.mapv(T::into);
        Ok(array.into_dimensionality().expect("results have the four axes of the inputs"))
    }
}

impl<T: Half> SelfAttention for Flash<'_, T> {
    type Saved = (Tensor, Output);

    fn forward(&self, qkv: Array4<f64>) -> Result<(Array4<f64>, Self::Saved)> {
        let qkv = self.upload(&qkv)?;
        let output = Self::over(&qkv)?.forward(self.stream)?;
        Ok((self.download(&output.out)?, (qkv, output)))
    }

    fn backward(&self, (qkv, output): &Self::Saved, dout: Array4<f64>) -> Result<Array4<f64>> {
        // As in any fp16 training: the gradient of a mean loss is too small for the dtype.
        const LOSS_SCALE: f64 = 1024.0;
        let dout = self.upload(&(dout * LOSS_SCALE))?;
        let gradients = Self::over(qkv)?.backward(self.stream, output, &dout)?;
        let [dq, dk, dv] = [gradients.dq, gradients.dk, gradients.dv].map(|x| self.download(&x));
        Ok(pack([dq?, dk?, dv?]) / LOSS_SCALE)
    }
}

/// Naive attention in float64.
pub struct Exact;

impl Exact {
    fn over(qkv: &Array4<f64>) -> Result<Reference<'_>> {
        let heads = qkv.dim().2 / 3;
        let (q, kv) = qkv.view().split_at(Axis(2), heads);
        let (k, v) = kv.split_at(Axis(2), heads);
        Ok(Reference::new(q, k, v)?.causal(true))
    }
}

impl SelfAttention for Exact {
    type Saved = Array4<f64>;

    fn forward(&self, qkv: Array4<f64>) -> Result<(Array4<f64>, Self::Saved)> {
        let out = Self::over(&qkv)?.forward().out;
        Ok((out, qkv))
    }

    fn backward(&self, qkv: &Self::Saved, dout: Array4<f64>) -> Result<Array4<f64>> {
        let gradients = Self::over(qkv)?.backward(dout.view())?;
        Ok(pack([gradients.dq, gradients.dk, gradients.dv]))
    }
}

fn pack(parts: [Array4<f64>; 3]) -> Array4<f64> {
    let views: [ArrayView4<f64>; 3] = parts.each_ref().map(|part| part.view());
    concatenate(Axis(2), &views).expect("the parts have one shape")
}
