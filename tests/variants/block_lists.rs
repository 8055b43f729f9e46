//! Block lists that are wrong or odd, calls that cannot take them, and what a GPU makes of them.

use flash_attn_hip::conformance::{Options, Results, Shape};
use flash_attn_hip::ndarray::{Array1, Array3, Array4, array, s};
use flash_attn_hip::{
    Attention, BlockLists, CacheLayout, DType, Device, Error, Forward, Stream, Tensor, Workload,
};

use crate::common;

struct Lists {
    block_size: usize,
    offsets: Array3<i32>,
    indices: Array1<i32>,
    mask_indices: Array1<i32>,
    bit_masks: Array3<u8>,
}

type Change = fn(&mut Lists);

/// The error for 130 queries on 4 heads and as many keys on 2, after checking that it came before
/// anything was written.
fn refusal(change: impl FnOnce(&mut Lists)) -> Option<String> {
    let mut lists = Lists {
        block_size: 64,
        offsets: array![[[1, 2, 2, 4]]],
        // The first and the last are in no list.
        indices: array![-7, 0, 0, 2, 99],
        mask_indices: array![99, -1, 0, -1, -7],
        bit_masks: Array3::ones((1, 64, 8)),
    };
    change(&mut lists);
    let (q, kv) = (Array4::<f32>::ones((1, 130, 4, 8)), Array4::<f32>::ones((1, 130, 2, 8)));
    let mut out = Array4::<f32>::from_elem(q.dim(), 7.0);
    let lists = BlockLists::new(lists.block_size, &lists.offsets, &lists.indices)
        .partial(&lists.mask_indices, &lists.bit_masks);
    let attention = Attention::new(&q, &kv, &kv).block_lists(lists);
    let error =
        attention.run(&Stream::new(&Device::cpu()).unwrap(), Forward::new(&mut out)).err()?;
    assert!(out.iter().all(|&x| x == 7.0), "{error}");
    Some(error.to_string())
}

#[test]
fn wrong_lists_are_refused_with_the_entry_and_its_range() {
    assert_eq!(refusal(|_| {}), None);
    let faults: [(Change, &[&str]); 14] = [
        (|x| x.block_size = 32, &["`block_size`", "it is 32", "64 or 128"]),
        (|x| x.block_size = 128, &["`block_offsets`", "[1, 1, 4]", "[1, 4, 3]"]),
        (|x| x.offsets = Array3::ones((1, 3, 4)), &["`block_offsets`", "[1, 3, 4]", "2 key heads"]),
        (|x| x.offsets[[0, 0, 0]] = -1, &["`block_offsets`", "[0, 0, 0] is -1", "from 0 to 5"]),
        (|x| x.offsets[[0, 0, 2]] = 1, &["`block_offsets`", "[0, 0, 2] is 1", "from 2 to 5"]),
        (|x| x.offsets[[0, 0, 3]] = 6, &["`block_offsets`", "[0, 0, 3] is 6"]),
        (|x| x.indices[1] = -1, &["`block_indices`", "[1] is -1", "from 0 to 2"]),
        (|x| x.indices[3] = 3, &["`block_indices`", "[3] is 3", "from 1 to 2"]),
        (|x| x.indices[3] = 0, &["`block_indices`", "[3] is 0", "once each"]),
        (|x| x.indices[2] = 2, &["`block_indices`", "[3] is 2", "rising order"]),
        (|x| x.mask_indices[2] = 1, &["`mask_indices`", "[2] is 1", "from -1 to 0"]),
        (|x| x.mask_indices[1] = -2, &["`mask_indices`", "[1] is -2"]),
        (|x| x.mask_indices = array![-1], &["`mask_indices`", "(entries,) = [5]"]),
        (|x| x.bit_masks = Array3::ones((1, 64, 64)), &["`bit_masks`", "[1, 64, 8]"]),
    ];
    for (change, words) in faults {
        let message = refusal(change).unwrap_or_default();
        assert!(words.iter().all(|word| message.contains(word)), "{words:?}: {message}");
    }
}

