//! burn's fusion of kernels, which by default lies over its GPUs.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::backend::{BackendTensor, StreamId, TensorMetadata};
use burn_fusion::{Fusion, FusionBackend, NoOp, get_client};
use burn_ir::{InitOperationIr, OperationIr, OperationOutput};

use crate::backend::{Buffer, Reachable};
use crate::shared::Error;

impl<B: FusionBackend + Reachable> Reachable for Fusion<B> {
    type Place = B::Place;

    fn resolve(tensor: BackendTensor<Self>) -> Result<Buffer<Self>, Error> {
        use BackendTensor::{Bool, Float, Int};
        let resolve = || match tensor {
            Int(tensor) => Int(tensor.client.clone().resolve_tensor_int::<B>(tensor)),
            Bool(tensor) => Bool(tensor.client.clone().resolve_tensor_bool::<B>(tensor)),
            tensor => {
                let tensor = tensor.float();
                Float(tensor.client.clone().resolve_tensor_float::<B>(tensor))
            }
        };
        // burn panics over a tensor whose own operation has failed.
        let resolved = catch_unwind(AssertUnwindSafe(resolve));
        B::resolve(
            resolved.map_err(|_| Error::framework("it could not compute a tensor of the call"))?,
        )
    }

    /// As fusion takes in a tensor that was made from data.
    fn adopt(buffer: Buffer<Self>) -> BackendTensor<Self> {
        let tensor = B::adopt(buffer);
        let (client, shape, dtype) =
            (get_client::<B>(&tensor.device()), tensor.shape(), tensor.dtype());
        let register = |handle| {
            let init =
                InitOperationIr::create(shape, dtype, || client.register_tensor_handle(handle));
            client.register(StreamId::current(), OperationIr::Init(init), NoOp::<B>::new()).output()
        };
        match tensor {
            BackendTensor::Int(tensor) => {
                BackendTensor::Int(register(B::int_tensor_handle(tensor)))
            }
            tensor => BackendTensor::Float(register(B::float_tensor_handle(tensor.float()))),
        }
    }
}
