//! How the workspace grows.

use ndarray::{Array1, Array4};

use super::addresses;
use crate::conformance::InstructionSet;
use crate::{Attention, Backward, DType, Forward, Saved, Stream, TensorView};

/// The bytes that one thread needs for one head, forward and backward.
fn sizes(
    set: InstructionSet,
    dtype: DType,
    [tokens, dim]: [usize; 2],
    starts: Option<&Array1<i32>>,
    bias: Option<&Array4<f32>>,
) -> [usize; 2] {
    let like_q = |index| addresses(index, dtype, [1, tokens, 1, dim]);
    let [x, state]: [TensorView; 2] =
        [like_q(0), addresses(1, DType::F32, [1, 1, tokens, 2])].map(|view| view.0);

    let mut attention = Attention::new(&x, &x, &x);
    let mut backward = Backward::new(Saved::new(&x, state, &x), like_q(2), like_q(3), like_q(4));
    if let Some(starts) = starts {
        attention = attention.packed(starts, starts);
    }
    if let Some(bias) = bias {
        attention = attention.bias(bias);
        backward = backward.dbias(addresses(5, DType::F32, bias.dim().into()));
    }
    let stream = Stream::new(&set.device(1)).unwrap();
    let forward = attention.workspace_size(&stream, &Forward::new(like_q(2)));
    [forward, attention.workspace_size(&stream, &backward)].map(Result::unwrap)
}

#[test]
fn it_is_constant_forward_and_linear_backward() {
    for (dtype, dim) in [(DType::BF16, 64), (DType::F32, 256)] {
        for set in InstructionSet::available(dtype) {
            let [short, long] = [3 << 12, 1 << 24].map(|n| sizes(set, dtype, [n, dim], None, None));
            let most = if set.to_string().starts_with("amx") { 5 << 19 } else { 5 << 18 };
            assert!(short[0] == long[0] && long[0] < most, "{set}: {short:?}, {long:?}");
            assert!(long[1] >> 24 <= 1400 + 24 * dim, "{long:?}");
        }
    }
}

#[test]
fn it_follows_the_longest_sequence_and_not_the_bias() {
    for set in InstructionSet::available(DType::BF16) {
        let sizes = |tokens, starts, bias| sizes(set, DType::BF16, [tokens, 64], starts, bias);
        let starts = (0..=80_000).map(|sequence| 16 * sequence).collect();
        assert_eq!(sizes(16 * 80_000, Some(&starts), None), sizes(16, None, None));

        let bias = Array4::zeros([1, 1, 1, 1024]);
        let [with, without] = [Some(&bias), None].map(|bias| sizes(1024, None, bias));
        assert!(with[1] <= without[1] + (32 << 10), "{with:?}, {without:?}");
    }
}
