//! The scales of the tensors that a call stores as fp8.

use ndarray::{Array2, Array4};

use super::{Call, Random, round};
use crate::{DType, Result};

impl Call {
    /// One for each sequence and key head, with which normal numbers fill the range of fp8.
    pub(super) fn draw_descales(&self, random: &mut Random) -> Result<Array2<f64>> {
        let shape = (self.reference()?.score_shape()[0], self.shape.kv_heads);
        Ok(Array2::from_shape_simple_fn(shape, || {
            round(DType::F32, 0.015 + 0.03 * random.uniform())
        }))
    }

    /// Gives fp8 inputs their scales, which moves each to the nearest value that it can then have.
    pub fn descaled(mut self) -> Result<Self> {
        let random = &mut Random::new(1);
        for index in 0..3 {
            self.descales[index] = Some(self.draw_descales(random)?);
            let factors = self.descale_of_each(index)?;
            let dtype = self.inputs.dtype;
            let tensors = [&mut self.inputs.q, &mut self.inputs.k, &mut self.inputs.v];
            tensors[index]
                .zip_mut_with(&factors, |x, factor| *x = round(dtype, *x / factor) * factor);
        }
        Ok(self)
    }

    /// For each element of `q`, `k` or `v`. It is NaN for those that no sequence uses.
    pub(super) fn descale_of_each(&self, index: usize) -> Result<Array4<f64>> {
        let shape = [&self.inputs.q, &self.inputs.k, &self.inputs.v][index].raw_dim();
        let mut factors = Array4::from_elem(shape, f64::NAN);
        for head in self.reference()?.heads() {
            let descale =
                self.descales[index].as_ref().map_or(1.0, |x| x[[head.sequence, head.key_head]]);
            factors
                .slice_mut(if index == 0 { head.query_rows() } else { head.key_rows() })
                .fill(descale);
        }
        Ok(factors)
    }
}
