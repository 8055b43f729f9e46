//! Stands in for `cuda.rs` without its feature. A program may have turned on only candle's own.

use candle_core::{CudaDevice, CudaStorage};
use flash_attn_hip::{DType, TensorView, TensorViewMut};

use crate::shared::{Error, Input, Layout, Queue};

fn refuse<T>(input: Input) -> Result<T, Error> {
    let fix = "turn on the feature `cuda` of flash-attn-hip-candle";
    Err(Error::tensor(input, "it is on a CUDA device".into(), fix))
}

pub fn queue(_: &CudaDevice) -> Result<Queue, Error> {
    refuse(Input::Query)
}

pub fn allocate(_: &CudaDevice, _: DType, _: &[usize]) -> Result<CudaStorage, Error> {
    refuse(Input::Query)
}

pub fn view<'a>(input: Input, _: &'a CudaStorage, _: Layout) -> Result<TensorView<'a>, Error> {
    refuse(input)
}

pub fn view_mut<'a>(
    input: Input,
    _: &'a mut CudaStorage,
    _: Layout,
) -> Result<TensorViewMut<'a>, Error> {
    refuse(input)
}

pub fn record_read(_: &CudaStorage) {}

pub fn record_write(_: &mut CudaStorage) {}
