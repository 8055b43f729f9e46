//! Offsets and counts beyond 32 bits. The memory is sparse on the CPU and in the simulator.

use flash_attn_hip::conformance::download;
use flash_attn_hip::ndarray::{ArrayD, s};
use flash_attn_hip::{
    Attention, Backward, CacheLayout, DType, Device, Error, Forward, Partial, QueryPhase, Saved,
    Stream, Tensor, TensorView, TensorViewMut, merge,
};

use crate::common::calls::random;
use crate::common::{self, streams};

/// Zeros in bf16, on each device that has room for them.
fn with_buffer(elements: usize, test: impl Fn(&Stream, &mut Tensor)) {
    for stream in streams() {
        match Tensor::zeros(&stream, DType::BF16, &[elements]) {
            Err(error @ Error::OutOfMemory { .. }) => common::skip(&format!("there: {error}")),
            buffer => test(&stream, &mut buffer.unwrap()),
        }
    }
}

/// Copies on the device, as a merge of one part.
fn copy<'a>(stream: &Stream, from: impl Into<TensorView<'a>>, to: impl Into<TensorViewMut<'a>>) {
    let from = from.into();
    let &[batch, rows, heads, _] = from.shape() else { panic!("{from:?}") };
    let lse = Tensor::zeros(stream, DType::F32, &[batch, heads, rows]).unwrap();
    merge(stream, &[Partial::new(from, &lse)], Forward::new(to)).unwrap();
}

fn values(stream: &Stream, view: TensorView) -> ArrayD<f64> {
    let mut dense = Tensor::zeros(stream, view.dtype(), view.shape()).unwrap();
    copy(stream, view, &mut dense);
    download(stream, &dense).unwrap()
}

fn windowed([q, k, v]: [TensorView; 3]) -> Attention {
    Attention::new(q, k, v).window(Some(3), Some(3))
}

/// Both passes on tensors of `shape`, which lie side by side along the head dim.
fn assert_strides_change_no_bit(shape: [usize; 4], [batch, row, head]: [usize; 3]) {
    const DIM: usize = 8;
    let strides = [batch, row, head, 1].map(|stride| stride as isize);
    let last: usize =
        shape.iter().zip([batch, row, head]).map(|(size, step)| (size - 1) * step).sum();
    assert!(last > 1 << 31 && shape[3] == DIM);
    with_buffer(last + 8 * DIM, |stream, buffer| {
        let inputs = [0, 1, 2, 3].map(|seed| random(stream, seed, &shape));
        let attention = windowed([0, 1, 2].map(|n| inputs[n].view()));
        let output = attention.forward(stream).unwrap();
        let gradients = attention.backward(stream, &output, &inputs[3]).unwrap();
        let expected = [output.out, gradients.dq, gradients.dk, gradients.dv];

        for (n, input) in inputs.iter().enumerate() {
            copy(stream, input, buffer.strided_mut(n * DIM, &shape, &strides).unwrap());
        }
        let view = |n: usize| buffer.strided(n * DIM, &shape, &strides).unwrap();
        // SAFETY: no two of these share an element, and all work on them is on one stream.
        let result = |n: usize| unsafe {
            let data = view(n).as_ptr().cast_mut();
            TensorViewMut::from_raw(buffer.device(), data, DType::BF16, &shape, &strides).unwrap()
        };
        let mut state =
            Tensor::zeros(stream, DType::F32, &[shape[0], shape[2], shape[1], 2]).unwrap();
        let attention = windowed([0, 1, 2].map(view));
        attention.run(stream, Forward::new(result(4)).state(&mut state)).unwrap();
        let saved = Saved::new(view(4), &state, view(3));
        attention.run(stream, Backward::new(saved, result(5), result(6), result(7))).unwrap();
        for (n, expected) in (4..).zip(&expected) {
            assert_eq!(values(stream, view(n)), download(stream, expected).unwrap(), "{stream:?}");
        }
    });
}

const FAR: usize = (1 << 31) + 1024;

#[test]
fn sequences_more_than_2_to_the_32_bytes_apart() {
    assert_strides_change_no_bit([2, 2, 2, 8], [FAR, 128, 64]);
}

#[test]
fn rows_more_than_2_to_the_32_bytes_apart() {
    assert_strides_change_no_bit([2, 2, 2, 8], [128, FAR, 64]);
}

#[test]
fn heads_more_than_2_to_the_32_bytes_apart() {
    assert_strides_change_no_bit([2, 2, 2, 8], [128, 64, FAR]);
}

/// At the widest stride that a GPU takes without a copy.
#[test]
fn one_head_that_spans_more_than_2_to_the_32_bytes() {
    assert_strides_change_no_bit([1, 1030, 1, 8], [0, 1 << 21, 0]);
}

