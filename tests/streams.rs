//! Ordering and lifetimes on GPUs. The simulator runs work as late as it may, so a missing wait
//! fails every time there.

mod common;

use flash_attn_hip::conformance::download;
use flash_attn_hip::ndarray::ArrayD;
use flash_attn_hip::{
    Attention, Backward, DType, Error, Forward, Saved, Stream, Tensor, TensorView, TensorViewMut,
    bf16,
};

const SHAPE: [usize; 4] = [1, 33, 2, 32];

fn random(stream: &Stream, seed: u64) -> Tensor {
    common::calls::random(stream, seed, &SHAPE)
}

fn attend(stream: &Stream, x: &Tensor, out: &mut Tensor) {
    Attention::new(x, x, x).run(stream, Forward::new(out)).unwrap();
}

fn attended(stream: &Stream, x: &Tensor) -> ArrayD<f64> {
    download(stream, &Attention::new(x, x, x).forward(stream).unwrap().out).unwrap()
}

#[test]
fn a_read_waits_for_a_write_on_another_stream() {
    for gpu in common::gpus() {
        let [first, second] = [(); 2].map(|()| Stream::new(&gpu).unwrap());
        let [x, mut y, mut z] = [0, 1, 2].map(|seed| random(&first, seed));
        attend(&first, &x, &mut y);
        attend(&second, &y, &mut z);
        assert_eq!(download(&second, &z).unwrap(), attended(&first, &y));
    }
}

#[test]
fn a_write_waits_for_a_read_on_another_stream() {
    for gpu in common::gpus() {
        let [first, second] = [(); 2].map(|()| Stream::new(&gpu).unwrap());
        let [mut x, mut y, other] = [0, 1, 2].map(|seed| random(&first, seed));
        let expected = attended(&first, &x);
        attend(&first, &x, &mut y);
        attend(&second, &other, &mut x);
        second.synchronize().unwrap();
        assert_eq!(download(&first, &y).unwrap(), expected);
    }
}

#[test]
fn a_refill_waits_for_a_read_and_keeps_the_address() {
    for device in common::devices() {
        let [first, second] = [(); 2].map(|()| Stream::new(&device).unwrap());
        let [mut x, mut y, other] = [0, 1, 2].map(|seed| random(&first, seed));
        let (expected, address) = (attended(&first, &x), x.view().as_ptr());
        let new = other.to_array::<bf16>(&first).unwrap();
        attend(&first, &x, &mut y);
        x.copy_from(&second, &new).unwrap();
        assert_eq!(download(&first, &y).unwrap(), expected);
        assert_eq!(x.view().as_ptr(), address);

        for refused in [x.copy_from(&first, new.t()), x.copy_from(&first, &new.mapv(f32::from))] {
            assert!(matches!(refused, Err(Error::InvalidArgument { argument: "array", .. })));
        }
        assert_eq!(x.to_array::<bf16>(&first).unwrap(), new);
    }
}

#[test]
fn inputs_and_the_stream_may_be_dropped_under_a_kernel() {
    for gpu in common::gpus() {
        let [first, second] = [(); 2].map(|()| Stream::new(&gpu).unwrap());
        let [x, mut y] = [0, 1].map(|seed| random(&first, seed));
        let expected = attended(&first, &x);
        attend(&first, &x, &mut y);
        drop((x, first));
        assert_eq!(download(&second, &y).unwrap(), expected);
    }
}

/// The tensor as a framework would hand it over.
///
/// # Safety
///
/// As [`TensorViewMut::from_raw`].
unsafe fn raw_mut<'a>(tensor: &Tensor) -> TensorViewMut<'a> {
    let view = tensor.view();
    let (device, data) = (view.device(), view.as_ptr().cast_mut());
    // SAFETY: see above.
    unsafe { TensorViewMut::from_raw(device, data, view.dtype(), view.shape(), view.strides()) }
        .unwrap()
}

#[test]
fn a_frameworks_pointers_and_stream_are_used_without_allocating_or_waiting() {
    let Some(gpu) = common::simulated("gfx950") else { return };
    let own = Stream::new(&gpu).unwrap();
    let [x, out, dq, dk, dv] = [0, 1, 2, 3, 4].map(|seed| random(&own, seed));
    let state = Tensor::zeros(&own, DType::F32, &[1, 2, 33, 2]).unwrap();
    let workspace = Tensor::zeros(&own, DType::U8, &[4096]).unwrap();

    let before = common::simulator::blocking_calls();
    // SAFETY: the tensors and the stream outlive the work, and all of it is on that one stream.
    unsafe {
        let raw = |tensor: &Tensor| {
            let view = tensor.view();
            TensorView::from_raw(
                gpu.id(),
                view.as_ptr(),
                view.dtype(),
                view.shape(),
                view.strides(),
            )
            .unwrap()
        };
        let stream = Stream::from_raw(&gpu, own.as_raw().unwrap()).unwrap();
        let attention = Attention::new(raw(&x), raw(&x), raw(&x));
        attention.run(&stream, Forward::new(raw_mut(&out)).state(raw_mut(&state))).unwrap();
        let saved = Saved::new(raw(&out), raw(&state), raw(&x));
        let pass = || Backward::new(saved.clone(), raw_mut(&dq), raw_mut(&dk), raw_mut(&dv));
        let refused = attention.run(&stream, pass());
        assert!(matches!(refused, Err(Error::InvalidArgument { argument: "workspace", .. })));
        attention.run_with_workspace(&stream, pass(), raw_mut(&workspace)).unwrap();
    }
    assert_eq!(common::simulator::blocking_calls(), before);

    let attention = Attention::new(&x, &x, &x);
    let expected = attention.backward(&own, &attention.forward(&own).unwrap(), &x).unwrap();
    for (got, expected) in [(&dq, &expected.dq), (&dk, &expected.dk), (&dv, &expected.dv)] {
        assert_eq!(download(&own, got).unwrap(), download(&own, expected).unwrap());
    }
    assert!(common::simulator::blocking_calls() > before);
}
