//! Block lists that are wrong, and devices and calls that cannot take them.

use flash_attn_hip::ndarray::{Array1, Array3, Array4, array};
use flash_attn_hip::{
    Attention, BlockLists, CacheLayout, DType, Device, DeviceId, Error, Forward, Stream, Tensor,
    Workload,
};

use crate::common;

/// For 130 queries on 4 heads, and as many keys on 2.
struct Lists {
    block_size: usize,
    offsets: Array3<i32>,
    indices: Array1<i32>,
    mask_indices: Array1<i32>,
    bit_masks: Array3<u8>,
}

/// The error, after checking that it came before anything was written.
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
    type Change = fn(&mut Lists);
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
fn a_cache_and_a_gpu_refuse_them_as_supports_says() {
    for stream in common::streams() {
        let x = Tensor::zeros(&stream, DType::F16, &[1, 64, 1, 64]).unwrap();
        let offsets = Tensor::from_array(&stream, &array![[[0, 1]]]).unwrap();
        let indices = Tensor::from_array(&stream, &array![0]).unwrap();
        let attention =
            Attention::new(&x, &x, &x).block_lists(BlockLists::new(64, &offsets, &indices));

        let answer = stream.device().supports(Workload::new(DType::F16, 64).block_sparse());
        assert_eq!(answer.is_ok(), stream.device().id() == DeviceId::Cpu);
        let words = |error: Error| error.to_string();
        assert_eq!(attention.forward(&stream).map(drop).map_err(words), answer.map_err(words));

        let error = attention.cached(CacheLayout::new()).forward(&stream).unwrap_err();
        assert!(matches!(error, Error::InvalidArgument { argument: "block_lists", .. }), "{error}");
    }
}
