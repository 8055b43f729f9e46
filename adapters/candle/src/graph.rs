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
//! pass, and each `Link` collects the gradient of its input. The gradient of the chain carries the
//! [`Tickets`] for what was left, since several traversals of one graph can be under way at once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use candle_core::{CpuStorage, CustomOp1, CustomOp2, Device, Error, Layout, Result, Shape, Tensor};
use flash_attn_hip::Saved;

use crate::shared::{Buffer, Call, DIFFERENTIABLE, Input};
use crate::storage::{Locked, into_storage, into_tensor};

const NAME: &str = "flash-attn-hip";

/// Runs the forward pass, and returns the output and the log-sum-exp.
pub fn record(call: Call<Tensor>) -> Result<(Tensor, Tensor)> {
    let is_tracked = |input: &Input| call.tensors.get(input).is_some_and(Tensor::track_op);
    let tracked: Vec<_> = DIFFERENTIABLE.into_iter().filter(is_tracked).collect();
    let [out, lse, state] =
        Locked::new(call.tensors.values()).views(&call)?.forward(!tracked.is_empty())?;
    if tracked.is_empty() {
        return Ok((into_tensor(out), into_tensor(lse)));
    }
    let record =
        Record { call, tracked, state, out: OnceLock::new(), in_transit: Mutex::default() };
    let record = Arc::new(record);

    let mut chain = Tensor::new(&[0f64; 2], &Device::Cpu)?;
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
    in_transit: Mutex<InTransit>,
}

/// For the gradients of the output and the log-sum-exp. 0 stands for none.
type Tickets = [u64; 2];

#[derive(Default)]
struct InTransit {
    last_ticket: u64,
    of_results: HashMap<u64, Tensor>,
    of_inputs: HashMap<(Tickets, Input), Buffer>,
}

impl Record {
    fn run_backward(&self, tickets: Tickets) -> Result<()> {
        let [dout, dlse] = tickets.map(|ticket| lock(&self.in_transit).of_results.remove(&ticket));
        let out = self.out.get().ok_or_else(out_of_order)?;
        let dout = dout.map_or_else(|| out.zeros_like(), Ok)?;

        let locked = Locked::new(self.call.tensors.values().chain([out, &dout]).chain(&dlse));
        let result = |tensor| locked.view(Input::Query, tensor);
        let mut saved = Saved::new(result(out)?, self.state.view(), result(&dout)?);
        if let Some(dlse) = &dlse {
            saved = saved.dlse(result(dlse)?);
        }
        let is_tracked = |input| self.tracked.contains(&input);
        for (input, gradient) in locked.views(&self.call)?.backward(saved, is_tracked)? {
            if is_tracked(input) {
                lock(&self.in_transit).of_inputs.insert((tickets, input), gradient);
            }
        }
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
        carried: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let numbers: Vec<f64> = carried.to_vec1()?;
        let tickets = [0, 1].map(|index| numbers[index] as u64);
        if self.record.tracked.last() == Some(&self.input) {
            self.record.run_backward(tickets)?;
        }
        let gradient = lock(&self.record.in_transit).of_inputs.remove(&(tickets, self.input));
        Ok((Some(carried.clone()), Some(into_tensor(gradient.ok_or_else(out_of_order)?))))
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
        let InTransit { last_ticket, of_results, .. } = &mut *lock(&self.record.in_transit);
        *last_ticket += 1;
        of_results.insert(*last_ticket, gradient.clone());
        let mut carried = [0f64; 2];
        carried[self.index] = *last_ticket as f64;
        Tensor::new(&carried, &Device::Cpu).map(Some)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn out_of_order() -> Error {
    Error::msg(format!("a bug in {NAME} (its operations ran out of order); please report it"))
}
