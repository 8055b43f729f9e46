//! Block lists, and masks and biases that hide whole tiles.

use ndarray::Array4;

use super::normals;
use super::variants::everything;
use crate::conformance::{Case, FLOAT_DTYPES, Kind, Pattern, Random, Shape};

pub(super) fn cases() -> Vec<Case> {
    let shape = Shape::new(200, 330, 32);
    let cases = [
        Case::new(
            "block-lists",
            "a list of the wrong sequence, head or block of queries",
            shape.batch(2).heads(2, 1),
        )
        .block_lists(|| listed(64, Random::new(4).blocks([2, 2, 200, 330], 64))),
        Case::new(
            "scattered-blocks",
            "a jump between whole blocks that takes the wrong keys, values or head along",
            Shape::new(384, 900, 128).heads(2, 1),
        )
        .block_lists(|| {
            let visible = |(_, head, query, key)| (query / 128 + 2 * head + key / 128 * 5) % 7 < 3;
            listed(128, Array4::from_shape_fn((1, 2, 384, 900), visible))
        }),
        Case::new(
            "partial-blocks",
            "a bit mask that is misread, or that shows keys past the end",
            shape.heads(3, 1).causal(),
        )
        .block_lists(|| listed(128, Random::new(5).blocks([1, 1, 200, 330], 24))),
        Case::new(
            "everything-sparse",
            "options that work only without block lists",
            Shape::new(240, 260, 64).heads(2, 2),
        )
        .options(|o| {
            o.pack(&[(140, 190), (0, 5), (90, 60)]);
            everything(o, [1, 2, 140, 190], [1, 2, 240]);
        })
        .block_lists(|| listed(64, Random::new(7).blocks([3, 2, 140, 190], 16))),
        Case::new("hidden-tiles", "a tile that is skipped though a row sees it", shape.heads(2, 1))
            .options(|o| {
                let mask =
                    o.mask.insert(Random::new(8).blocks([1, 1, 200, 330], 110).mapv(u8::from));
                mask[[0, 0, 199, 329]] = 1;
                mask[[0, 0, 0, 96]] = 1;
                let hides = Random::new(9).blocks([1, 2, 200, 330], 128);
                let bias = normals((1, 2, 200, 330));
                o.bias = Some(bias + hides.mapv(|x| if x { 0.0 } else { f64::NEG_INFINITY }));
            }),
    ];
    // As `key-offset`, in 16 bits: fp32 has a limit only for random inputs.
    let offset = Case::new(
        "sparse-key-offset",
        "a correction of dq that counts keys which no list names",
        Shape::new(130, 330, 64),
    )
    .inputs(Kind::Realistic, |x| x.k += 64.0)
    .block_lists(|| listed(64, Random::new(6).blocks([1, 1, 130, 330], 32)));
    cases.map(|case| case.dtypes(&FLOAT_DTYPES)).into_iter().chain([offset]).collect()
}

fn listed(block_size: usize, visible: Array4<bool>) -> Pattern {
    Pattern { block_size, visible }
}
