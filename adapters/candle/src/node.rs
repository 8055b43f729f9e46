//! A finished result as a node of candle's graph, on any device.

use std::sync::Mutex;

use candle_core::{CpuStorage, CudaStorage, CustomOp3, Layout, Result, Shape, Storage, Tensor};

use crate::storage::Buffer;
use crate::{NAME, lock, out_of_order};

pub type Gradients = [Option<Tensor>; 3];

/// Makes `result` a function of `inputs`, whose gradients `step_back` computes from that of the result.
pub fn attach(
    inputs: [&Tensor; 3],
    result: Buffer,
    step_back: impl Fn(&Tensor) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    let node = Node { result: Mutex::new(Some(result)), step_back: Box::new(step_back) };
    inputs[0].apply_op3(inputs[1], inputs[2], node)
}

type StepBack = dyn Fn(&Tensor) -> Result<Gradients> + Send + Sync;

struct Node {
    result: Mutex<Option<Buffer>>,
    step_back: Box<StepBack>,
}

/// Hands over the result, which is on the device of the inputs.
macro_rules! forward {
    ($function:ident, $device:ident, $Storage:ty) => {
        fn $function(
            &self,
            _: &$Storage,
            _: &Layout,
            _: &$Storage,
            _: &Layout,
            _: &$Storage,
            _: &Layout,
        ) -> Result<($Storage, Shape)> {
            match lock(&self.result).take() {
                Some(Buffer { storage: Storage::$device(x), layout }) => {
                    Ok((x, layout.shape().clone()))
                }
                _ => Err(out_of_order()),
            }
        }
    };
}

impl CustomOp3 for Node {
    fn name(&self) -> &'static str {
        NAME
    }

    forward!(cpu_fwd, Cpu, CpuStorage);
    forward!(cuda_fwd, Cuda, CudaStorage);

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        // Only under this setting does a gradient keep its own graph.
        if gradient.track_op() {
            let fix = "unset CANDLE_GRAD_DO_NOT_DETACH, or use unfused attention";
            return Err(candle_core::Error::msg(format!("{NAME} has no second derivative; {fix}")));
        }
        Ok((self.step_back)(gradient)?.into())
    }
}
