//! The cases. Each is as small as its purpose allows, so that a simulator can run them all.

mod activations;
mod causes;
mod five_products;
mod gradients;
mod inference;
mod latent;
mod sequences;
mod shapes;
mod sparse;
mod splits;
mod tails;
mod variant_causes;
mod variants;
mod wide_heads;

use ndarray::{Array, Array4, ShapeBuilder};

use super::{Case, FP8_DTYPES, Random};
use crate::DType::{self, BF16, F16, F32};

/// The cases of [`Case::quick`]. They reach every kind of kernel, dtype and bucket; whole, partial
/// and empty tiles; and tensors that end in mid-tile.
pub(super) const QUICK: [(&str, &[DType]); 25] = [
    ("random", &[BF16]),
    ("empty-rows", &[F16]),
    ("head-dim-1", &[BF16]),
    ("head-dim-256", &[F16]),
    ("nan-neighbours", &[F16]),
    ("packed", &[BF16]),
    ("bias", &[F32]),
    ("dropout", &[F16]),
    ("everything-packed", &[BF16]),
    ("everything-padded", &[F16]),
    ("decode", &[BF16]),
    ("paged-splits", &[F32]),
    ("fp8-cache", &[F16]),
    ("merged-parts", &[BF16]),
    ("fp8-forward", &FP8_DTYPES),
    ("splits", &[BF16]),
    ("mixed-batch", &[F16]),
    ("narrow-values", &[BF16]),
    ("head-dim-512", &[BF16]),
    ("wide-decode", &[F16]),
    ("latent", &[F16]),
    ("top-k-fp8", &[BF16]),
    ("scattered-blocks", &[BF16]),
    ("everything-sparse", &[F16]),
    ("hidden-tiles", &[BF16]),
];

pub(super) fn all() -> Vec<Case> {
    [
        shapes::cases(),
        causes::cases(),
        gradients::cases(),
        activations::cases(),
        sequences::cases(),
        variants::cases(),
        variant_causes::cases(),
        inference::cases(),
        tails::cases(),
        five_products::cases(),
        splits::cases(),
        wide_heads::cases(),
        latent::cases(),
        sparse::cases(),
    ]
    .concat()
}

/// Standard normal numbers for the tensor of an option.
fn normals<S: ShapeBuilder>(shape: S) -> Array<f64, S::Dim> {
    Random::new(2).normals(shape)
}

/// Hides a quarter of the keys. Any byte but 0 shows one.
fn random_mask(shape: [usize; 4]) -> Array4<u8> {
    let mut random = Random::new(3);
    Array4::from_shape_simple_fn(shape, || random.pick(&[0, 1, 2, 128]))
}
