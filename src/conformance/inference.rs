//! The run of a call that has only a forward pass: by choice, through a cache, on fp8, or in parts.

use ndarray::{Array1, Array4, ArrayRef, ArrayView4, Axis, Dimension, Ix4, s};

use super::cache::Filled;
use super::placement::Placed;
use super::staged::run_pass;
use super::{Call, Inputs, Placement, Results, Slots};
use crate::{
    Append, Attention, CacheLayout, DType, Forward, Partial, Result, Rotary, Stream, Tensor, merge,
};

impl Call {
    pub(super) fn infer(&self, stream: &Stream) -> Result<Results> {
        let (dtype, like_out) = (self.inputs.dtype, self.placements[3]);
        let (batch, queries, heads, _) = self.inputs.q.dim();
        let mut out = Placed::result(
            stream,
            self.result_dtype(dtype.of_output()),
            like_out,
            self.inputs.dout.shape(),
        )?;
        let mut lse = Placed::result(stream, DType::F32, like_out, &[batch, heads, queries])?;
        let forward = Forward::new(out.view_mut()?).lse(lse.view_mut()?);
        let mut strays = 0;
        match &self.filled {
            Some(filled) => strays = self.run_cached(stream, filled, forward)?,
            None if self.parts > 1 => self.run_in_parts(stream, forward)?,
            None if !dtype.is_fp8() => {
                run_pass(stream, &self.stage(stream)?.attention()?, forward)?
            }
            None => {
                let inputs = [&self.inputs.q, &self.inputs.k, &self.inputs.v];
                let stored = |n: usize| {
                    self.place(stream, n, dtype, &(inputs[n] / self.descale_of_each(n)?))
                };
                let [q, k, v] = [stored(0)?, stored(1)?, stored(2)?];
                self.stage(stream)?
                    .with_options(Attention::new(q.view()?, k.view()?, v.view()?))?
                    .run(stream, forward)?;
            }
        }
        let (out, lse) = (out.read(stream, &mut strays)?, lse.read(stream, &mut strays)?);
        Ok(Results { out, lse, strays, ..Results::default() })
    }

    fn run_in_parts(&self, stream: &Stream, merged: Forward) -> Result<()> {
        let Inputs { dtype, q, k, v, dout } = &self.inputs;
        let (batch, queries, heads, _) = q.dim();
        let (staged, q) = (self.stage(stream)?, self.place(stream, 0, *dtype, q)?);
        let size = self.shape.keys.div_ceil(self.parts);
        let attend = |(k, v): (ArrayView4<f64>, ArrayView4<f64>)| {
            let k = self.place(stream, 1, *dtype, &k.to_owned())?;
            let v = self.place(stream, 2, *dtype, &v.to_owned())?;
            let mut out = Tensor::zeros(stream, DType::F32, dout.shape())?;
            let mut lse = Tensor::zeros(stream, DType::F32, &[batch, heads, queries])?;
            let attention = staged.with_options(Attention::new(q.view()?, k.view()?, v.view()?))?;
            attention.run(stream, Forward::new(&mut out).lse(&mut lse))?;
            Ok((out, lse))
        };
        let parts = k.axis_chunks_iter(Axis(1), size).zip(v.axis_chunks_iter(Axis(1), size));
        let results = parts.map(attend).collect::<Result<Vec<_>>>()?;
        let parts: Vec<_> = results.iter().map(|(out, lse)| Partial::new(out, lse)).collect();
        merge(stream, &parts, merged)
    }