#[test]
fn a_packed_sequence_must_not_outgrow_its_lists() {
    let (stream, x) = (Stream::new(&Device::cpu()).unwrap(), Array4::<f32>::ones((1, 100, 1, 8)));
    let (offsets, indices) = (array![[[0, 1]]], array![0]);
    let run = |starts: Array1<i32>| {
        let lists = BlockLists::new(64, &offsets, &indices);
        Attention::new(&x, &x, &x).packed(&starts, &starts).block_lists(lists).forward(&stream)
    };
    run(array![0, 64, 100]).unwrap();
    let message = run(array![0, 65, 100]).unwrap_err().to_string();
    assert!(message.contains("65 queries") && message.contains("block lists 64"), "{message}");
}

#[test]
fn a_cache_and_fp8_refuse_them_as_supports_says() {
    for stream in common::streams() {
        let offsets = Tensor::from_array(&stream, &array![[[0, 1]]]).unwrap();
        let indices = Tensor::from_array(&stream, &array![0]).unwrap();
        for (dtype, is_cached) in [(DType::F16, true), (DType::F8E4M3, false)] {
            let x = Tensor::zeros(&stream, dtype, &[1, 64, 1, 64]).unwrap();
            let mut attention =
                Attention::new(&x, &x, &x).block_lists(BlockLists::new(64, &offsets, &indices));
            let mut workload = Workload::new(dtype, 64).block_sparse();
            if is_cached {
                (attention, workload) =
                    (attention.cached(CacheLayout::new()), workload.cached(dtype));
            }
            let error = attention.forward(&stream).unwrap_err();
            assert!(
                matches!(error, Error::InvalidArgument { argument: "block_lists", .. }),
                "{error}"
            );
            assert_eq!(stream.device().supports(workload), Err(error));
        }
    }
}

/// The output and the three gradients, for random inputs of `shape`.
fn results(stream: &Stream, dtype: DType, shape: Shape, lists: &Lists) -> Results {
    let call = crate::random_call(dtype, shape, Options::default());
    let staged = call.stage(stream).unwrap();
    let [indices, mask_indices] =
        [&lists.indices, &lists.mask_indices].map(|x| Tensor::from_array(stream, x).unwrap());
    let offsets = Tensor::from_array(stream, &lists.offsets).unwrap();
    let bit_masks = Tensor::from_array(stream, &lists.bit_masks).unwrap();
    let lists =
        BlockLists::new(lists.block_size, &offsets, &indices).partial(&mask_indices, &bit_masks);
    let results = staged.run(stream, &staged.attention().unwrap().block_lists(lists)).unwrap();
    assert_eq!(results.strays, 0, "{}", common::label(stream.device()));
    results
}

#[test]
fn on_a_gpu_a_wrong_list_gives_nan_and_touches_no_foreign_memory() {
    // The first head's lists are right, and each of these spoils the second's last.
    let faults: [Change; 12] = [
        |x| x.offsets[[0, 1, 2]] = i32::MIN,
        |x| x.offsets[[0, 1, 3]] = 1,
        |x| x.offsets[[0, 1, 3]] = 6,
        |x| x.offsets[[0, 1, 3]] = i32::MAX,
        |x| x.indices[3] = -1,
        |x| x.indices[3] = 2,
        |x| x.indices[4] = 0,
        |x| x.indices[4] = 3,
        |x| x.indices[4] = i32::MAX,
        |x| x.mask_indices[4] = 1,
        |x| x.mask_indices[4] = i32::MAX,
        |x| x.mask_indices[4] = i32::MIN,
    ];
    for stream in common::gpus().iter().map(|gpu| Stream::new(gpu).unwrap()) {
        // Those are a sparse kernel and a general one.
        for (n, change) in faults.into_iter().enumerate() {
            let dtype = [DType::BF16, DType::F32][n % 2];
            let mut lists = Lists {
                block_size: 64,
                offsets: array![[[0, 1, 2, 3], [3, 3, 3, 5]]],
                indices: array![0, 2, 1, 1, 2],
                mask_indices: array![-1, 0, -1, -1, 0],
                bit_masks: Array3::ones((1, 64, 8)),
            };
            change(&mut lists);
            let Results { out, dq, .. } =
                results(&stream, dtype, Shape::new(130, 130, 8).heads(2, 2), &lists);
            let label = format!("fault {n} on {}", common::label(stream.device()));
            assert!(out.slice(s![0, 128.., 1, ..]).iter().all(|x| x.is_nan()), "{label}");
            let others = [&out, &dq].map(|x| x.slice(s![0, .., 0, ..]));
            assert!(others.iter().flatten().all(|x| x.is_finite()), "{label}");
        }
    }
}

