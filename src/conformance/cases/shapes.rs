//! Random inputs in the shapes, options and layouts that take paths of their own.
//!
//! Between them they reach every kernel: each dtype at each size of head up to 256.

use crate::conformance::Kind::Extreme;
use crate::conformance::Placement::{Broadcast, HeadsFirst, Misaligned, Reversed, Transposed};
use crate::conformance::{Case, FLOAT_DTYPES, Quantity, Shape};

pub(super) fn cases() -> Vec<Case> {
    let cases = [
        Case::new("random", "a fault in the plain path", Shape::new(150, 270, 128)),
        Case::new("causal", "a misplaced diagonal", Shape::new(270, 270, 64).causal()),
        Case::new(
            "grouped-heads",
            "a query head paired with the wrong key head or sequence",
            Shape::new(130, 130, 32).batch(2).heads(4, 2).causal(),
        ),
        Case::new(
            "fewer-queries",
            "a causal mask that is not aligned bottom-right",
            Shape::new(70, 300, 64).causal(),
        ),
        Case::new(
            "empty-rows",
            "anything but zeros for a query that sees no key",
            Shape::new(192, 64, 64).causal(),
        ),
        // Together, its heads have enough elements for an average.
        Case::new(
            "one-query",
            "a fault in decoding",
            Shape::new(1, 100, 128).heads(32, 2).causal(),
        ),
        Case::new("one-key", "a weight that is not 1", Shape::new(70, 1, 64))
            .per_element(&Quantity::ALL),
        Case::new("head-dim-1", "a fault in the narrowest heads", Shape::new(70, 90, 1)),
        Case::new("head-dim-59", "a fault in rows of odd length", Shape::new(70, 90, 59)),
        Case::new("head-dim-160", "a fault in partly filled wide heads", Shape::new(40, 70, 160)),
        Case::new("head-dim-256", "a fault in wide heads", Shape::new(70, 100, 256).causal()),
        Case::new(
            "negative-scale",
            "a maximum or a mask applied before the sign of the scale",
            Shape::new(70, 100, 64).causal(),
        )
        .scale(-0.15),
        // The softmax is flat.
        Case::new(
            "zero-scale",
            "a masked score multiplied by zero",
            Shape::new(70, 100, 64).causal(),
        )
        .scale(0.0)
        .inputs(Extreme, |_| {}),
        Case::new(
            "strided",
            "an assumption about strides or alignment",
            Shape::new(70, 90, 64).heads(2, 2),
        )
        .placed([Misaligned, Reversed, Transposed, HeadsFirst]),
        Case::new(
            "broadcast-keys",
            "an assumption that strides are not zero",
            Shape::new(70, 90, 64).batch(2).heads(2, 2),
        )
        .placed([HeadsFirst, Broadcast, Broadcast, Transposed]),
    ];
    cases.map(|case| case.dtypes(&FLOAT_DTYPES)).into()
}
