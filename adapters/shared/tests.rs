//! Both orders of work on simulated GPUs, with a framework that is nothing but a stream and a pool.
//!
//! The simulator runs a stream's work only when something waits for it, and faults on freed memory.
//! So a missing wait, or a buffer that is dropped too early, fails every time.

use std::env;
use std::io::{self, Write};
use std::sync::Arc;

use flash_attn_hip::ndarray::{Array, ArrayD, IxDyn};
use flash_attn_hip::{DType, Device, DeviceId, Stream, Tensor, TensorView, TensorViewMut, bf16};

use super::gpu_memory::Allocation;
use super::{Call, Error, Input, Layout, Place, Queue};

struct Framework {
    stream: Arc<Stream>,
    queue: Queue,
}

impl Framework {
    /// On each simulated GPU, with its stream in the open and with a private one.
    fn all() -> Vec<Self> {
        if env::var_os("FLASH_SIM_ARCHS").is_none() {
            assert!(env::var_os("CI").is_none(), "CI is set, but there are no simulated GPUs");
            // The test harness would swallow `eprintln!`.
            writeln!(io::stderr(), "skipped on GPUs: run scripts/test-adapters").unwrap();
            return Vec::new();
        }
        let on = |id| {
            let stream = Arc::new(Stream::new(&Device::open(id).unwrap()).unwrap());
            // SAFETY: the framework keeps the stream, and a `Tensor` is freed after its work there.
            let within = unsafe { Queue::within(id, stream.as_raw().unwrap()) };
            let own = stream.clone();
            let beside = Queue::beside(id, move || Ok(own.synchronize()?));
            [within, beside].map(|queue| Self { stream: stream.clone(), queue: queue.unwrap() })
        };
        [DeviceId::Hip(0), DeviceId::Cuda(0)].into_iter().flat_map(on).collect()
    }
}

impl Place for Framework {
    type Buffer = Tensor;

    fn queue(&self) -> &Queue {
        &self.queue
    }

    /// The zeros are still queued when this returns, as the last user of pooled memory may be.
    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Tensor, Error> {
        Ok(Tensor::zeros(&self.stream, dtype, shape)?)
    }

    fn view_mut<'a>(&'a self, buffer: &'a mut Tensor) -> Result<TensorViewMut<'a>, Error> {
        let whole = buffer.view();
        let layout = Layout { offset: 0, shape: whole.shape(), strides: whole.strides() };
        // SAFETY: the buffer is borrowed for as long, and only `run` gets the view.
        unsafe { allocation_of(buffer).view_mut(Input::Out, layout) }
    }
}

fn allocation_of(tensor: &Tensor) -> Allocation {
    let (view, dtype) = (tensor.view(), tensor.dtype());
    let bytes = tensor.shape().iter().product::<usize>() * dtype.size();
    Allocation { device: view.device(), address: view.as_ptr().expose_provenance(), bytes, dtype }
}

/// A view that, like a framework's, does not know the streams that use its memory.
fn raw_view<'a>(input: Input, tensor: &'a Tensor) -> Result<TensorView<'a>, Error> {
    let whole = tensor.view();
    let layout = Layout { offset: 0, shape: whole.shape(), strides: whole.strides() };
    // SAFETY: the tensor is borrowed for as long, and only `run` gets the view.
    unsafe { allocation_of(tensor).view(input, layout) }
}

fn wave(stream: &Stream, shape: &[usize], frequency: f32) -> Tensor {
    let values = (0..shape.iter().product()).map(|x: usize| (frequency * x as f32).sin());
    let values = Array::from_iter(values.map(bf16::from_f32)).into_shape_with_order(IxDyn(shape));
    Tensor::from_array(stream, &values.unwrap()).unwrap()
}

fn read(stream: &Stream, tensor: &Tensor) -> ArrayD<bf16> {
    tensor.to_array(stream).unwrap()
}

#[test]
fn both_passes_give_the_librarys_bits_though_tensors_are_dropped_at_once() -> Result<(), Error> {
    for framework in Framework::all() {
        let stream = &*framework.stream;
        // A head dim that is no multiple of 8 is staged, and so needs a workspace.
        let [q, k, v, dout] = [0.1, 0.2, 0.3, 0.4].map(|x| wave(stream, &[1, 70, 2, 60], x));
        let attention = flash_attn_hip::Attention::new(&q, &k, &v);
        let output = attention.forward(stream)?;
        let exact = attention.backward(stream, &output, &dout)?;
        let exact = [output.out, exact.dq, exact.dk, exact.dv].map(|x| read(stream, &x));

        let mut call = Call::new(q, k, v);
        let results = call.try_map(raw_view)?.forward(&framework, None, true)?;
        call.tensors.extend(results.saved);
        call.tensors.extend([(Input::Out, results.out), (Input::OutGradient, dout)]);
        let is_wanted = |input| call.tensors.contains_key(&input);
        let gradients = call.try_map(raw_view)?.backward(&framework, is_wanted)?;
        let out = call.tensors.remove(&Input::Out);
        if let Queue::Beside { .. } = framework.queue {
            drop(call);
        }
        let got: Vec<_> = out.iter().chain(gradients.values()).map(|x| read(stream, x)).collect();
        assert_eq!(got, exact);
    }
    Ok(())
}

#[test]
fn a_pass_comes_after_the_work_that_the_framework_has_queued() -> Result<(), Error> {
    for framework in Framework::all() {
        let stream = &*framework.stream;
        let x = wave(stream, &[1, 40, 2, 64], 0.1);
        let smoothed = || flash_attn_hip::Attention::new(&x, &x, &x).forward_only(stream);
        let values = smoothed()?.out;
        let exact = flash_attn_hip::Attention::new(&x, &x, &values).forward_only(stream)?.out;
        let exact = read(stream, &exact);

        let still_queued = smoothed()?.out;
        let call = Call::new(&x, &x, &still_queued);
        let results =
            call.try_map(|input, x| raw_view(input, x))?.forward(&framework, None, true)?;
        assert_eq!(read(stream, &results.out), exact);
    }
    Ok(())
}

#[test]
fn a_view_starts_at_its_offset_and_stays_in_its_allocation() {
    let allocation =
        Allocation { device: DeviceId::Hip(0), address: 1024, bytes: 48, dtype: DType::F32 };
    let address = |offset, shape, strides| {
        // SAFETY: nothing runs on the view.
        let view = unsafe { allocation.view(Input::Key, Layout { offset, shape, strides }) };
        view.map(|view| view.as_ptr().addr()).map_err(|error| error.to_string())
    };
    assert_eq!(address(1, &[3, 3], &[4, 1]), Ok(1028));
    assert_eq!(address(11, &[3, 4], &[-4, -1]), Ok(1068));
    assert_eq!(address(usize::MAX, &[0, 4], &[4, 1]), Ok(1024));
    for (offset, strides) in [(1, &[4, 1]), (7, &[-4, 1]), (0, &[isize::MAX, 1 << 62])] {
        let error = address(offset, &[3, 4], strides).unwrap_err();
        assert!(error.starts_with("invalid `k`: the shape [3, 4]"), "{error}");
        assert!(error.ends_with("leaves its storage; make it contiguous"), "{error}");
    }
}
