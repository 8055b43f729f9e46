//! Caches and fp8, on every device. `tests/sweep/` has the random combinations.

#[path = "../common/mod.rs"]
mod common;
mod decoding;
mod fp8;
mod indices;
mod latent;
mod pool;
mod refusals;

use flash_attn_hip::conformance::{Random, round, upload};
use flash_attn_hip::ndarray::{Array, Array4, ArrayRef, Dimension, ShapeBuilder};
use flash_attn_hip::{DType, Stream, Tensor};

const DTYPE: DType = DType::BF16;

fn normals(shape: [usize; 4], seed: u64) -> Array4<f64> {
    Random::new(seed).normals(shape).mapv(|x| round(DTYPE, x))
}

fn nans(stream: &Stream, shape: [usize; 4]) -> Tensor {
    on(stream, &Array4::from_elem(shape, f64::NAN))
}

fn on<D: Dimension>(stream: &Stream, values: &ArrayRef<f64, D>) -> Tensor {
    upload(stream, DTYPE, values).unwrap()
}

fn indices(stream: &Stream, shape: impl ShapeBuilder, values: &[i32]) -> Tensor {
    Tensor::from_array(stream, &Array::from_shape_vec(shape, values.into()).unwrap()).unwrap()
}

fn relative_error<D: Dimension>(got: &ArrayRef<f64, D>, exact: &ArrayRef<f64, D>) -> f64 {
    ((got - exact).pow2().sum() / exact.pow2().sum()).sqrt()
}
