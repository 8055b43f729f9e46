//! A program against all of the released API. That it compiles is the test: add lines for new items,
//! and never change one.

#![allow(dead_code, reason = "it is only compiled")]

use std::ffi::c_void;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use flash_attn_hip::ndarray::{Array1, Array3, Array4, ArrayD, ArrayView4, s};
use flash_attn_hip::reference::{self, Reference};
use flash_attn_hip::{
    Alignment, Append, Attention, Backward, BackwardAlgorithm, BlockLists, CacheLayout, DType,
    Device, DeviceId, DeviceInfo, Dropout, Element, Error, F8E4M3, F8E4M3Fnuz, Forward, Gradients,
    KeyValuePhase, Output, Partial, Pass, QueryPhase, Result, Rotary, Saved, Stream, Tensor,
    TensorView, TensorViewMut, Threads, Workload, bf16, f16, merge,
};

macro_rules! implement {
    ($bound:ident: $($type:ty),+) => {$(const _: () = $bound::<$type>();)+};
}
const fn shared<T: Debug + Send + Sync>() {}
const fn cloned<T: Clone + Debug + Send + Sync>() {}
const fn key<T: Copy + Debug + Eq + Hash + Send + Sync>() {}
const fn shown<T: Display>() {}
const fn compared<T: Eq>() {}
const fn defaulted<T: Default>() {}
const fn failure<T: std::error::Error + 'static>() {}
const fn element<T: Element + Debug + Default + PartialEq + bytemuck::Pod>() {}
const fn pass<T: Pass + Debug + Send + Sync>() {}
const fn pool<T: Threads>() {}

implement!(shared: Stream, Tensor, TensorViewMut, Output, Gradients);
implement!(cloned: Attention, CacheLayout, Rotary, Dropout, Partial, Saved, TensorView, Device);
implement!(cloned: DeviceInfo, Error, Reference, reference::Output, reference::Gradients);
implement!(key: Alignment, DType, DeviceId, Workload);
implement!(key: BackwardAlgorithm);
implement!(shown: DType, DeviceId);
implement!(compared: DeviceInfo, Error);
implement!(defaulted: Alignment, CacheLayout);
implement!(failure: Error);
implement!(element: f16, bf16, f32, F8E4M3, F8E4M3Fnuz, u8, i32, u64);
implement!(pass: Forward, Backward, QueryPhase, KeyValuePhase, Append);
implement!(pool: rayon::ThreadPool, OneThread);

struct OneThread;

impl Threads for OneThread {
    fn count(&self) -> usize {
        1
    }

    fn run(&self, _: usize, work: &(dyn Fn() + Sync)) {
        work();
    }
}

fn devices(name: &str) -> Result<()> {
    let [_, _, id] = [DeviceId::Hip(0u32), DeviceId::Cuda(0u32), name.parse()?];
    let [_, _, _, device] =
        [Device::cpu(), Device::cpu_on(Arc::new(OneThread)), Device::best()?, Device::open(id)?];
    let _: (Vec<DeviceInfo>, bool) = (Device::list()?, device.id() == DeviceId::Cpu);
    let DeviceInfo { id, name, arch, processors, .. } = device.info();
    let _: (DeviceId, String, String, usize) = (id, name, arch, processors);
    device.supports(Workload::new(DType::BF16, 1usize).latent(DType::BF16))?;
    device.supports(Workload::new(DType::BF16, 1usize).block_sparse())?;
    device.supports(Workload::new(DType::F16, 1usize).value_dim(1usize).cached(DType::F8E4M3))
}

fn streams(device: &Device) -> Result<()> {
    let _: unsafe fn(&Device, *mut c_void) -> Result<Stream> = Stream::from_raw;
    let stream = Stream::new(device)?;
    let _: (Option<*mut c_void>, &Device) = (stream.as_raw(), stream.device());
    let _: Duration = stream.time(|| Ok(()))?;
    stream.synchronize()
}

