//! Whether a call's forward pass should save a residual. This is asked before there are results,
//! and by compilers that have no arrays, so it takes only sizes.

use std::ptr::null_mut;

use flash_attn_hip::ndarray::{ArrayView1, ArrayView4, ShapeBuilder};
use flash_attn_hip::{Alignment, Attention, Device, Element, Result, Stream, bf16, f16};
use pyo3::prelude::*;

use crate::settings;

/// `Outline` in `_residual.py`.
#[derive(FromPyObject)]
pub struct Outline {
    device: String,
    is_bf16: bool,
    shapes: [[usize; 4]; 3],
    packed_starts: Option<usize>,
    causal: bool,
    window: [i64; 2],
    top_left: bool,
}

/// A call that cannot run wants none. Running it says what is wrong with it.
#[pyfunction]
pub fn wants_residual(py: Python, outline: Outline) -> bool {
    let answer = py.detach(|| {
        if outline.is_bf16 { ask(&outline, bf16::ZERO) } else { ask(&outline, f16::ZERO) }
    });
    answer.is_ok_and(|wanted| wanted == Some(true))
}

/// `None` if a shape is too large for an array.
fn ask<T: Element>(outline: &Outline, zero: T) -> Result<Option<bool>> {
    let Outline { causal, window: [left, right], top_left, .. } = *outline;
    let (element, start) = ([zero], [0i32]);
    let repeated = |shape: [usize; 4]| ArrayView4::from_shape(shape.strides([0; 4]), &element).ok();
    let [Some(q), Some(k), Some(v)] = outline.shapes.map(repeated) else { return Ok(None) };
    let mut attention = settings::apply(Attention::new(q, k, v))
        .causal(causal)
        .window(left.try_into().ok(), right.try_into().ok())
        .alignment(if top_left { Alignment::TopLeft } else { Alignment::BottomRight });
    if let Some(entries) = outline.packed_starts {
        let Ok(starts) = ArrayView1::from_shape([entries].strides([0]), &start) else {
            return Ok(None);
        };
        attention = attention.packed(starts, starts);
    }
    // SAFETY: null is every GPU's default stream, and nothing is queued on it.
    let stream = unsafe { Stream::from_raw(&Device::open(outline.device.parse()?)?, null_mut())? };
    Ok(Some(attention.residual_shape(&stream)?.is_some()))
}
