//! Moves rows between the caller's tensors and scratch memory.

use bytemuck::{Zeroable, cast_slice_mut};
use half::{bf16, f16};

use crate::cpu::matrix::{LINE, View, ViewMut};
use crate::cpu::rows::{Row, Rows, Spare};
use crate::cpu::simd::Simd;
use crate::{DType, Element};

/// A head's rows are often pages apart, which the hardware's prefetchers do not follow.
const ROWS_AHEAD: usize = 8;

#[inline(always)]
pub fn load<S: Simd>(simd: S, from: &Rows, to: ViewMut) {
    match from.dtype() {
        DType::F16 => load_as::<S, f16, f32>(simd, from, to),
        DType::BF16 => load_as::<S, bf16, f32>(simd, from, to),
        _ => load_as::<S, f32, f32>(simd, from, to),
    }
}

#[inline(always)]
pub fn load_pairs<S: Simd>(simd: S, from: &Rows, to: ViewMut) {
    load_as::<S, bf16, bf16>(simd, from, to);
}

#[inline(always)]
pub fn store<S: Simd>(simd: S, from: View, factors: &[f32], to: &Rows) {
    match to.dtype() {
        DType::F16 => store_as::<S, f16>(simd, from, factors, to),
        DType::BF16 => store_as::<S, bf16>(simd, from, factors, to),
        _ => store_as::<S, f32>(simd, from, factors, to),
    }
}

#[inline(always)]
fn load_as<S: Simd, T: LoadAs<U>, U: Element>(simd: S, from: &Rows, mut to: ViewMut) {
    let mut spare = Spare::zeroed();
    let mut ahead = from.iter::<T>().skip(ROWS_AHEAD);
    for (index, row) in from.iter::<T>().enumerate() {
        prefetch(simd, from, ahead.next());
        let (values, padding) = cast_slice_mut(to.row_mut(index)).split_at_mut(from.dim());
        T::load(simd, row.read(&mut spare), values);
        if !padding.is_empty() {
            padding.fill(U::zeroed());
        }
    }
    to.block_mut(from.len()..to.rows(), 0..to.columns()).clear();
}

#[inline(always)]
fn store_as<S: Simd, T: Round>(simd: S, from: View, factors: &[f32], to: &Rows) {
    let mut spare = Spare::zeroed();
    let mut ahead = to.iter::<T>().skip(ROWS_AHEAD);
    for (index, mut row) in to.iter::<T>().enumerate() {
        prefetch(simd, to, ahead.next());
        let values = &from.row(index)[..to.dim()];
        row.write(
            &mut spare,
            #[inline(always)]
            |row| T::round(simd, values, factors[index], row),
        );
    }
}

#[inline(always)]
fn prefetch<S: Simd, T: Element>(simd: S, rows: &Rows, row: Option<Row<T>>) {
    if let Some(row) = row.filter(|_| rows.is_dense()) {
        let words = (rows.dim() * size_of::<T>()).div_ceil(size_of::<f32>());
        for word in (0..words).step_by(LINE).chain([words - 1]) {
            simd.prefetch(row.as_ptr().cast::<f32>().wrapping_add(word));
        }
    }
}

/// An exact conversion between slices of one length.
trait LoadAs<U>: Element {
    fn load<S: Simd>(simd: S, from: &[Self], to: &mut [U]);
}

impl<T: Element> LoadAs<T> for T {
    #[inline(always)]
    fn load<S: Simd>(_: S, from: &[T], to: &mut [T]) {
        to.copy_from_slice(from);
    }
}

impl LoadAs<f32> for bf16 {
    #[inline(always)]
    fn load<S: Simd>(_: S, from: &[bf16], to: &mut [f32]) {
        for (to, from) in to.iter_mut().zip(from) {
            *to = f32::from_bits(u32::from(from.to_bits()) << 16);
        }
    }
}

impl LoadAs<f32> for f16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[f16], to: &mut [f32]) {
        let whole = from.len() - from.len() % S::LANES;
        for (to, from) in to.chunks_exact_mut(S::LANES).zip(from.chunks_exact(S::LANES)) {
            simd.store(to, simd.load_f16(from));
        }
        for (to, from) in to[whole..].iter_mut().zip(&from[whole..]) {
            *to = from.to_f32();
        }
    }
}

/// Rounding to nearest even, of `from · factor`, between slices of one length.
trait Round: Element {
    fn round<S: Simd>(simd: S, from: &[f32], factor: f32, to: &mut [Self]);
}

impl Round for f32 {
    #[inline(always)]
    fn round<S: Simd>(_: S, from: &[f32], factor: f32, to: &mut [f32]) {
        for (to, from) in to.iter_mut().zip(from) {
            *to = from * factor;
        }
    }
}

impl Round for bf16 {
    /// In integers, because the instruction for this flushes subnormal results.
    #[inline(always)]
    fn round<S: Simd>(_: S, from: &[f32], factor: f32, to: &mut [bf16]) {
        for (to, from) in to.iter_mut().zip(from) {
            let value = from * factor;
            let bits = value.to_bits();
            let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
            *to = if value.is_nan() { bf16::NAN } else { bf16::from_bits(rounded as u16) };
        }
    }
}

impl Round for f16 {
    #[inline(always)]
    fn round<S: Simd>(simd: S, from: &[f32], factor: f32, to: &mut [f16]) {
        let whole = from.len() - from.len() % S::LANES;
        for (to, from) in to.chunks_exact_mut(S::LANES).zip(from.chunks_exact(S::LANES)) {
            simd.store_f16(to, simd.mul(simd.load(from), simd.splat(factor)));
        }
        for (to, from) in to[whole..].iter_mut().zip(&from[whole..]) {
            *to = f16::from_f32(from * factor);
        }
    }
}
