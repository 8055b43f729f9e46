//! The call in burn's graph.
//!
//! An operation of burn has one result, and attention has two. So the log-sum-exp is recorded as a
//! function of the output. Its step back comes first, and leaves its gradient for the fused pass.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::{Arc, OnceLock};

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::flex::FlexTensor;
use burn::backend::ops::FloatTensorOps;
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Autodiff, AutodiffBackend, BackendTensor, DispatchAutodiffContext, DispatchTensor,
    DispatchTensorKind, Flex, TensorMetadata,
};
use burn::tensor::TensorData;
use flash_attn_hip::Saved;

use crate::shared::{Buffer, Call, DIFFERENTIABLE, Error, Input};
use crate::storage::{into_tensor, on_flex, view};

type Node = FloatTensor<Autodiff<Flex>>;

/// Runs the forward pass, and returns the output and the log-sum-exp.
pub fn record(call: &Call<DispatchTensor>) -> Result<[DispatchTensor; 2], Error> {
    let node = |input| call.tensors.get(&input).and_then(|tensor| node_of(&tensor.kind));
    let plain = call.try_map(|input, tensor| on_flex(input, &tensor.kind))?;
    if node(Input::AlibiSlopes).is_some_and(|slopes| slopes.is_tracked()) {
        return Err(Error::learned_slopes());
    }
    let is_tracked = |input| node(input).is_some_and(|node| node.is_tracked());
    let wants_gradients = DIFFERENTIABLE.into_iter().any(is_tracked);
    let [out, lse, state] = plain.try_map(view)?.forward(wants_gradients)?;
    let (out, lse) = (into_tensor(out), into_tensor(lse));

    let mut contexts = call.tensors.values().map(|tensor| tensor.autodiff);
    let Some(autodiff) = contexts.find(|&x| x != DispatchAutodiffContext::Disabled) else {
        return Ok([out, lse].map(|result| DispatchTensor {
            kind: DispatchTensorKind::Flex(BackendTensor::Float(result)),
            autodiff: DispatchAutodiffContext::Disabled,
        }));
    };
    // A constant stands in for each input that is absent or outside the graph.
    let constant = || Autodiff::<Flex>::from_inner(out.clone());
    let inputs = DIFFERENTIABLE.map(|input| node(input).unwrap_or_else(constant));
    let record = Arc::new(Record { call: plain, out: out.clone(), state, dlse: OnceLock::new() });
    let out = attach(FusedPass, inputs, &record, out);
    let lse = attach(LeaveGradient, [out.clone()], &record, lse);
    Ok([out, lse].map(|result| {
        let kind = DispatchTensorKind::Flex(BackendTensor::Autodiff(result));
        DispatchTensor { kind: DispatchTensorKind::Autodiff(Box::new(kind)), autodiff }
    }))
}

fn node_of(kind: &DispatchTensorKind) -> Option<Node> {
    match kind {
        DispatchTensorKind::Autodiff(inner) => node_of(inner),
        DispatchTensorKind::Flex(BackendTensor::Autodiff(node)) => Some(node.clone()),
        _ => None,
    }
}

fn attach<const N: usize>(
    step: impl Backward<Flex, N, State = Arc<Record>>,
    inputs: [Node; N],
    record: &Arc<Record>,
    result: FlexTensor,
) -> Node {
    // No strategy of checkpointing recomputes an operation that is bound by compute.
    let step = step.prepare::<NoCheckpointing>(inputs.each_ref().map(Node::node)).compute_bound();
    match step.stateful() {
        OpsKind::Tracked(step) => step.finish(record.clone(), result),
        OpsKind::UnTracked(step) => step.finish(result),
    }
}

/// What the backward pass needs.
#[derive(Debug)]
struct Record {
    call: Call<FlexTensor>,
    out: FlexTensor,
    state: Buffer,
    /// burn goes back through a graph only once.
    dlse: OnceLock<FlexTensor>,
}

impl Record {
    fn run_backward(
        &self,
        dout: &FlexTensor,
        wanted: impl Fn(Input) -> bool,
    ) -> Result<BTreeMap<Input, Buffer>, Error> {
        let result = |tensor| view(Input::Query, tensor);
        let mut saved = Saved::new(result(&self.out)?, self.state.view(), result(dout)?);
        if let Some(dlse) = self.dlse.get() {
            saved = saved.dlse(result(dlse)?);
        }
        self.call.try_map(view)?.backward(saved, wanted)
    }
}

#[derive(Debug)]
struct FusedPass;

impl Backward<Flex, 5> for FusedPass {
    type State = Arc<Record>;

    fn backward(self, step: Ops<Self::State, 5>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let parents = DIFFERENTIABLE.into_iter().zip(step.parents);
        let parents: BTreeMap<_, _> = parents.filter_map(|(x, node)| Some((x, node?))).collect();
        let dout = gradients.consume::<Flex>(&step.node);
        let mut results = step.state.run_backward(&dout, |input| parents.contains_key(&input));
        if let Err(error) = &results {
            // Unlike `eprintln`, this cannot panic.
            let _ = writeln!(io::stderr(), "flash-attn-hip: the gradients are NaN: {error}");
        }
        for (input, node) in parents {
            let gradient = results.as_mut().ok().and_then(|results| results.remove(&input));
            let failed = || filled_like(&step.state.call.tensors[&input], f32::NAN);
            gradients.register::<Flex>(node.id, gradient.map_or_else(failed, into_tensor));
        }
    }
}

#[derive(Debug)]
struct LeaveGradient;

impl Backward<Flex, 1> for LeaveGradient {
    type State = Arc<Record>;

    fn backward(self, step: Ops<Self::State, 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        step.state.dlse.get_or_init(|| gradients.consume::<Flex>(&step.node));
        // The output must have a gradient, even if nothing else reads it.
        if let [Some(out)] = step.parents {
            gradients.register::<Flex>(out.id, filled_like(&step.state.out, 0.0));
        }
    }
}

/// It takes the memory of one element.
fn filled_like(tensor: &FlexTensor, value: f32) -> FlexTensor {
    let element = TensorData::from([value]).convert_dtype(tensor.dtype());
    Flex::float_expand(FlexTensor::from_data(element), tensor.shape())
}
