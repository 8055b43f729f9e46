//! The call in candle's graph.
//!
//! An operation of candle has at most three inputs and one result, and attention has five and two.
//! So a chain of tiny tensors ties the inputs together, and both results hang from its end:
//!
//! ```text
//! start ─ Link ─ Link ─ Link ─ Link ─ Link ─┬─ Emit ─ out
//!          q      k      v     bias  sinks  └─ Emit ─ lse
//! ```
//!
//! Going back, each `Emit` leaves its gradient with the [`Record`], the last `Link` runs the fused
//! pass, and each `Link` collects the gradient of its input.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, ThreadId};

use candle_core::{CpuStorage, CustomOp1, CustomOp2, Device, Error, Layout, Result, Shape, Tensor};
use flash_attn_hip::Saved;

use crate::shared::{Buffer, Call, DIFFERENTIABLE, Input};
use crate::storage::{Locked, into_storage, into_tensor, with_views};

const NAME: &str = "flash-attn-hip";

/// Runs the forward pass, and returns the output and the log-sum-exp.
pub fn record(call: Call<Tensor>) -> Result<(Tensor, Tensor)> {
    let [out, lse, state] = with_views(&call, |views| views.forward())?;
    let is_tracked = |input: &Input| call.tensors.get(input).is_some_and(Tensor::track_op);
    let tracked: Vec<_> = DIFFERENTIABLE.into_iter().filter(is_tracked).collect();
    if tracked.is_empty() {
        return Ok((into_tensor(out), into_tensor(lse)));
    }
    let record =
        Record { call, tracked, state, out: OnceLock::new(), in_transit: Mutex::default() };
    let record = Arc::new(record);

    let mut chain = Tensor::new(&[0f32; 2], &Device::Cpu)?;
    for &input in &record.tracked {
        let link = Link { record: record.clone(), input };
        chain = chain.apply_op2(&record.call.tensors[&input], link)?;
    }
    let emit = |index, buffer| {
        chain.apply_op1(Emit { record: record.clone(), index, buffer: Mutex::new(Some(buffer)) })
    };
    let (out, lse) = (emit(0, out)?, emit(1, lse)?);
    record.out.get_or_init(|| out.detach());
    Ok((out, lse))
}

/// What the backward pass needs.
struct Record {
    call: Call<Tensor>,
    tracked: Vec<Input>,
    state: Buffer,
    out: OnceLock<Tensor>,
    /// Several threads may go back through one graph at once.
    in_transit: Mutex<HashMap<ThreadId, InTransit>>,
}

#[derive(Default)]
struct InTransit {
    of_results: [Option<Tensor>; 2],
    of_inputs: BTreeMap<Input, Buffer>,
}

impl Record {
    fn in_transit<T>(&self, exchange: impl FnOnce(&mut InTransit) -> T) -> T {
        exchange(lock(&self.in_transit).entry(thread::current().id()).or_default())
    }

    /// `arrived` is not 0 for each result that this traversal has left a gradient for. Any other
    /// is a leftover of one that failed on its way.
    fn run_backward(&self, arrived: &[f32]) -> Result<()> {
        let take = |index: usize| {
            self.in_transit(|x| x.of_results[index].take()).filter(|_| arrived[index] != 0.0)
        };
        let out = self.out.get().ok_or_else(out_of_order)?;
        let (dout, dlse) = (take(0).map_or_else(|| out.zeros_like(), Ok)?, take(1));

        let locked = |tensor| Locked::new(Input::Query, tensor);
        let (out, dout, dlse) = (locked(out), locked(&dout), dlse.as_ref().map(locked));
        let mut gradients = with_views(&self.call, |views| {
            let mut saved = Saved::new(out.view()?, self.state.view(), dout.view()?);
            if let Some(dlse) = &dlse {
                saved = saved.dlse(dlse.view()?);
            }
            views.backward(saved, |input| self.tracked.contains(&input))
        })?;
        gradients.retain(|input, _| self.tracked.contains(input));
        self.in_transit(|x| x.of_inputs = gradients);
        Ok(())
    }
}

struct Link {
    record: Arc<Record>,
    input: Input,
}

impl CustomOp2 for Link {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cpu_fwd(
        &self,
        chain: &CpuStorage,
        layout: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        Ok((chain.clone(), layout.shape().clone()))
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        arrived: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        if self.record.tracked.last() == Some(&self.input) {
            self.record.run_backward(&arrived.to_vec1()?)?;
        }
        let gradient = self.record.in_transit(|x| x.of_inputs.remove(&self.input));
        Ok((Some(arrived.clone()), Some(into_tensor(gradient.ok_or_else(out_of_order)?))))
    }
}

/// Hands a finished result to candle.
struct Emit {
    record: Arc<Record>,
    index: usize,
    buffer: Mutex<Option<Buffer>>,
}

impl CustomOp1 for Emit {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        lock(&self.buffer).take().map(into_storage).ok_or_else(out_of_order)
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        // Only under this setting does a gradient keep its own graph.
        if gradient.track_op() {
            let fix = "unset CANDLE_GRAD_DO_NOT_DETACH, or use unfused attention";
            return Err(Error::msg(format!("{NAME} has no second derivative; {fix}")));
        }
        self.record.in_transit(|x| x.of_results[self.index] = Some(gradient.clone()));
        let mut arrived = [0f32; 2];
        arrived[self.index] = 1.0;
        Tensor::new(&arrived, &Device::Cpu).map(Some)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn out_of_order() -> Error {
    Error::msg(format!("a bug in {NAME} (its operations ran out of order); please report it"))
}