fn elements() {
    use DType::*;
    const _: [DType; 9] = [F16, BF16, F32, U8, I32, U64, F8E4M3, F8E4M3Fnuz, f32::DTYPE];
    const _: (usize, &str, bool) = (F16.size(), F16.name(), F16.is_fp8());
}

fn fp8() {
    const _: F8E4M3 = F8E4M3::from_bits(F8E4M3::MAX.to_bits());
    const _: F8E4M3Fnuz = F8E4M3Fnuz::from_bits(F8E4M3Fnuz::MAX.to_bits());
    let _: [f32; 2] = [F8E4M3::from_f32(0f32).to_f32(), F8E4M3Fnuz::from_f32(0f32).to_f32()];
}

fn errors(error: Error) {
    match error {
        Error::InvalidArgument { argument, reason, fix, .. } => {
            let _: (&'static str, String, String) = (argument, reason, fix);
        }
        Error::Unsupported { device, reason, fix, .. } => {
            let _: (DeviceId, String, String) = (device, reason, fix);
        }
        Error::DeviceUnavailable { reason, fix, .. } => {
            let _: [String; 2] = [reason, fix];
        }
        Error::OutOfMemory { device, bytes, .. } => {
            let _: (DeviceId, usize) = (device, bytes);
        }
        Error::Runtime { call, code, description, .. } => {
            let _: (&'static str, i32, String) = (call, code, description);
        }
        _ => {}
    }
}

fn tensors(stream: &Stream, array: Array4<f32>, shape: &[usize], strides: &[isize]) -> Result<()> {
    let mut tensor = Tensor::zeros(stream, DType::F32, shape)?;
    tensor.copy_from(stream, &array)?;
    let _: ArrayD<f32> = Tensor::from_array(stream, array.view())?.to_array::<f32>(stream)?;
    let _: (DeviceId, DType, &[usize]) = (tensor.device(), tensor.dtype(), tensor.shape());
    let _: [TensorView; 2] = [tensor.view(), tensor.strided(0usize, shape, strides)?];
    let _: TensorViewMut = tensor.view_mut();
    let _: TensorViewMut = tensor.strided_mut(0usize, shape, strides)?;
    Ok(())
}

fn views(view: TensorView, mut result: TensorViewMut, array: &mut Array4<f32>) -> Result<()> {
    type FromRaw<Data, View> = unsafe fn(DeviceId, Data, DType, &[usize], &[isize]) -> Result<View>;
    let _: FromRaw<*const c_void, TensorView> = TensorView::from_raw;
    let _: FromRaw<*mut c_void, TensorViewMut> = TensorViewMut::from_raw;
    let _: [TensorView; 3] = [(&view).into(), (&*array).into(), array.view().into()];
    let _: TensorViewMut = array.view_mut().into();
    let _: TensorViewMut = array.into();

    let view: TensorView = view.permute(&[0usize])?.narrow(0usize, 0..1usize)?;
    let _: (DeviceId, DType, *const c_void) = (view.device(), view.dtype(), view.as_ptr());
    let _: (&[usize], &[isize]) = (view.shape(), view.strides());
    let part = result.reborrow().permute(&[0usize])?.narrow(0usize, 0..1usize)?;
    let _: (TensorViewMut, TensorViewMut) = part.split_at(0usize, 1usize)?;
    Ok(())
}

fn options(x: &Tensor) -> Attention<'_> {
    let _: Attention =
        Attention::new(x, x, x).block_lists(BlockLists::new(1usize, x, x).partial(x, x));
    let _: Attention = Attention::latent(x, x, 1usize).cached(CacheLayout::new().indices(x));
    let layout = CacheLayout::new().lengths(x).common_length(0usize).left_padding(x);
    let layout = layout.batch_indices(x).block_table(x).max_splits(1usize);
    Attention::new(x, x, x)
        .causal(true)
        .window(Some(1usize), None::<usize>)
        .alignment(Alignment::TopLeft)
        .alignment(Alignment::BottomRight)
        .scale(1f32)
        .softcap(1f32)
        .alibi(x)
        .bias(x)
        .learned_bias(x)
        .mask(x)
        .sinks(x)
        .dropout(Dropout::new(0f32, 0u64))
        .packed(x, x)
        .used_queries(x)
        .used_keys(x)
        .q_descale(x)
        .k_descale(x)
        .v_descale(x)
        .cached(layout.rotary(Rotary::halves(x, x)).rotary(Rotary::interleaved(x, x)))
}

fn allocating(stream: &Stream, x: &Tensor, [k, v]: &mut [Tensor; 2]) -> Result<()> {
    let attention = options(x);
    let output: Output = attention.forward(stream)?;
    let _: Gradients = attention.backward(stream, &output, x)?;
    let Gradients { dq, dk, dv, dbias, dsinks, .. } =
        attention.backward_from(stream, Saved::new(x, x, x).dlse(x))?;
    let Output { out, lse, state, .. } = attention.append(stream, &mut *k, v)?;
    let _: ([Tensor; 6], [Option<Tensor>; 2]) = ([out, lse, state, dq, dk, dv], [dbias, dsinks]);

    let dropout = Dropout::with_seed_in(0f32, x);
    let _: Tensor = dropout.mask(stream, [1usize; 4])?;
    dropout.write_packed_mask(stream, x, &mut *k)?;
    dropout.write_mask(stream, k)
}

fn in_place<'a>(stream: &Stream, x: &'a Tensor, to: impl Fn() -> &'a mut Tensor) -> Result<()> {
    let (attention, saved) = (options(x), Saved::new(x, x, x));
    let forward = || Forward::new(to()).lse(to()).state(to());
    let _: usize = attention.workspace_size(stream, &forward())?;
    attention.run_with_workspace(stream, forward(), to())?;
    attention.run(stream, Append::new(to(), to(), forward()))?;
    attention
        .run(stream, Backward::new(saved.clone(), to(), to(), to()).dbias(to()).dsinks(to()))?;
    attention.run(stream, QueryPhase::new(saved, to(), to()).partial_keys(to()))?;
    attention.run(stream, KeyValuePhase::new(x, x, x, to(), to()).dbias(to()).dsinks(to()))?;

    const { assert!(Partial::MAX_PER_MERGE >= 32) };
    merge(stream, &[Partial::new(x, x), Partial::with_state(&attention, x, x)], forward())
}