/// A GPU's routes have room for each entry once, so here most must do with less.
#[test]
fn heads_may_repeat_the_same_entries() {
    let lists = |heads| Lists {
        block_size: 128,
        offsets: Array3::from_shape_fn((1, heads, 2), |(.., end)| 4 * end as i32),
        indices: array![0, 2, 4, 5],
        mask_indices: array![-1, -1, 0, -1],
        bit_masks: Array3::from_elem((1, 128, 16), 0b0110_0001),
    };
    for stream in common::streams() {
        let [shared, repeated] = [1, 4]
            .map(|x| results(&stream, DType::BF16, Shape::new(40, 700, 8).heads(4, 4), &lists(x)));
        for (a, b) in
            [(shared.out, repeated.out), (shared.dq, repeated.dq), (shared.dk, repeated.dk)]
        {
            let (error, size) = ((&a - &b).pow2().sum(), a.pow2().sum());
            assert!(size > 0.0 && error <= 1e-6 * size, "{}", common::label(stream.device()));
        }
    }
}

/// It reads the headers of the routes, which `hip/base/params.h` describes.
#[test]
fn on_a_gpu_the_longest_lists_start_first() {
    const LENGTHS: [usize; 5] = [2, 5, 0, 3, 1];
    let ends =
        LENGTHS.iter().scan(0, |end, &length| Some(std::mem::replace(end, *end + length as i32)));
    let offsets = Array1::from_iter(ends.chain([11])).into_shape_with_order((1, 1, 6)).unwrap();
    let indices: Array1<i32> = LENGTHS.iter().flat_map(|&length| 0..length as i32).collect();
    for stream in common::gpus().iter().map(|gpu| Stream::new(gpu).unwrap()) {
        let [x, mut out] =
            [(); 2].map(|()| Tensor::zeros(&stream, DType::BF16, &[1, 640, 1, 64]).unwrap());
        let offsets = Tensor::from_array(&stream, &offsets).unwrap();
        let indices = Tensor::from_array(&stream, &indices).unwrap();
        let lists = BlockLists::new(128, &offsets, &indices);
        let attention = Attention::new(&x, &x, &x).block_lists(lists).batch_invariant(true);
        let mut workspace = Tensor::zeros(&stream, DType::I32, &[1024]).unwrap();
        attention.run_with_workspace(&stream, Forward::new(&mut out), &mut workspace).unwrap();

        let words = workspace.to_array::<i32>(&stream).unwrap();
        let tiles: Vec<_> = words.iter().skip(3).step_by(4).copied().collect();
        // A family's blocks own one listed block, or half of one.
        let orders: [&[i32]; 2] = [&[1, 3, 0, 4, 2], &[2, 3, 6, 7, 0, 1, 8, 9, 4, 5]];
        assert!(orders.iter().any(|x| tiles.starts_with(x)), "{}", common::label(stream.device()));
    }
}

#[test]
fn a_gpus_workspace_follows_the_entries() {
    const TOKENS: usize = 1 << 22;
    for stream in common::gpus().iter().map(|gpu| Stream::new(gpu).unwrap()) {
        let zeros = |dtype, shape: &[usize]| Tensor::zeros(&stream, dtype, shape).unwrap();
        let [x, mut out] = [(); 2].map(|()| zeros(DType::BF16, &[1, TOKENS, 1, 8]));
        let (blocks, entries) = (TOKENS / 64, TOKENS / 16);
        let (offsets, indices) =
            (zeros(DType::I32, &[1, 1, blocks + 1]), zeros(DType::I32, &[entries]));
        let attention =
            Attention::new(&x, &x, &x).block_lists(BlockLists::new(64, &offsets, &indices));
        let bytes = attention.workspace_size(&stream, &Forward::new(&mut out)).unwrap();
        assert!(bytes <= 32 * entries, "{bytes} on {}", common::label(stream.device()));
    }
}
