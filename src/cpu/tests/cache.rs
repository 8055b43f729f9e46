//! Decoding, which has kernels of its own, and the forward pass on a cache of fp8.

use super::{assert_holds, assert_same_bits, call, calls, placed};
use crate::DType;
use crate::conformance::{Cache, FLOAT_DTYPES, Kind, Placement, Shape};

#[test]
fn every_count_of_rows_around_the_edges_of_vectors() {
    for (queries, heads, dim) in
        [(1, 1, 128), (2, 1, 72), (1, 3, 57), (1, 4, 256), (3, 3, 80), (40, 1, 40)]
    {
        let shape = Shape::new(queries, 77, dim).heads(2 * heads, 2).causal();
        for dtype in FLOAT_DTYPES {
            let call = call(dtype, shape, |_, x| x.softcap = (heads == 3).then_some(2.0));
            for fp8 in [None, Some(DType::F8E4M3)] {
                let cached =
                    call.clone().through(Cache { fp8, splits: Some(2), ..Cache::default() });
                assert_holds(Kind::Random, &cached.unwrap().with_fp32_results());
            }
        }
    }
}

#[test]
fn neither_threads_nor_strides_change_a_bit() {
    for call in calls(Shape::new(1, 2200, 64).heads(16, 4)) {
        let cache = Cache { splits: Some(2), ..Cache::default() };
        let [dense, scattered] =
            [call.clone(), placed(&call, Placement::Scattered)].map(|x| x.through(cache).unwrap());
        assert_same_bits(&dense, &scattered, 3);
    }
}