    /// Returns how many elements in or around the caches are wrong afterwards.
    fn run_cached(&self, stream: &Stream, filled: &Filled, forward: Forward) -> Result<usize> {
        let (dtype, cache) = (self.inputs.dtype, filled.cache);
        let indices = |x: &[usize]| x.iter().map(|&x| x as f64).collect::<Array1<_>>();
        let lengths = self.place_small(stream, DType::I32, &indices(&filled.lengths))?;
        let left_padding = self.place_small(stream, DType::I32, &indices(&filled.left_padding))?;
        let table = self.place_small(stream, DType::I32, &filled.table)?;
        let entries = self.place_small(stream, DType::I32, &filled.table.slice(s![.., 0]))?;
        let [cos, sin] = filled.angles.each_ref().map(|x| self.place_small(stream, dtype, x));
        let (cos, sin) = (cos?, sin?);

        let mut layout = match cache.slots {
            Slots::InOrder => CacheLayout::new(),
            Slots::Indexed => CacheLayout::new().batch_indices(entries.view()?),
            Slots::Paged(_) => CacheLayout::new().block_table(table.view()?),
            Slots::Listed(_) => CacheLayout::new().indices(table.view()?),
        };
        if cache.left_padding > 0 {
            layout = layout.left_padding(left_padding.view()?);
        }
        // Packed sequences bring lengths of their own.
        if self.options.packed.is_none()
            || self.options.used_keys.is_some()
            || cache.left_padding > 0
            || matches!(cache.slots, Slots::Listed(_))
        {
            layout = layout.lengths(lengths.view()?);
        }
        if let Some((_, is_interleaved)) = cache.rotary {
            let rotary = if is_interleaved { Rotary::interleaved } else { Rotary::halves };
            layout = layout.rotary(rotary(cos.view()?, sin.view()?));
        }
        let layout = cache.splits.into_iter().fold(layout, CacheLayout::max_splits);

        if cache.is_latent {
            return self.run_latent(stream, filled, layout, forward).map(|()| 0);
        }

        let passed = |n: usize| self.place(stream, n, dtype, &filled.passed[n]);
        let held =
            |n: usize| self.place(stream, 1 + n, cache.fp8.unwrap_or(dtype), &filled.before[n]);
        let ([q, k, v], [mut k_cache, mut v_cache]) =
            ([passed(0)?, passed(1)?, passed(2)?], [held(0)?, held(1)?]);
        let staged = self.stage(stream)?;
        if cache.appended.is_some() {
            let attention = staged.with_options(Attention::new(q.view()?, k.view()?, v.view()?))?;
            let append = Append::new(k_cache.view_mut()?, v_cache.view_mut()?, forward);
            run_pass(stream, &attention.cached(layout), append)?;
        } else {
            let attention = Attention::new(q.view()?, k_cache.view()?, v_cache.view()?);
            run_pass(stream, &staged.with_options(attention)?.cached(layout), forward)?;
        }

        let mut wrong = 0;
        for (cache, expected) in [k_cache, v_cache].iter().zip(&filled.after) {
            let got = cache.read::<Ix4>(stream, &mut wrong)?;
            wrong += got
                .iter()
                .zip(expected)
                .filter(|(a, b)| a != b && !(a.is_nan() && b.is_nan()))
                .count();
        }
        Ok(wrong)
    }

    fn run_latent(
        &self,
        stream: &Stream,
        Filled { cache, before: [tokens, _], .. }: &Filled,
        layout: CacheLayout,
        forward: Forward,
    ) -> Result<()> {
        let Inputs { dtype, q, v, .. } = &self.inputs;
        let tokens = match cache.fp8 {
            Some(_) => Placed::input(stream, DType::U8, Placement::Padded, tokens)?,
            None => self.place(stream, 1, *dtype, tokens)?,
        };
        let (q, staged) = (self.place(stream, 0, *dtype, q)?, self.stage(stream)?);
        let attention = Attention::latent(q.view()?, tokens.view()?, v.dim().3);
        run_pass(stream, &staged.with_options(attention)?.cached(layout), forward)
    }

    /// Like `q`, `k` or `v`.
    fn place(
        &self,
        stream: &Stream,
        index: usize,
        dtype: DType,
        values: &Array4<f64>,
    ) -> Result<Placed> {
        Placed::input(stream, dtype, self.placements[index].without_repeats(), values)
    }

    fn place_small<D: Dimension>(
        &self,
        stream: &Stream,
        dtype: DType,
        values: &ArrayRef<f64, D>,
    ) -> Result<Placed> {
        Placed::input(stream, dtype, self.options.placement.without_repeats(), values)
    }
}
