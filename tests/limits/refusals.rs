//! What is refused before any work.

use flash_attn_hip::conformance::download;
use flash_attn_hip::{
    Append, Attention, Backward, CacheLayout, DType, Dropout, Forward, Partial, QueryPhase, Saved,
    Tensor, TensorViewMut, merge,
};

use crate::common::calls::{assert_refused, random};
use crate::common::streams;

const LONGEST_AXIS: usize = 1 << 29;

#[test]
fn sizes_beyond_the_limits() {
    for stream in streams() {
        let one = random(&stream, 0, &[1]);
        let like = |shape: [usize; 4]| one.strided(0, &shape, &[0; 4]).unwrap();
        let attend = |q, k| Attention::new(like(q), like(k), like(k)).forward(&stream);
        for axis in 0..3 {
            let mut shape = [1; 4];
            shape[axis] = LONGEST_AXIS + 1;
            assert_refused(attend(shape, [1; 4]), "q", "keep each axis to 536870912");
            assert_refused(attend([1; 4], shape), "k", "536870913");
            assert_refused(Dropout::new(0.5, 0).mask(&stream, shape), "shape", "536870913");
        }
        for shape in [[1 << 12, 1 << 12, (1 << 12) + 1, 1], [1 << 29, 0, 1 << 29, 1]] {
            assert_refused(attend(shape, shape), "q", "to 68719476736");
        }
        assert_refused(Tensor::zeros(&stream, DType::F32, &[1 << 61]), "shape", "address space");
        assert_refused(one.strided(0, &[3], &[isize::MAX]), "strides", "address space");
    }
}

#[test]
fn the_largest_sizes_return_at_once_when_there_is_nothing_to_write() {
    for stream in streams() {
        let one = random(&stream, 0, &[1]);
        let like = |shape: [usize; 4]| one.strided(0, &shape, &[0; 4]).unwrap();
        for (q, k) in [
            ([LONGEST_AXIS, 0, 128, 8], [LONGEST_AXIS, 1, 128, 8]),
            ([128, 0, LONGEST_AXIS, 8], [128, 1, LONGEST_AXIS, 8]),
            ([0, LONGEST_AXIS, 128, 8], [0, LONGEST_AXIS, 128, 8]),
        ] {
            let attention = Attention::new(like(q), like(k), like(k));
            let output = attention.forward(&stream).unwrap();
            assert_eq!(output.out.shape(), q);

            let zeros = |dtype, shape: [usize; 4]| Tensor::zeros(&stream, dtype, &shape).unwrap();
            let [mut dq, mut k_cache, mut v_cache] = [(); 3].map(|()| zeros(DType::BF16, q));
            let mut row_terms = zeros(DType::F32, [q[0], q[2], q[1], 4]);
            let saved = Saved::new(&output.out, &output.state, like(q));
            attention.run(&stream, QueryPhase::new(saved, &mut dq, &mut row_terms)).unwrap();
            // The CPU reads each sequence's length.
            if q[0] == 128 {
                let attention = Attention::new(like(q), like(q), like(q));
                let cached = attention.cached(CacheLayout::new().common_length(0));
                cached.append(&stream, &mut k_cache, &mut v_cache).unwrap();
            }
        }
    }
}

/// A view to write that the borrow checker does not see, as a framework would make.
fn alias<'a>(
    tensor: &'a Tensor,
    offset: usize,
    shape: &[usize],
    strides: &[isize],
) -> TensorViewMut<'a> {
    let view = tensor.strided(offset, shape, strides).unwrap();
    let (device, data) = (view.device(), view.as_ptr().cast_mut());
    // SAFETY: the elements are the tensor's, and only calls that overlap them get this view.
    unsafe { TensorViewMut::from_raw(device, data, view.dtype(), shape, strides).unwrap() }
}

fn whole(tensor: &Tensor) -> TensorViewMut<'_> {
    alias(tensor, 0, tensor.shape(), tensor.view().strides())
}

#[test]
fn results_that_overlap_anything() {
    const SHAPE: [usize; 4] = [1, 5, 2, 12];
    for stream in streams() {
        let stream = &stream;
        let tensors @ [q, k, a, b, c] = &[0, 1, 2, 3, 4].map(|seed| random(stream, seed, &SHAPE));
        let contents = || tensors.each_ref().map(|tensor| download(stream, tensor).unwrap());
        let before = contents();
        let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape).unwrap();
        let (lse, state) = (zeros(DType::F32, &[1, 2, 5]), zeros(DType::F32, &[1, 2, 5, 2]));
        let attention = Attention::new(q, k, k);

        assert_refused(attention.run(stream, Forward::new(whole(q))), "out", "overlaps `q`");
        let repeating = alias(a, 0, &SHAPE, &[0, 23, 12, 1]);
        assert_refused(attention.run(stream, Forward::new(repeating)), "out", "[0, 23, 12, 1]");
        let within_state = alias(&state, 1, &[1, 2, 5], &[0, 10, 2]);
        let pass = Forward::new(whole(a)).lse(within_state).state(whole(&state));
        assert_refused(attention.run(stream, pass), "state", "overlaps `lse`");

        let saved = || Saved::new(c, &state, q);
        let pass = Backward::new(saved(), whole(a), whole(b), whole(b));
        assert_refused(attention.run(stream, pass), "dv", "overlaps `dk`");
        let pass = Backward::new(saved(), whole(a), whole(c), whole(b));
        assert_refused(attention.run(stream, pass), "dk", "overlaps `out`");

        let workspace = zeros(DType::BF16, &[1 << 20]);
        let pass = Forward::new(alias(&workspace, 1000, &SHAPE, &[0, 24, 12, 1]));
        let result = attention.run_with_workspace(stream, pass, whole(&workspace));
        assert_refused(result, "workspace", "overlaps `out`");

        let cached = attention.clone().cached(CacheLayout::new().common_length(0));
        let append =
            |k_cache, v_cache| Append::new(whole(k_cache), whole(v_cache), Forward::new(whole(c)));
        assert_refused(cached.run(stream, append(a, a)), "v_cache", "overlaps `k_cache`");
        assert_refused(cached.run(stream, append(k, a)), "k_cache", "overlaps `k`");

        let merged = merge(stream, &[Partial::new(a, &lse)], Forward::new(whole(a)));
        assert_refused(merged, "out", "overlaps `out`");
        assert_eq!(contents(), before);
    }
}
