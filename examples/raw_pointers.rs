//! Both passes on a framework's own memory and stream, which here come straight from HIP.
//!
//! `scripts/sim gfx90a cargo run --example raw_pointers` runs it without a GPU.

use std::error::Error;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

use flash_attn_hip::{
    Attention, Backward, DType, Device, DeviceId, Forward, Saved, Stream, TensorView,
    TensorViewMut, Workload, bf16,
};
use libloading::Library;

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type Pointer = *mut c_void;

const GPU: DeviceId = DeviceId::Hip(0);
const BATCH: usize = 1;
const HEADS: usize = 2;
const SEQ: usize = 64;
const DIM: usize = 64;
const ELEMENTS: usize = BATCH * HEADS * SEQ * DIM;

fn main() -> std::result::Result<(), String> {
    attend().map_err(|error| error.to_string())
}

fn attend() -> Result<()> {
    // The framework starts first, so that the library finds its copy of the runtime.
    let framework = Framework::start()?;
    let device = Device::open(GPU)?;
    device.supports(Workload::new(DType::BF16, DIM))?;
    // SAFETY: this is a stream of that device, and it is never destroyed.
    let stream = unsafe { Stream::from_raw(&device, framework.stream)? };

    // The framework keeps the heads first. Strides turn that into (batch, seq, heads, dim).
    let (shape, strides) = ([BATCH, SEQ, HEADS, DIM], [HEADS * SEQ * DIM, DIM, SEQ * DIM, 1]);
    let input = |frequency: f32| -> Result<TensorView> {
        let wave = (0..ELEMENTS).map(|index| bf16::from_f32((frequency * index as f32).sin()));
        let data = framework.upload(&wave.collect::<Vec<_>>())?;
        let strides = strides.map(usize::cast_signed);
        // SAFETY: all these elements have been written, and nothing frees or changes them.
        Ok(unsafe { TensorView::from_raw(GPU, data, DType::BF16, &shape, &strides)? })
    };
    let (q, k, v, dout) = (input(0.1)?, input(0.2)?, input(0.3)?, input(0.4)?);
    let like_q = || Allocation::new(&framework, DType::BF16, &shape, &strides);
    let (mut out, mut dq, mut dk, mut dv) = (like_q()?, like_q()?, like_q()?, like_q()?);
    let (rows, row_strides) = ([BATCH, HEADS, SEQ, 2], [HEADS * SEQ * 2, SEQ * 2, 2, 1]);
    let mut state = Allocation::new(&framework, DType::F32, &rows, &row_strides)?;

    // On a raw stream the library only queues kernels: it neither allocates nor waits.
    let attention = Attention::new(q, k, v).causal(true);
    let forward = Forward::new(out.view_mut()?).state(state.view_mut()?);
    let mut scratch = Allocation::bytes(&framework, attention.workspace_size(&stream, &forward)?)?;
    attention.run_with_workspace(&stream, forward, scratch.view_mut()?)?;

    // SAFETY: the forward pass comes first on the stream, and writes all of both.
    let saved = unsafe { Saved::new(out.view()?, state.view()?, dout) };
    let backward = Backward::new(saved, dq.view_mut()?, dk.view_mut()?, dv.view_mut()?);
    let mut scratch = Allocation::bytes(&framework, attention.workspace_size(&stream, &backward)?)?;
    attention.run_with_workspace(&stream, backward, scratch.view_mut()?)?;

    // The framework's own work is on the same stream, and so comes after ours.
    for (name, result) in [("out", out), ("dq", dq), ("dk", dk), ("dv", dv)] {
        let squares: f32 = framework.download(&result)?.iter().map(|x| x.to_f32().powi(2)).sum();
        println!("|{name}| = {:.2}", squares.sqrt());
    }
    Ok(())
}

/// A dense tensor of the framework's. To keep this short, nothing is ever freed.
struct Allocation {
    data: Pointer,
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<isize>,
}

