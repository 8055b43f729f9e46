//! The scales of fp8 tensors.

use super::Attention;
use super::checker::{Checker, Expected};
use crate::problem::{self, Strided};
use crate::{DType, DeviceId, Error, Result, TensorView};

#[derive(Clone, Debug, Default)]
pub(super) struct Descales<'a> {
    q: Option<TensorView<'a>>,
    k: Option<TensorView<'a>>,
    v: Option<TensorView<'a>>,
}

impl<'a> Attention<'a> {
    /// What a stored 1 stands for in keys that are fp8; by default 1. It is fp32 and positive:
    /// `(1,)`, `(kv_heads,)` or `(sequences, kv_heads)`. Appended keys are divided by it, and
    /// saturate.
    ///
    /// Any other value is an error on the CPU, and gives NaN on a GPU.
    pub fn k_descale(mut self, descale: impl Into<TensorView<'a>>) -> Self {
        self.options.descales.k = Some(descale.into());
        self
    }

    /// As [`k_descale`](Self::k_descale), for the values.
    pub fn v_descale(mut self, descale: impl Into<TensorView<'a>>) -> Self {
        self.options.descales.v = Some(descale.into());
        self
    }

    /// As [`k_descale`](Self::k_descale), for the queries of each key head.
    pub fn q_descale(mut self, descale: impl Into<TensorView<'a>>) -> Self {
        self.options.descales.q = Some(descale.into());
        self
    }
}

impl Descales<'_> {
    /// Of those that are given.
    pub fn first_name(&self) -> Option<&'static str> {
        let named = [("q_descale", &self.q), ("k_descale", &self.k), ("v_descale", &self.v)];
        named.into_iter().find_map(|(name, view)| view.is_some().then_some(name))
    }

    pub fn check<'c>(
        &'c self,
        checker: &mut Checker<'c>,
        of_keys: DType,
    ) -> Result<problem::Descales<'c>> {
        Ok(problem::Descales {
            q: check(checker, "q_descale", &self.q, checker.dtype)?,
            k: check(checker, "k_descale", &self.k, of_keys)?,
            v: check(checker, "v_descale", &self.v, of_keys)?,
        })
    }
}

fn check<'c>(
    checker: &mut Checker<'c>,
    name: &'static str,
    view: &'c Option<TensorView>,
    dtype: DType,
) -> Result<Option<Strided<'c>>> {
    let Some(scales) = checker.read_if(name, view, Expected::Descales)? else { return Ok(None) };
    if !dtype.is_fp8() {
        let reason = format!("its tensor is {dtype}");
        return Err(Error::invalid(name, reason, "leave it out; only fp8 has scales"));
    }
    if checker.operands.stream.device().id() == DeviceId::Cpu {
        for (sequence, head) in ndarray::indices((scales.shape[0], scales.shape[2])) {
            // SAFETY: the checker has just found the tensor on the CPU.
            let scale: f32 = unsafe { scales.element([sequence, 0, head, 0]) };
            if !(scale > 0.0 && scale.is_finite()) {
                return Err(Error::invalid(
                    name,
                    format!("it holds {scale}"),
                    "make it positive and finite",
                ));
            }
        }
    }
    Ok(Some(scales))
}