fn five_products(attention: Attention, stream: &Stream, [x, y]: [&mut Tensor; 2]) -> Result<()> {
    use BackwardAlgorithm::{Fastest, FiveProducts, TwoPhases};
    let attention = [Fastest, FiveProducts, TwoPhases].into_iter().fold(
        attention.workspace_limit(1usize).batch_invariant(false),
        Attention::backward_algorithm,
    );
    let _: Option<[usize; 4]> = attention.residual_shape(stream)?;
    let output: Output = attention.forward_only(stream)?;
    let _: Saved = output.saved(&*x).residual(&*y);
    attention.run(stream, Forward::new(x).residual(y))
}

fn float64<'a>(x: ArrayView4<'a, f64>, bytes: ArrayView4<'a, u8>, rows: &[i32]) -> Result<()> {
    let plain = Reference::new(x, x, x)?.causal(true).window(Some(1usize), None::<usize>);
    let exact = plain
        .alignment(Alignment::TopLeft)
        .scale(1f64)
        .softcap(1f64)?
        .packed(rows, rows)?
        .used_queries(rows)?
        .used_keys(rows)?
        .alibi(x.slice_move(s![0, 0, .., ..]))?
        .bias(x)?
        .mask(bytes)?
        .sinks(x.slice_move(s![0, 0, 0, ..]))?
        .dropout(0f64, bytes)?
        .dlse(x.slice_move(s![0, .., .., ..]))?;
    let reference::Output { out, lse, .. } = exact.forward();
    let reference::Gradients { dq, dk, dv, dbias, dsinks, .. } = exact.backward(x)?;
    let _: ([Array4<f64>; 4], Array3<f64>) = ([out, dq, dk, dv], lse);
    let _: (Option<Array4<f64>>, Option<Array1<f64>>) = (dbias, dsinks);
    Ok(())
}
