//! Dropout: its probability and seed, and the mask that they give.

use super::checker::HEADS_FIRST;
use super::dispatch;
use super::operands::{Operands, check_limits};
use crate::problem::Access;
use crate::problem::{self, Seed, Strided};
use crate::{DType, DeviceId, Error, Result, Stream, Tensor, TensorView, TensorViewMut};

/// Drops each softmax weight with a probability `p`, and divides the others by `1 - p`.
///
/// Whether a weight is dropped depends only on the seed and on its sequence, head, query and key.
/// So the mask is the same in both passes, on every device, and whether sequences are packed or
/// padded. For the mask, `p` is rounded to a multiple of 2^-16.
#[derive(Clone, Debug)]
#[must_use]
pub struct Dropout<'a> {
    probability: f32,
    seed: SeedSource<'a>,
}

#[derive(Clone, Debug)]
enum SeedSource<'a> {
    Value(u64),
    Tensor(TensorView<'a>),
}

impl<'a> Dropout<'a> {
    /// `probability` is from 0 to 1. Use another seed for each layer and step.
    pub fn new(probability: f32, seed: u64) -> Self {
        Self { probability, seed: SeedSource::Value(seed) }
    }

    /// Takes the seed from one u64 on the device. Kernels read it when they run, so a captured
    /// graph can be replayed with a new one.
    pub fn with_seed_in(probability: f32, seed: impl Into<TensorView<'a>>) -> Self {
        Self { probability, seed: SeedSource::Tensor(seed.into()) }
    }

    /// The mask as bytes of the shape `(sequences, heads, queries, keys)`: 1 where a weight is kept.
    pub fn mask(&self, stream: &Stream, shape: [usize; 4]) -> Result<Tensor> {
        check_limits("shape", &shape)?;
        let mut mask = Tensor::allocate(stream, DType::U8, &shape)?;
        self.write_mask(stream, &mut mask)?;
        Ok(mask)
    }

    /// As [`mask`](Self::mask), into the caller's tensor. It needs no workspace.
    pub fn write_mask<'m>(
        &self,
        stream: &Stream,
        mask: impl Into<TensorViewMut<'m>>,
    ) -> Result<()> {
        self.write(stream, &mask.into(), None)
    }

    /// The mask of [packed](crate::Attention::packed) sequences, without padding each to the
    /// longest. `mask` is bytes, `(1, heads, total_queries, keys)`, with its queries end to end as
    /// `cu_seqlens_q` says. Keys count from the start of each query's own sequence, and rows
    /// outside all sequences are 0. It needs no workspace.
    ///
    /// As in an attention call, `cu_seqlens_q` is checked on the CPU. On a GPU, wrong entries give
    /// an unspecified mask, but no other memory is touched.
    pub fn write_packed_mask<'m, 's>(
        &self,
        stream: &Stream,
        cu_seqlens_q: impl Into<TensorView<'s>>,
        mask: impl Into<TensorViewMut<'m>>,
    ) -> Result<()> {
        self.write(stream, &mask.into(), Some(&cu_seqlens_q.into()))
    }

    fn write(
        &self,
        stream: &Stream,
        TensorViewMut(mask): &TensorViewMut,
        cu_seqlens_q: Option<&TensorView>,
    ) -> Result<()> {
        let mut operands = Operands::new(stream);
        let dropout = self.check(&mut operands)?;
        operands.admit("mask", mask, Access::Write)?;
        let (has_its_axes, axes) = match cu_seqlens_q {
            None => (mask.shape().len() == 4, "(sequences, heads, queries, keys)"),
            Some(_) => (matches!(mask.shape(), [1, _, _, _]), "(1, heads, total_queries, keys)"),
        };
        if mask.dtype != DType::U8 || !has_its_axes {
            let fix = format!("make it u8, with the axes {axes}");
            return Err(Error::invalid("mask", format!("it is {mask:?}"), fix));
        }
        let starts = cu_seqlens_q.map(|view| check_starts(&mut operands, view, mask.shape()[2]));
        let (mask, starts) = (Strided::of(mask, &HEADS_FIRST), starts.transpose()?);
        // SAFETY: all three have just been admitted and checked.
        unsafe { dispatch::write_dropout_mask(&operands, dropout, &mask, starts) }
    }

    pub(super) fn drops_any(&self) -> bool {
        1.0 - self.probability < 1.0
    }

    pub(super) fn check<'c>(&'c self, operands: &mut Operands<'c>) -> Result<problem::Dropout<'c>> {
        let probability = self.probability;
        if !(0.0..=1.0).contains(&probability) {
            let reason = format!("its probability is {probability}");
            return Err(Error::invalid("dropout", reason, "use one from 0 to 1"));
        }
        let seed = match &self.seed {
            &SeedSource::Value(seed) => Seed::Value(seed),
            SeedSource::Tensor(view) => {
                operands.admit("seed", view, Access::Read)?;
                if view.dtype != DType::U64 || view.layout.len() != 1 {
                    let reason = format!("it is {view:?}");
                    return Err(Error::invalid("seed", reason, "pass a tensor of one u64"));
                }
                Seed::Tensor(Strided::of(view, &[]))
            }
        };
        let threshold = (probability * 65_536.0).round() as u32;
        Ok(problem::Dropout { threshold, keep_probability: 1.0 - probability, seed })
    }
}

/// Checks `cu_seqlens_q` for a mask with `rows` queries in all.
fn check_starts<'c>(
    operands: &mut Operands<'c>,
    view: &'c TensorView,
    rows: usize,
) -> Result<Strided<'c>> {
    const NAME: &str = "cu_seqlens_q";
    operands.admit(NAME, view, Access::Read)?;
    let (DType::I32, &[entries @ 1..=usize::MAX]) = (view.dtype, view.shape()) else {
        let fix = "make it i32, with the shape (sequences + 1,)";
        return Err(Error::invalid(NAME, format!("it is {view:?}"), fix));
    };
    let starts = Strided::of(view, &[0]);
    if view.device == DeviceId::Cpu {
        (0..entries).try_fold(0, |least, index| {
            // SAFETY: the view is borrowed host memory, and `element` checks the bounds.
            let start: i32 = unsafe { starts.element([index, 0, 0, 0]) };
            if (least..=rows as i32).contains(&start) {
                return Ok(start);
            }
            let fix =
                format!("keep it from {least} to {rows}: entries never fall or leave the mask");
            Err(Error::invalid(NAME, format!("its entry {index} is {start}"), fix))
        })?;
    }
    Ok(starts)
}