impl Allocation {
    fn new(hip: &Framework, dtype: DType, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let reach = |(size, stride): (&usize, &usize)| size.saturating_sub(1) * stride;
        let last: usize = shape.iter().zip(strides).map(reach).sum();
        let data = hip.allocate((last + 1) * dtype.size())?;
        let strides = strides.iter().map(|stride| stride.cast_signed()).collect();
        Ok(Self { data, dtype, shape: shape.into(), strides })
    }

    fn bytes(framework: &Framework, count: usize) -> Result<Self> {
        Self::new(framework, DType::U8, &[count], &[1])
    }

    /// # Safety
    ///
    /// The work on the stream so far must have written all of it.
    unsafe fn view(&self) -> Result<TensorView<'_>> {
        // SAFETY: the caller's promise. Any later write waits its turn on the stream.
        Ok(unsafe { TensorView::from_raw(GPU, self.data, self.dtype, &self.shape, &self.strides)? })
    }

    fn view_mut(&mut self) -> Result<TensorViewMut<'_>> {
        let Self { data, dtype, shape, strides } = self;
        // SAFETY: the memory is this tensor's alone, and all work on it is on one stream.
        Ok(unsafe { TensorViewMut::from_raw(GPU, *data, *dtype, shape, strides)? })
    }
}

/// What a framework has anyway: the runtime, a stream and an allocator.
#[derive(Clone, Copy)]
struct Framework {
    hip: &'static Library,
    stream: Pointer,
}

/// Calls a function of HIP. It needs an `unsafe` block around it.
macro_rules! hip {
    ($hip:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        let function = $hip.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name))?;
        match function($($argument),*) {
            0 => Ok(()),
            code => Err(format!("{} failed with error {code}", stringify!($name))),
        }
    }};
}

impl Framework {
    fn start() -> Result<Self> {
        let name = if cfg!(windows) { "amdhip64_7.dll" } else { "libamdhip64.so" };
        let path = std::env::var_os("FLASH_ATTN_HIP_RUNTIME").unwrap_or(name.into());
        let missing = |_| format!("{path:?} does not load; install ROCm, or use `scripts/sim`");
        // SAFETY: loading HIP is harmless.
        let hip = Box::leak(Box::new(unsafe { Library::new(&path) }.map_err(missing)?));
        let mut stream = null_mut();
        // SAFETY: this is the function's signature, as in each call below.
        unsafe { hip!(hip, hipStreamCreateWithFlags(&mut stream => &mut Pointer, 0 => c_uint))? };
        Ok(Self { hip, stream })
    }

    fn allocate(&self, bytes: usize) -> Result<Pointer> {
        let mut data = null_mut();
        // SAFETY: it writes only `data`.
        unsafe { hip!(self.hip, hipMalloc(&mut data => &mut Pointer, bytes => usize))? };
        Ok(data)
    }

    fn upload(&self, values: &[bf16]) -> Result<Pointer> {
        let (Self { hip, stream }, bytes) = (*self, size_of_val(values));
        let (to, from) = (self.allocate(bytes)?, values.as_ptr());
        // SAFETY: both sides have these bytes, and the copy is over before `values` can go.
        unsafe {
            hip!(hip, hipMemcpyHtoDAsync(
                to => Pointer, from => *const bf16, bytes => usize, stream => Pointer
            ))?;
            hip!(hip, hipStreamSynchronize(stream => Pointer))?;
        }
        Ok(to)
    }

    fn download(&self, tensor: &Allocation) -> Result<Vec<bf16>> {
        let bytes = tensor.shape.iter().product::<usize>() * tensor.dtype.size();
        let mut values = vec![bf16::ZERO; bytes.div_ceil(size_of::<bf16>())];
        let (Self { hip, stream }, to, from) = (*self, values.as_mut_ptr(), tensor.data);
        // SAFETY: both sides have these bytes, and the copy is over before `values` is read.
        unsafe {
            hip!(hip, hipMemcpyDtoHAsync(
                to => *mut bf16, from => Pointer, bytes => usize, stream => Pointer
            ))?;
            hip!(hip, hipStreamSynchronize(stream => Pointer))?;
        }
        Ok(values)
    }
}
