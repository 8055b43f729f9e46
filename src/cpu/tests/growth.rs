//! Work that must follow the sum of the sequences' lengths, and not their count times the longest.

use std::cell::Cell;

use ndarray::Array4;

use super::{call, run, sets_for};
use crate::DType;
use crate::conformance::Shape;

thread_local! {
    static LOOKUPS: Cell<usize> = const { Cell::new(0) };
}

/// Called whenever this thread looks a sequence up, which all work on one starts with.
pub fn count_lookup() {
    LOOKUPS.set(LOOKUPS.get() + 1);
}

/// Those of both passes over `n` sequences of one token, with one of `n` amid them.
fn lookups(n: usize, bias: impl Fn(usize) -> [usize; 4]) -> usize {
    let starts: Vec<_> = (0..=n / 2).chain(n / 2 + n..=2 * n).map(|start| start as i32).collect();
    let call = call(DType::F16, Shape::new(2 * n, 2 * n, 2).heads(2, 1), |_, options| {
        options.packed = Some([starts.clone(), starts]);
        options.window = [Some(3); 2];
        options.bias = Some(Array4::zeros(bias(n)));
    });
    let before = LOOKUPS.get();
    run(&call, sets_for(&call).next().unwrap(), 1);
    LOOKUPS.get() - before
}

#[test]
fn the_gradient_of_a_shared_bias_is_linear_in_the_sequences() {
    let shapes: [fn(usize) -> [usize; 4]; 4] =
        [|n| [1, 1, n, 1], |n| [1, 2, n, 1], |n| [1, 1, 1, n], |n| [n + 1, 1, 1, 1]];
    for shape in shapes {
        let [few, many] = [256, 2560].map(|n| lookups(n, shape));
        assert!(few > 256 && many <= 10 * few, "{few} and {many} for {:?}", shape(256));
    }
}
