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
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Autodiff, AutodiffBackend, Backend, BackendTensor, DispatchAutodiffContext, DispatchTensor,
    DispatchTensorKind, TensorMetadata,
};
use burn::tensor::TensorData;

use crate::backend::{Buffer, Dispatched, Reachable, beside, with_views};
use crate::shared::{Call, DIFFERENTIABLE, Error, Input, Results};

type Node<B> = FloatTensor<Autodiff<B>>;

/// Runs the forward pass, and returns the output and the log-sum-exp.
pub fn record<B: Dispatched>(call: &Call<DispatchTensor>) -> Result<[DispatchTensor; 2], Error> {
    let mut plain = unwrap::<B>(call)?;
    let wants_gradients = DIFFERENTIABLE.into_iter().any(|input| is_tracked::<B>(call, input));
    let Results { out, lse, saved } =
        with_views(&plain, |place, views| views.forward(place, None, wants_gradients))?;
    let context = context_of(call);
    if !wants_gradients {
        return Ok([out, lse].map(|result| constant::<B>(result, context)));
    }
    let [out, lse] = [out, lse].map(|result| B::adopt(result).float());
    plain.tensors.extend(saved.into_iter().map(|(input, buffer)| (input, B::adopt(buffer))));
    plain.tensors.insert(Input::Out, BackendTensor::Float(out.clone()));
    let record = Arc::new(Record { call: plain, dlse: OnceLock::new() });

    // A constant stands in for each input that is absent or outside the graph.
    let node = |input| call.tensors.get(&input).and_then(|tensor| B::node(&tensor.kind));
    let stand_in = || Autodiff::<B>::from_inner(out.clone());
    let inputs = DIFFERENTIABLE.map(|input| node(input).unwrap_or_else(stand_in));
    let out = attach(FusedPass, inputs, &record, out);
    let lse = attach(LeaveGradient, [out.clone()], &record, lse);
    Ok([out, lse].map(|node| dispatch::<B>(node, context)))
}

/// The tensors under burn's dispatch and its autodiff. It refuses those that would miss a gradient.
pub fn unwrap<B: Dispatched>(call: &Call<DispatchTensor>) -> Result<Call<BackendTensor<B>>, Error> {
    let q = &call.tensors[&Input::Query].kind;
    let plain = call.try_map(|input, tensor| beside::<B>(q, input, &tensor.kind))?;
    if is_tracked::<B>(call, Input::AlibiSlopes) {
        return Err(Error::learned_slopes());
    }
    match call.tensors.keys().find(|&&input| is_tracked::<B>(call, input)) {
        Some(&input) if call.settings.cache.is_some() => Err(Error::gradient_with_cache(input)),
        _ => Ok(plain),
    }
}

fn is_tracked<B: Dispatched>(call: &Call<DispatchTensor>, input: Input) -> bool {
    let node = call.tensors.get(&input).and_then(|tensor| B::node(&tensor.kind));
    node.is_some_and(|node| node.is_tracked())
}

/// Results have autodiff if any input has.
pub fn context_of(call: &Call<DispatchTensor>) -> DispatchAutodiffContext {
    let mut contexts = call.tensors.values().map(|tensor| tensor.autodiff);
    contexts.find(|&context| context != DispatchAutodiffContext::Disabled).unwrap_or_default()
}

/// A tensor that no gradient flows through.
pub fn constant<B: Dispatched>(
    buffer: Buffer<B>,
    autodiff: DispatchAutodiffContext,
) -> DispatchTensor {
    match (B::adopt(buffer), autodiff) {
        (tensor, DispatchAutodiffContext::Disabled) => {
            DispatchTensor { kind: B::wrap(tensor), autodiff }
        }
        (tensor, _) => dispatch::<B>(Autodiff::<B>::from_inner(tensor.float()), autodiff),
    }
}

fn dispatch<B: Dispatched>(node: Node<B>, autodiff: DispatchAutodiffContext) -> DispatchTensor {
    let kind = B::wrap(BackendTensor::Autodiff(node));
    DispatchTensor { kind: DispatchTensorKind::Autodiff(Box::new(kind)), autodiff }
}

fn attach<B: Backend, const N: usize>(
    step: impl Backward<B, N, State = Arc<Record<B>>>,
    inputs: [Node<B>; N],
    record: &Arc<Record<B>>,
    result: FloatTensor<B>,
) -> Node<B> {
    // No strategy of checkpointing recomputes an operation that is bound by compute.
    let step = step.prepare::<NoCheckpointing>(inputs.each_ref().map(|x| x.node())).compute_bound();
    match step.stateful() {
        OpsKind::Tracked(step) => step.finish(record.clone(), result),
        OpsKind::UnTracked(step) => step.finish(result),
    }
}

/// What the backward pass needs.
#[derive(Debug)]
struct Record<B: Backend> {
    call: Call<BackendTensor<B>>,
    /// burn goes back through a graph only once.
    dlse: OnceLock<FloatTensor<B>>,
}

impl<B: Reachable> Record<B> {
    /// The fused pass.
    fn gradients(
        &self,
        dout: FloatTensor<B>,
        wanted: impl Fn(Input) -> bool,
    ) -> Result<BTreeMap<Input, Buffer<B>>, Error> {
        let mut call = self.call.clone();
        call.tensors.insert(Input::OutGradient, BackendTensor::Float(dout));
        let dlse = self.dlse.get().cloned().map(BackendTensor::Float);
        call.tensors.extend(dlse.map(|dlse| (Input::LseGradient, dlse)));
        with_views(&call, |place, views| views.backward(place, wanted))
    }

    /// It takes the memory of one element.
    fn filled_like(&self, input: Input, value: f32) -> FloatTensor<B> {
        let tensor = &self.call.tensors[&input];
        let element = TensorData::from([value]).convert_dtype(tensor.dtype());
        B::float_expand(B::float_from_data(element, &tensor.device()), tensor.shape())
    }
}

#[derive(Debug)]
struct FusedPass;

impl<B: Reachable> Backward<B, 5> for FusedPass {
    type State = Arc<Record<B>>;

    fn backward(self, step: Ops<Self::State, 5>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let parents = DIFFERENTIABLE.into_iter().zip(step.parents);
        let parents: BTreeMap<_, _> = parents.filter_map(|(x, node)| Some((x, node?))).collect();
        let dout = gradients.consume::<B>(&step.node);
        let mut results = step.state.gradients(dout, |input| parents.contains_key(&input));
        if let Err(error) = &results {
            // Unlike `eprintln`, this cannot panic.
            let _ = writeln!(io::stderr(), "flash-attn-hip: the gradients are NaN: {error}");
        }
        for (input, node) in parents {
            let gradient = match results.as_mut().ok().and_then(|results| results.remove(&input)) {
                Some(gradient) => B::adopt(gradient).float(),
                None => step.state.filled_like(input, f32::NAN),
            };
            gradients.register::<B>(node.id, gradient);
        }
    }
}

#[derive(Debug)]
struct LeaveGradient;

impl<B: Reachable> Backward<B, 1> for LeaveGradient {
    type State = Arc<Record<B>>;

    fn backward(self, step: Ops<Self::State, 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        step.state.dlse.get_or_init(|| gradients.consume::<B>(&step.node));
        // The output must have a gradient, even if nothing else reads it.
        if let [Some(out)] = step.parents {
            gradients.register::<B>(out.id, step.state.filled_like(Input::Out, 0.0));
        }
    }
}
