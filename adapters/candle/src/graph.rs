//! The call in candle's graph.
//!
//! An operation of candle has at most three inputs and one result. That fits most calls, which are
//! then one node. But attention may have five and two. A chain of tiny tensors then ties the inputs
//! together, and both results hang from its end:
//!
//! ```text
//! start ─ link ─ link ─ link ─ link ─ link ─┬─ out
//!          q      k      v     bias  sinks  └─ lse
//! ```
//!
//! Going back, each result leaves its gradient with the [`Record`], the last link runs the fused
//! pass, and each link collects the gradient of its input. The gradient of the chain carries the
//! [`Tickets`] for what was left, since several traversals of one graph can be under way at once.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, OnceLock};

use candle_core::{DType, Device, Result, Tensor};

use crate::locks::with_views;
use crate::node::{Gradients, attach};
use crate::shared::{Call, DIFFERENTIABLE, Error, Input, Results};
use crate::storage::{Buffer, CandlePlace};
use crate::{lock, out_of_order};

const QKV: [Input; 3] = [Input::Query, Input::Key, Input::Value];

/// Runs the forward pass, and returns the output and the log-sum-exp. The latter is outside the
/// graph unless it is wanted.
pub fn record(call: Call<Tensor>, wants_lse: bool) -> Result<(Tensor, Tensor)> {
    let is_tracked = |input: &Input| call.tensors.get(input).is_some_and(Tensor::track_op);
    let tracked: Vec<_> = DIFFERENTIABLE.into_iter().filter(is_tracked).collect();
    let is_cached = call.settings.cache.is_some();
    let Results { out, lse, saved } = forward(&call, !tracked.is_empty() && !is_cached)?;
    if is_cached && let Some((&input, tensor)) = call.tensors.iter().find(|(_, x)| x.track_op()) {
        // A model whose weights are variables may generate, as long as it asks for no gradients.
        let refuse = move |_: &Tensor| Err(Error::gradient_with_cache(input).into());
        return Ok((attach([tensor; 3], out, refuse)?, attach([tensor; 3], lse, refuse)?));
    }
    if tracked.is_empty() {
        return Ok((out.into_tensor(), lse.into_tensor()));
    }

    let record = Arc::new(Record::new(call, saved, tracked));
    let (out, lse) = if wants_lse || !record.tracked.iter().all(|input| QKV.contains(input)) {
        as_a_chain(&record, out, lse)?
    } else {
        (as_one_node(&record, out)?, lse.into_tensor())
    };
    record.out.get_or_init(|| out.detach());
    Ok((out, lse))
}

fn forward(call: &Call<Tensor>, wants_gradients: bool) -> Result<Results<Buffer>> {
    let place = CandlePlace::new(call.tensors[&Input::Query].device())?;
    let mut results =
        with_views(call, |views, caches| views.forward(&place, caches, wants_gradients))?;
    let Results { out, lse, saved } = &mut results;
    saved.values_mut().chain([out, lse]).for_each(Buffer::record_write);
    Ok(results)
}

fn as_one_node(record: &Arc<Record>, out: Buffer) -> Result<Tensor> {
    let own = record.clone();
    attach(QKV.map(|input| &record.call.tensors[&input]), out, move |dout| {
        let mut gradients = own.gradients(Some(dout.clone()), None)?;
        Ok(QKV.map(|input| gradients.remove(&input)))
    })
}

fn as_a_chain(record: &Arc<Record>, out: Buffer, lse: Buffer) -> Result<(Tensor, Tensor)> {
    let start = Tensor::zeros(2, DType::F64, record.device())?;
    let mut chain = start.clone();
    for &input in &record.tracked {
        let (storage, layout) = start.storage_and_layout();
        let link = Buffer { storage: storage.try_clone(layout)?, layout: layout.clone() };
        drop(storage);
        let (own, tensor) = (record.clone(), &record.call.tensors[&input]);
        chain = attach([&chain, tensor, tensor], link, move |carried| own.collect(input, carried))?;
    }
    let hang = |index, result| {
        let own = record.clone();
        attach([&chain; 3], result, move |gradient| own.leave(index, gradient))
    };
    Ok((hang(0, out)?, hang(1, lse)?))
}

/// What the backward pass needs.
struct Record {
    call: Call<Tensor>,
    tracked: Vec<Input>,
    out: OnceLock<Tensor>,
    in_transit: Mutex<InTransit>,
}

/// For the gradients of the output and the log-sum-exp. 0 stands for none.
type Tickets = [u64; 2];

