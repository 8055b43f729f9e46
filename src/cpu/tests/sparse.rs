//! Hidden tiles cost no products, and block lists no more memory than their tensors.

use ndarray::{Array1, Array3, Array4, s};

use super::{addresses, assert_holds, assert_same_bits, call, run_each};
use crate::conformance::{Call, InstructionSet, Kind, Options, Pattern, Random, Shape};
use crate::{Attention, Backward, BlockLists, DType, Saved, Stream};

/// The three ways to say which keys are visible.
const WAYS: [fn(&mut Options, Array4<bool>); 3] = [
    |o, visible| o.block_lists = Some(Pattern { block_size: 128, visible }),
    |o, visible| o.mask = Some(visible.mapv(u8::from)),
    |o, visible| o.bias = Some(visible.mapv(|x| if x { 0.0 } else { f64::NEG_INFINITY })),
];

/// 0 × NaN would spread through any product that these took part in.
#[test]
fn keys_in_hidden_tiles_take_part_in_no_product() {
    for (queries, is_forward_only) in [(130, false), (2, true)] {
        for way in WAYS {
            let with_hidden = |value: f64| -> Call {
                let call = call(DType::BF16, Shape::new(queries, 2000, 8).heads(2, 1), |x, o| {
                    let mut visible = Array4::from_elem((1, 1, queries, 2000), true);
                    for keys in [0..128, 256..1664, 1920..2000] {
                        visible.slice_mut(s![.., .., .., keys.clone()]).fill(false);
                        x.k.slice_mut(s![.., keys.clone(), .., ..]).fill(value);
                        x.v.slice_mut(s![.., keys, .., ..]).fill(value);
                    }
                    way(o, visible);
                });
                if is_forward_only { call.forward_only() } else { call }
            };
            let call = with_hidden(1.0);
            assert_holds(Kind::Extreme, &call);
            assert_same_bits(&call, &with_hidden(f64::NAN), 3);
        }
    }
}

#[test]
fn spans_add_in_one_order_whatever_tiles_they_skip() {
    for way in WAYS {
        let visible = Random::new(1).blocks([1, 2, 900, 900], 128);
        let call = call(DType::F32, Shape::new(900, 900, 4).heads(2, 1), |_, o| way(o, visible));
        [2, 5, 16].into_iter().for_each(|workers| assert_same_bits(&call, &call, workers));
    }
}

#[test]
fn a_block_that_very_many_lists_name_keeps_the_contract() {
    for (dtype, queries) in [(DType::F32, 40 * 64), (DType::F16, 270 * 64)] {
        let visible = Array4::from_shape_fn((1, 1, queries, 70), |(.., key)| key < 64);
        let call = call(dtype, Shape::new(queries, 70, 4), |x, o| {
            x.dout += 32.0;
            o.block_lists = Some(Pattern { block_size: 64, visible });
        });
        assert_holds(Kind::Realistic, &call);
    }
}

#[test]
fn empty_lists_give_zeros() {
    let visible = Array4::from_elem((1, 1, 70, 70), false);
    for results in run_each(&call(DType::F16, Shape::new(70, 70, 8), |_, o| WAYS[0](o, visible))) {
        let tensors = [&results.out, &results.dq, &results.dk, &results.dv];
        assert!(tensors.into_iter().flatten().all(|&x| x == 0.0));
        assert!(results.lse.iter().all(|&x| x == f64::NEG_INFINITY));
    }
}

#[test]
fn with_a_hundredth_visible_the_workspace_is_smaller_than_the_tensors() {
    const TOKENS: usize = 1 << 18;
    let (blocks, listed) = (TOKENS / 128, TOKENS / 128 / 100);
    let offsets = Array3::from_shape_fn((1, 1, blocks + 1), |(.., row)| (row * listed) as i32);
    let mut random = Random::new(0);
    let list = |_| {
        let mut list = random.permutation(blocks)[..listed].to_vec();
        list.sort_unstable();
        list.into_iter().map(|block| block as i32)
    };
    let indices: Array1<i32> = (0..blocks).flat_map(list).collect();
    for dtype in [DType::BF16, DType::F32] {
        let like_q = |index| addresses(index, dtype, [1, TOKENS, 1, 128]);
        let (x, state) = (like_q(0).0, addresses(1, DType::F32, [1, 1, TOKENS, 2]).0);
        let pass = Backward::new(Saved::new(&x, state, &x), like_q(2), like_q(3), like_q(4));
        let attention =
            Attention::new(&x, &x, &x).block_lists(BlockLists::new(128, &offsets, &indices));
        for set in InstructionSet::available(dtype) {
            let bytes =
                attention.workspace_size(&Stream::new(&set.device(8)).unwrap(), &pass).unwrap();
            assert!(bytes < 8 * TOKENS * 128 * dtype.size(), "{set}, {dtype}: {bytes}");
        }
    }
}
