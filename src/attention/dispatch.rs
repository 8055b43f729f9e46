//! Hands checked calls to the backend of their stream.

use super::operands::Operands;
use super::validate::{Checked, check_workspace};
use crate::device::float_mode;
use crate::problem::merge::Merger;
use crate::problem::{Access, Dropout, Problem, Strided, Workspace};
use crate::{Error, Result, TensorViewMut, cpu, gpu};

/// A checked call with its kernels chosen, which only needs a workspace to run.
pub struct Plan<'p, 'a> {
    operands: &'p Operands<'a>,
    problem: &'p Problem<'a>,
    backend: Backend<'p>,
}

#[expect(clippy::large_enum_variant, reason = "a call makes one, on the stack")]
enum Backend<'p> {
    Cpu(cpu::Plan<'p>),
    Gpu(gpu::Plan<'p>),
}

impl<'p, 'a> Plan<'p, 'a> {
    pub(super) fn new(Checked { problem, operands }: &'p Checked<'a>) -> Result<Self> {
        Self::of(operands, problem)
    }

    fn of(operands: &'p Operands<'a>, problem: &'p Problem<'a>) -> Result<Self> {
        let device = operands.stream.device();
        let backend = match operands.stream.gpu() {
            Some(stream) => {
                Backend::Gpu(float_mode::by_default(|| gpu::Plan::new(stream, problem))?)
            }
            None => {
                Backend::Cpu(cpu::Plan::new(device.threads(), device.cpu_overrides(), problem)?)
            }
        };
        Ok(Self { operands, problem, backend })
    }

    /// As [`Attention::workspace_size`](crate::Attention::workspace_size).
    pub fn workspace_size(&self) -> usize {
        match &self.backend {
            Backend::Cpu(plan) => plan.workspace_size(),
            Backend::Gpu(plan) => plan.workspace_size(),
        }
    }

    /// As [`Attention::run`](crate::Attention::run).
    pub fn run(self) -> Result<()> {
        let bytes = self.workspace_size();
        if bytes > 0 && self.operands.stream.gpu().is_some_and(gpu::Stream::is_borrowed) {
            let frugal = self.problem.with_least_workspace();
            if let Some(plan) = self.replan_within(0, &frugal) {
                return plan.run();
            }
            let reason = format!("the call needs {bytes} bytes, and a raw stream never allocates");
            return Err(Error::invalid("workspace", reason, "call `run_with_workspace`"));
        }
        self.run_in_streams_workspace()
    }

    /// As [`Attention::run_with_workspace`](crate::Attention::run_with_workspace).
    pub fn run_with_workspace(self, workspace: TensorViewMut) -> Result<()> {
        let bytes = self.workspace_size();
        let given = workspace.0.layout.len() * workspace.0.dtype.size();
        if given < bytes {
            let frugal = self.problem.with_least_workspace();
            if let Some(plan) = self.replan_within(given, &frugal) {
                return plan.run_with_workspace(workspace);
            }
        }
        check_workspace(&workspace, bytes)?;
        let TensorViewMut(view) = workspace;
        self.operands.check_workspace(&view)?;
        // SAFETY: the view is exclusive, and was just found to be large enough and on the device.
        unsafe { self.launch(Workspace::new(view.data, bytes), view.owner) }
    }

    /// Splits, and the survey of a mask, only make a GPU faster. So a caller who has no room for
    /// them, such as one who sized a workspace for a larger call that needed none, gets a plan without.
    fn replan_within<'q>(&'q self, bytes: usize, frugal: &'q Problem<'a>) -> Option<Plan<'q, 'a>> {
        Plan::of(self.operands, frugal).ok().filter(|plan| plan.workspace_size() <= bytes)
    }

    pub(super) fn run_in_streams_workspace(self) -> Result<()> {
        let (stream, bytes) = (self.operands.stream, self.workspace_size());
        // SAFETY: the stream lends memory of this size on its device, to this call alone.
        unsafe {
            if bytes == 0 {
                return self.launch(Workspace::EMPTY, None);
            }
            stream.with_workspace(bytes, |memory| {
                self.launch(Workspace::new(memory.as_ptr(), bytes), memory.on_gpu())
            })
        }
    }

    /// # Safety
    ///
    /// The workspace must be memory of the stream's device, of the size that the plan asks for,
    /// that nothing else uses. `owner` must be its allocation, unless it is a raw view's.
    unsafe fn launch(self, workspace: Workspace, owner: Option<&gpu::Memory>) -> Result<()> {
        // SAFETY: the caller's promise, and the problem was checked against the stream. On a GPU
        // the kernels outlast its borrows: a `Tensor` waits for them before it is freed or read,
        // and the maker of a raw view has promised as much.
        unsafe {
            match self.backend {
                Backend::Cpu(plan) => plan.run(workspace),
                Backend::Gpu(plan) => {
                    let mut uses = self.operands.uses();
                    uses.extend(owner.map(|memory| (memory, Access::Write)));
                    plan.run(workspace, &uses)
                }
            }
        }
    }
}

/// # Safety
///
/// The tensors of `merger` must have been admitted to `operands`.
pub(super) unsafe fn merge(operands: &Operands, merger: &Merger) -> Result<()> {
    let stream = operands.stream;
    // SAFETY: so they are on the stream's device, and outlive the work as in `Plan::launch`.
    unsafe {
        match stream.gpu() {
            Some(stream) => {
                float_mode::by_default(|| gpu::merge(stream, merger, &operands.uses()))?
            }
            None => float_mode::by_default_on(stream.device().threads(), |threads| {
                cpu::merge(threads, merger)
            }),
        }
    }
    Ok(())
}

/// # Safety
///
/// The mask, the starts and the seed must have been admitted to `operands`, and found to be bytes,
/// at least one i32, and one u64.
pub(super) unsafe fn write_dropout_mask(
    operands: &Operands,
    dropout: Dropout,
    mask: &Strided,
    starts: Option<Strided>,
) -> Result<()> {
    let stream = operands.stream;
    // SAFETY: so they are on the stream's device, and outlive the work as in `Plan::launch`.
    unsafe {
        match stream.gpu() {
            Some(stream) => {
                gpu::write_dropout_mask(stream, dropout, mask, starts, &operands.uses())?;
            }
            None => cpu::write_dropout_mask(stream.device().threads(), dropout, mask, starts),
        }
    }
    Ok(())
}
