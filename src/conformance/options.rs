//! The options of a call, with their tensors on the host.

use std::fmt;

use ndarray::{Array1, Array3, Array4, ArrayD};

use super::{Pattern, Placement, round};
use crate::{Alignment, DType, Dropout};

/// Any combination of the options of [`Attention`](crate::Attention), beside those of a
/// [`Shape`](super::Shape) and the scale.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "the fields are the options of `Attention`")]
pub struct Options {
    /// Left and right.
    pub window: [Option<usize>; 2],
    pub alignment: Alignment,
    pub softcap: Option<f32>,
    pub alibi: Option<ArrayD<f64>>,
    pub bias: Option<Array4<f64>>,
    /// Otherwise the bias and its gradient have the dtype of the inputs.
    pub bias_is_fp32: bool,
    pub mask: Option<Array4<u8>>,
    pub block_lists: Option<Pattern>,
    pub sinks: Option<Array1<f64>>,
    /// The `cu_seqlens` of the queries and of the keys.
    pub packed: Option<[Vec<i32>; 2]>,
    pub used_queries: Option<Vec<i32>>,
    pub used_keys: Option<Vec<i32>>,
    /// The probability and the seed.
    pub dropout: Option<(f32, u64)>,
    pub seed_is_in_tensor: bool,
    pub dlse: Option<Array3<f64>>,
    /// Of all these tensors. Only the bias and the mask can be [`Placement::Broadcast`].
    pub placement: Placement,
}

impl Options {
    /// Packs sequences of these numbers of queries and keys, from the first row on.
    pub fn pack(&mut self, lengths: &[(i32, i32)]) {
        let (mut queries, mut keys) = (vec![0], vec![0]);
        for (sequence, length) in lengths.iter().enumerate() {
            queries.push(queries[sequence] + length.0);
            keys.push(keys[sequence] + length.1);
        }
        self.packed = Some([queries, keys]);
    }

    pub(super) fn bias_dtype(&self, dtype: DType) -> DType {
        if self.bias_is_fp32 { DType::F32 } else { dtype }
    }

    pub(super) fn dropout_by_value(&self) -> Option<Dropout<'static>> {
        self.dropout.map(|(probability, seed)| Dropout::new(probability, seed))
    }

    /// Leaves only what the tensors on a device can hold.
    pub(super) fn round(&mut self, dtype: DType) {
        let bias_dtype = self.bias_dtype(dtype);
        if let Some(bias) = &mut self.bias {
            bias.mapv_inplace(|x| round(bias_dtype, x));
            self.placement.repeat(bias);
        }
        if let Some(mask) = &mut self.mask {
            self.placement.repeat(mask);
        }
        let in_fp32 = self.alibi.iter_mut().flatten().chain(self.sinks.iter_mut().flatten());
        for x in in_fp32.chain(self.dlse.iter_mut().flatten()) {
            *x = round(DType::F32, *x);
        }
    }
}

/// Each option that is set, after a comma.
impl fmt::Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut show = |name, value: Option<&dyn fmt::Debug>| {
            value.map_or(Ok(()), |value| write!(f, ", {name} {value:?}"))
        };
        let bias_name = if self.bias_is_fp32 { "fp32 bias" } else { "bias" };
        let dropout_name = if self.seed_is_in_tensor { "dropout from a tensor" } else { "dropout" };
        show("window", (self.window != [None; 2]).then_some(&self.window))?;
        show("aligned", (self.alignment != Alignment::default()).then_some(&self.alignment))?;
        show("softcap", debug(&self.softcap))?;
        show("alibi", debug(&self.alibi.as_ref().map(|x| x.shape())))?;
        show(bias_name, debug(&self.bias.as_ref().map(|x| x.shape())))?;
        show("mask", debug(&self.mask.as_ref().map(|x| x.shape())))?;
        let lists = self.block_lists.as_ref().map(|x| (x.block_size, x.visible.shape()));
        show("block lists", debug(&lists))?;
        show("sinks", debug(&self.sinks.as_ref().map(|x| x.to_vec())))?;
        show("packed", debug(&self.packed))?;
        show("used queries", debug(&self.used_queries))?;
        show("used keys", debug(&self.used_keys))?;
        show(dropout_name, debug(&self.dropout))?;
        show("dlse", debug(&self.dlse.as_ref().map(|x| x.shape())))?;
        show("options", (self.placement != Placement::Contiguous).then_some(&self.placement))
    }
}

fn debug<T: fmt::Debug>(value: &Option<T>) -> Option<&dyn fmt::Debug> {
    value.as_ref().map(|value| value as _)
}