#[test]
fn keys_a_cache_and_a_bias_of_more_than_2_to_the_31_elements() {
    const KEYS: usize = (1 << 26) + 512;
    const SEEN: usize = 512;
    with_buffer(KEYS * 32, |stream, buffer| {
        let (q, last) = (random(stream, 0, &[1, 32, 1, 32]), random(stream, 1, &[1, SEEN, 1, 32]));
        let (key_shape, key_strides) = ([1, KEYS, 1, 32], [0, 32, 0, 1]);
        let keys = buffer.strided_mut(0, &key_shape, &key_strides).unwrap();
        copy(stream, &last, keys.narrow(1, KEYS - SEEN..KEYS).unwrap());
        let keys = buffer.strided(0, &key_shape, &key_strides).unwrap();
        // Its last row ends in those keys.
        let bias = buffer.strided(0, &[1, 1, 32, KEYS], &[0, 0, KEYS as isize, 1]).unwrap();

        let attend = |first: usize| {
            let k = keys.clone().narrow(1, first..KEYS).unwrap();
            let plain = Attention::new(&q, &k, &k).window(Some(100), Some(0));
            let biased = plain.clone().bias(bias.clone().narrow(3, first..KEYS).unwrap());
            let cached = plain.clone().cached(CacheLayout::new().max_splits(1));
            [plain, biased, cached]
                .map(|x| download(stream, &x.forward(stream).unwrap().out).unwrap())
        };
        // Every tile's size divides what is left out, so the sums keep their order.
        let (whole, end) = (attend(0), attend((KEYS - SEEN) / 768 * 768));
        assert!(whole == end && whole[0] != whole[1], "{stream:?}");
        assert!(whole.iter().flatten().all(|x| x.is_normal()), "{stream:?}");
    });
}

#[test]
fn a_cache_batch_stride_of_2_to_the_30_reaches_only_the_named_entry() {
    const STRIDE: usize = 1 << 30;
    with_buffer(3 * STRIDE + 256, |stream, buffer| {
        let (x, entry) =
            (random(stream, 0, &[1, 1, 1, 8]), Tensor::from_array(stream, &[3]).unwrap());
        let (shape, strides) = ([4, 16, 2, 8], [STRIDE as isize, 16, 8, 1]);
        let (k_cache, v_cache) =
            buffer.strided_mut(0, &shape, &strides).unwrap().split_at(2, 1).unwrap();
        let layout = CacheLayout::new().common_length(0).batch_indices(&entry);
        let out =
            Attention::new(&x, &x, &x).cached(layout).append(stream, k_cache, v_cache).unwrap().out;

        let (x, mut expected) = (download(stream, &x).unwrap(), ArrayD::zeros(&shape[..]));
        expected.slice_mut(s![3.., ..1, .., ..]).assign(&x);
        assert_eq!(values(stream, buffer.strided(0, &shape, &strides).unwrap()), expected);
        assert_eq!(download(stream, &out).unwrap(), x);
    });
}

/// A GPU copies these keys into the workspace, and the values behind them. A simulated one takes
/// minutes for that, so only one does, in the full run.
#[test]
fn a_workspace_of_more_than_2_to_the_31_elements() {
    const KEYS: usize = (1 << 23) + 256;
    for gpu in common::gpus() {
        let stream = &Stream::new(&gpu).unwrap();
        let [q, k, v] = [256, 256, 1].map(|dim| random(stream, dim as u64, &[1, 1, 1, dim]));
        let [keys, values] =
            [&k, &v].map(|x| x.strided(0, &[1, KEYS, 1, x.shape()[3]], &[0, 0, 0, 1]).unwrap());
        let attention = Attention::new(&q, keys, values).window(Some(3), Some(0));
        let mut out = random(stream, 0, v.shape());
        assert!(attention.workspace_size(stream, &Forward::new(&mut out)).unwrap() > 1 << 32);
        if !common::is_simulated(&gpu) || common::is_full_run() && gpu.info().arch == "gfx90a" {
            attention.run(stream, Forward::new(&mut out)).unwrap();
            assert_eq!(download(stream, &out).unwrap(), download(stream, &v).unwrap());
        }
    }
}

/// The CPU sets room aside for every key, and uses it only for the used ones.
#[test]
fn a_workspace_of_more_than_2_to_the_31_elements_on_the_cpu() {
    const KEYS: usize = 1 << 23;
    let stream = &Stream::new(&Device::cpu()).unwrap();
    let [q, k] = [0, 1].map(|seed| random(stream, seed, &[1, 40, 1, 256]));
    let used = Tensor::from_array(stream, &[9]).unwrap();
    let query_gradient = |count: usize| {
        let keys = k.strided(0, &[1, count, 1, 256], &[0, 0, 0, 1]).unwrap();
        let attention = Attention::new(&q, &keys, &keys).used_keys(&used);
        let output = attention.forward(stream).unwrap();
        let mut dq = random(stream, 2, q.shape());
        let mut row_terms = Tensor::zeros(stream, DType::F32, &[1, 1, 40, 4]).unwrap();
        let saved = Saved::new(&output.out, &output.state, &q).dlse(&output.lse);
        let pass = QueryPhase::new(saved, &mut dq, &mut row_terms);
        let bytes = attention.workspace_size(stream, &pass).unwrap();
        let mapping = common::mapping::Mapping::new(bytes);
        // SAFETY: the mapping has these bytes, and outlives the call.
        let workspace = unsafe {
            let data = mapping.ending_with(bytes).cast();
            TensorViewMut::from_raw(q.device(), data, DType::U8, &[bytes], &[1]).unwrap()
        };
        attention.run_with_workspace(stream, pass, workspace).unwrap();
        (bytes, download(stream, &dq).unwrap())
    };
    let ((bytes, large), (_, small)) = (query_gradient(KEYS), query_gradient(9));
    assert!(bytes > 4 << 31 && large == small && large.iter().all(|x| x.is_normal()), "{bytes}");
}
