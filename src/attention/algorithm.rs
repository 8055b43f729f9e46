//! Choosing the backward pass, and checking that a call can have what it asks for.

use super::Attention;
use super::checker::Checker;
use crate::device::float_mode;
use crate::problem::{Outline, Task};
use crate::{BackwardAlgorithm, DType, Device, Error, Result, Stream, Workload, gpu};

impl Attention<'_> {
    /// Asks for one of a GPU's two backward passes, to time or test it. Give both passes the same.
    pub fn backward_algorithm(mut self, algorithm: BackwardAlgorithm) -> Self {
        self.options.algorithm = algorithm;
        self
    }

    /// Lowers the limit on the part of the workspace that is not linear in the lengths. It is 1 GiB
    /// or a 64th of the GPU's memory, whichever is less. [Five products](BackwardAlgorithm::FiveProducts)
    /// use it, and so do calls that are too small to fill the GPU without splitting their sums. With
    /// less they are slower, and their last bits may change. With too little the plan takes two phases.
    #[inline]
    pub fn workspace_limit(mut self, bytes: usize) -> Self {
        self.options.workspace_limit = Some(bytes);
        self
    }

    /// Makes a GPU cut each kernel's stream into so many splits, whatever the call's size. That lets
    /// small test cases take the paths of both small calls and large ones.
    #[cfg(any(feature = "cli", test))]
    pub(crate) fn splits(mut self, splits: usize) -> Self {
        self.options.splits = Some(splits);
        self
    }

    /// The shape of the [residual](super::Forward::residual), if the backward pass would use one.
    pub fn residual_shape(&self, stream: &Stream) -> Result<Option<[usize; 4]>> {
        let checker = &self.check_inputs(stream, false)?;
        let is_wanted = takes_five_products(stream.device(), &self.outline(checker))?;
        Ok(is_wanted.then(|| checker.residual_shape()))
    }

    pub(super) fn outline(&self, checker: &Checker) -> Outline {
        let ([batch, queries, heads, head_dim], [_, keys, kv_heads, _]) =
            (checker.query_shape, checker.key_shape);
        let workload = Workload::new(checker.dtype, head_dim).value_dim(checker.out_shape[3]);
        let options = &self.options;
        Outline {
            workload: if options.cache.is_some() {
                workload.cached(self.k.dtype)
            } else {
                workload
            },
            batch,
            queries,
            keys,
            heads,
            kv_heads,
            packed: checker.is_packed.then_some(checker.score_shape[0]),
            has_used_queries: options.sequences.has_used_queries(),
            band: options.band(),
            is_general: options.are_general(),
            algorithm: options.algorithm,
            is_batch_invariant: options.is_batch_invariant,
            workspace_limit: options.workspace_limit.unwrap_or(usize::MAX),
            // Splits follow the size of the whole batch.
            splits: if options.is_batch_invariant { Some(1) } else { options.splits },
            surveys_masks: true,
        }
    }
}

/// Whether the backward pass of such a call would take five products, if it had a residual.
fn takes_five_products(device: &Device, outline: &Outline) -> Result<bool> {
    device.gpu().map_or(Ok(false), |context| {
        float_mode::by_default(|| gpu::takes_five_products(context, outline))
    })
}

/// Refuses an algorithm that the call cannot have, and a residual that nothing could write or read.
pub(super) fn check_algorithm(device: &Device, outline: &Outline, task: &Task) -> Result<()> {
    let (residual, is_phase) = match task {
        Task::Forward { residual, .. } => (*residual, false),
        Task::Backward { saved, .. } => (saved.residual, false),
        Task::QueryPhase { saved, .. } => (saved.residual, true),
        Task::KeyValuePhase { .. } => (None, true),
    };
    let obstacle = || match is_phase {
        true => Some("the phases of the backward pass are those of `TwoPhases`".into()),
        false => why_no_five_products(device, outline),
    };
    let refuse = |name, reason: String, fix| Err(Error::invalid(name, reason, fix));
    if let Some(reason) = residual.and_then(|_| obstacle()) {
        let fix = "leave it out; `Attention::residual_shape` says when there is one";
        return refuse("residual", format!("it is only for five products, and {reason}"), fix);
    }
    let (name, leave_out) = ("backward_algorithm", "leave the choice to the plan");
    match outline.algorithm {
        BackwardAlgorithm::TwoPhases if device.gpu().is_none() => {
            refuse(name, "it is `TwoPhases`, and the CPU has a pass of its own".into(), leave_out)
        }
        BackwardAlgorithm::FiveProducts => match obstacle() {
            Some(reason) => refuse(name, format!("it is `FiveProducts`, and {reason}"), leave_out),
            None if residual.is_none() && matches!(task, Task::Backward { .. }) => {
                let fix = "save one with `Forward::residual`, and pass it to `Saved::residual`";
                refuse(name, "it is `FiveProducts`, and there is no residual".into(), fix)
            }
            None => Ok(()),
        },
        _ => Ok(()),
    }
}

fn why_no_five_products(device: &Device, outline: &Outline) -> Option<String> {
    let Workload { dtype, cache, .. } = outline.workload;
    match device.gpu() {
        None => Some("the CPU has a pass of its own".into()),
        Some(gpu) if gpu.speeds.is_none() => {
            Some(format!("{} has no matrix instructions", gpu.info.arch))
        }
        _ if cache.is_some() => Some("a cache has no backward pass".into()),
        _ if !matches!(dtype, DType::F16 | DType::BF16) => {
            Some(format!("the inputs are {dtype}, not fp16 or bf16"))
        }
        _ if outline.is_batch_invariant => {
            Some("the call is batch invariant, which its bands are not".into())
        }
        _ if outline.has_groups_in_fp16() => {
            Some("the heads are grouped, which it takes in bf16 and not in fp16".into())
        }
        _ => outline.is_general.then(|| {
            "the call has a softcap, ALiBi, a bias, a mask, dropout or block lists".into()
        }),
    }
}