#[derive(Default)]
struct InTransit {
    last_ticket: u64,
    of_results: HashMap<u64, Tensor>,
    of_inputs: HashMap<(Tickets, Input), Tensor>,
}

impl Record {
    fn new(mut call: Call<Tensor>, saved: BTreeMap<Input, Buffer>, tracked: Vec<Input>) -> Self {
        call.tensors.extend(saved.into_iter().map(|(input, x)| (input, x.into_tensor())));
        Self { call, tracked, out: OnceLock::new(), in_transit: Mutex::default() }
    }

    fn device(&self) -> &Device {
        self.call.tensors[&Input::Query].device()
    }

    /// The fused pass.
    fn gradients(
        &self,
        dout: Option<Tensor>,
        dlse: Option<Tensor>,
    ) -> Result<BTreeMap<Input, Tensor>> {
        let (mut call, out) = (self.call.clone(), self.out.get().ok_or_else(out_of_order)?);
        let dout = dout.map_or_else(|| out.zeros_like(), Ok)?;
        call.tensors.extend([(Input::Out, out.clone()), (Input::OutGradient, dout)]);
        call.tensors.extend(dlse.map(|dlse| (Input::LseGradient, dlse)));
        let place = CandlePlace::new(self.device())?;
        let is_tracked = |input| self.tracked.contains(&input);
        let mut gradients = with_views(&call, |views, _| views.backward(&place, is_tracked))?;
        gradients.values_mut().for_each(Buffer::record_write);
        Ok(gradients.into_iter().map(|(input, x)| (input, x.into_tensor())).collect())
    }

    /// The step back of a result in a chain.
    fn leave(&self, index: usize, gradient: &Tensor) -> Result<Gradients> {
        let InTransit { last_ticket, of_results, .. } = &mut *lock(&self.in_transit);
        *last_ticket += 1;
        of_results.insert(*last_ticket, gradient.clone());
        let mut carried = [0f64; 2];
        carried[index] = *last_ticket as f64;
        Ok([Some(Tensor::new(&carried, self.device())?), None, None])
    }

    /// The step back of a link. On a GPU, reading the tickets waits for the stream.
    fn collect(&self, input: Input, carried: &Tensor) -> Result<Gradients> {
        let numbers: Vec<f64> = carried.to_vec1()?;
        let tickets = [0, 1].map(|index| numbers[index] as u64);
        if self.tracked.last() == Some(&input) {
            let [dout, dlse] = tickets.map(|x| lock(&self.in_transit).of_results.remove(&x));
            let gradients = self.gradients(dout, dlse)?.into_iter();
            lock(&self.in_transit).of_inputs.extend(gradients.map(|(x, y)| ((tickets, x), y)));
        }
        let gradient = lock(&self.in_transit).of_inputs.remove(&(tickets, input));
        Ok([Some(carried.clone()), Some(gradient.ok_or_else(out_of_order)?), None])
    }
}

#[cfg(all(test, feature = "cuda"))]
mod tests {
    use super::*;

    /// candle's own `backward` adds up gradients with its own kernels, which a simulated GPU lacks.
    #[test]
    fn the_step_back_on_a_gpu_gives_the_gradients_of_the_cpu() -> Result<()> {
        let gradients = |device: &Device| -> Result<Vec<Tensor>> {
            let mut random = fastrand::Rng::with_seed(0);
            let [q, k, v, dout] = [(); 4].map(|()| {
                let values = (0..70 * 2 * 60).map(|_| 4.0 * random.f32() - 2.0);
                Tensor::from_vec(values.collect(), (1, 70, 2, 60), device).unwrap()
            });
            let call = Call::new(q, k, v);
            let Results { out, saved, .. } = forward(&call, true)?;
            let record = Record::new(call, saved, QKV.into());
            record.out.get_or_init(|| out.into_tensor());
            let gradients = record.gradients(Some(dout), None)?;
            gradients.values().map(|gradient| gradient.to_device(&Device::Cpu)).collect()
        };
        let on_gpu = gradients(&Device::new_cuda_with_stream(0)?)?;
        assert_eq!(on_gpu.len(), QKV.len());
        for (got, expected) in on_gpu.iter().zip(gradients(&Device::Cpu)?) {
            let error = (got - &expected)?.sqr()?.sum_all()? / expected.sqr()?.sum_all()?;
            assert!(error?.sqrt()?.to_scalar::<f32>()? < 1e-5);
        }
        Ok(())
    }
}
