//! burn's ROCm and CUDA devices, which are both CubeCL's.
//!
//! CubeCL gives out the addresses of its buffers, but not its streams. It can only be asked to wait
//! for them, so a pass runs [beside](Queue::Beside) them.

use std::cell::RefCell;

use burn::backend::BackendTensor;
use burn::tensor::{BoolStore, DType as BurnDType};
use burn_cubecl::cubecl;
use burn_cubecl::cubecl::client::Client;
use burn_cubecl::cubecl::future::block_on;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};
use cubecl_runtime::runtime::Runtime;
use flash_attn_hip::{DType, DeviceId, TensorView, TensorViewMut};

use crate::backend::{BurnPlace, Reachable, out_of_reach};
use crate::shared::gpu_memory::Allocation;
use crate::shared::{Error, Input, Layout, Place, Queue, element_count};

impl Reachable for CubeBackend {
    type Place = Gpu;

    fn resolve(tensor: BackendTensor<Self>) -> Result<CubeTensor, Error> {
        let tensor = match tensor {
            BackendTensor::Int(tensor) | BackendTensor::Bool(tensor) => tensor,
            tensor => tensor.float(),
        };
        // A weight may be stored in tiles for burn's matrix product, and then has no strides.
        Ok(if tensor.meta.is_tiled() { burn_cubecl::kernel::untile(tensor) } else { tensor })
    }

    fn adopt(buffer: CubeTensor) -> BackendTensor<Self> {
        match buffer.dtype {
            BurnDType::U8 => BackendTensor::Int(buffer),
            _ => BackendTensor::Float(buffer),
        }
    }
}

pub struct Gpu {
    client: Client,
    device: CubeDevice,
    id: DeviceId,
    queue: Queue,
    /// While these live, CubeCL neither frees nor moves the buffers whose addresses it gave out.
    pins: RefCell<Vec<Box<dyn Send>>>,
}

impl Place for Gpu {
    type Buffer = CubeTensor;

    fn queue(&self) -> &Queue {
        &self.queue
    }

    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<CubeTensor, Error> {
        let handle = self.client.empty(element_count(dtype, shape)? * dtype.size());
        let dtype = match dtype {
            DType::F16 => BurnDType::F16,
            DType::BF16 => BurnDType::BF16,
            DType::U8 => BurnDType::U8,
            _ => BurnDType::F32,
        };
        let (client, device) = (self.client.clone(), self.device.clone());
        Ok(CubeTensor::new_contiguous(client, device, shape.into(), handle, dtype))
    }

    fn view_mut<'a>(&'a self, buffer: &'a mut CubeTensor) -> Result<TensorViewMut<'a>, Error> {
        // SAFETY: the buffer is pinned for as long as `self`, and is new, so no other tensor holds it.
        unsafe { self.pin(Input::Out, buffer)?.view_mut(Input::Out, layout_of(buffer)) }
    }
}

impl BurnPlace for Gpu {
    fn of(q: &CubeTensor) -> Result<Self, Error> {
        let id = match &q.device {
            #[cfg(feature = "rocm")]
            CubeDevice::Hip(device) => DeviceId::Hip(device.index as u32),
            #[cfg(feature = "cuda")]
            CubeDevice::Cuda(device) => DeviceId::Cuda(device.index as u32),
            device => return Err(out_of_reach(Input::Query, device)),
        };
        if q.client.is_capturing() {
            let reason = "its stream is capturing a graph, and this call has to wait for it".into();
            return Err(Error::tensor(Input::Query, reason, "call it outside the capture"));
        }
        // Asking for a buffer's address has made this thread's stream wait for the one that allocated
        // it. So a pass comes after all that a kernel of burn's own would, on this thread.
        let client = q.client.clone();
        let queue = Queue::beside(id, move || block_on(client.sync()).map_err(Error::framework))?;
        let (client, device) = (q.client.clone(), q.device.clone());
        Ok(Self { client, device, id, queue, pins: RefCell::default() })
    }

    fn view<'a>(&'a self, input: Input, tensor: &'a CubeTensor) -> Result<TensorView<'a>, Error> {
        // SAFETY: the buffer is pinned for as long as `self`, and burn writes in place only to a
        // tensor that nobody else holds.
        unsafe { self.pin(input, tensor)?.view(input, layout_of(tensor)) }
    }

    fn view_to_update<'a>(
        &'a self,
        input: Input,
        tensor: &'a mut CubeTensor,
    ) -> Result<TensorViewMut<'a>, Error> {
        if !tensor.handle.can_mut() {
            let copy = tensor.copy();
            // If there was no memory for it, the caller keeps the original.
            self.pin(input, &copy)?;
            *tensor = copy;
        }
        // SAFETY: the buffer is pinned for as long as `self`, and only this tensor holds it.
        unsafe { self.pin(input, tensor)?.view_mut(input, layout_of(tensor)) }
    }
}

impl Gpu {
    fn pin(&self, input: Input, tensor: &CubeTensor) -> Result<Allocation, Error> {
        let dtype = match tensor.dtype {
            BurnDType::F16 => DType::F16,
            BurnDType::BF16 => DType::BF16,
            BurnDType::F32 => DType::F32,
            BurnDType::I32 | BurnDType::U32 => DType::I32,
            BurnDType::U8 | BurnDType::Bool(BoolStore::Native | BoolStore::U8) => DType::U8,
            dtype => return Err(Error::dtype(input, dtype)),
        };
        macro_rules! pin {
            ($Runtime:ty) => {{
                let handle = tensor.handle.clone();
                let pin = self.client.get_resource::<<$Runtime as Runtime>::Server>(handle);
                let pin = pin.map_err(Error::framework)?;
                let place = (pin.resource().ptr as usize, pin.resource().size as usize);
                self.pins.borrow_mut().push(Box::new(pin));
                place
            }};
        }
        let (address, bytes) = match self.id {
            _ if tensor.meta.shape().contains(&0) => (0, 0),
            #[cfg(feature = "rocm")]
            DeviceId::Hip(_) => pin!(cubecl::hip::HipRuntime),
            #[cfg(feature = "cuda")]
            DeviceId::Cuda(_) => pin!(cubecl::cuda::CudaRuntime),
            _ => return Err(out_of_reach(input, &tensor.device)),
        };
        Ok(Allocation { device: self.id, address, bytes, dtype })
    }
}

/// The offset is already in the address.
fn layout_of(tensor: &CubeTensor) -> Layout<'_> {
    let strides = bytemuck::cast_slice(tensor.meta.strides());
    Layout { offset: 0, shape: tensor.meta.shape(), strides }
}
