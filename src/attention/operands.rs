//! What holds for every tensor of every call: its device, the limits on its size, and that results
//! overlap nothing.

use smallvec::SmallVec;

use crate::gpu::Use;
use crate::problem::Access;
use crate::problem::{MAX_ROWS, MAX_SEQUENCE};
use crate::tensor::overlap::Footprint;
use crate::{Error, Result, Stream, TensorView};

type Uses<'a> = SmallVec<[Use<'a>; 12]>;

/// The tensors of one call.
pub(super) struct Operands<'a> {
    pub stream: &'a Stream,
    admitted: SmallVec<[Operand<'a>; 12]>,
    /// The names of two tensors that may overlap each other, in the order of their admission.
    pub may_overlap: Option<[&'static str; 2]>,
}

struct Operand<'a> {
    name: &'static str,
    access: Access,
    footprint: Footprint<'a>,
}

impl<'a> Operands<'a> {
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, admitted: SmallVec::new(), may_overlap: None }
    }

    pub fn admit(
        &mut self,
        name: &'static str,
        view: &'a TensorView,
        access: Access,
    ) -> Result<()> {
        check_limits(name, view.shape())?;
        let operand = self.check(name, view, access)?;
        self.admitted.push(operand);
        Ok(())
    }

    /// The GPU memory of those that are views of a `Tensor`.
    pub fn uses(&self) -> Uses<'_> {
        self.admitted.iter().filter_map(|x| Some((x.footprint.view.owner?, x.access))).collect()
    }

    /// A workspace may be of any size, but must overlap nothing either.
    pub fn check_workspace(&self, workspace: &TensorView) -> Result<()> {
        self.check("workspace", workspace, Access::Write).map(drop)
    }

    fn check<'v>(
        &self,
        name: &'static str,
        view: &'v TensorView,
        access: Access,
    ) -> Result<Operand<'v>> {
        self.stream.check_holds(name, view.device)?;
        if access == Access::Write {
            view.layout.check_writable(name)?;
        }
        let new = Operand { name, access, footprint: Footprint::new(view) };
        self.admitted.iter().try_for_each(|old| match (access, old.access) {
            _ if self.may_overlap == Some([old.name, name]) => Ok(()),
            (Access::Write, _) => new.check_apart_from(old),
            (_, Access::Write) => old.check_apart_from(&new),
            _ => Ok(()),
        })?;
        Ok(new)
    }
}

impl Operand<'_> {
    fn check_apart_from(&self, other: &Operand) -> Result<()> {
        if !self.footprint.may_overlap(&other.footprint) {
            return Ok(());
        }
        let [own, others] =
            [self, other].map(|x| x.footprint.view).map(|x| format!("{x:?}, at {:p}", x.data));
        let reason = format!("it ({own}) overlaps `{}` ({others})", other.name);
        Err(Error::invalid(self.name, reason, "give what is written memory of its own"))
    }
}

/// Within these limits, no product of sizes overflows. Empty axes count as 1, so that the same goes
/// for the other axes of an empty tensor.
pub(super) fn check_limits(name: &'static str, shape: &[usize]) -> Result<()> {
    let rows = shape.iter().take(3).fold(1, |rows, &size| size.max(1).saturating_mul(rows));
    let fix = if shape.iter().any(|&size| size > MAX_SEQUENCE) {
        format!("keep each axis to {MAX_SEQUENCE}")
    } else if rows > MAX_ROWS {
        format!("keep batch × tokens × heads to {MAX_ROWS}, by splitting it over several calls")
    } else {
        return Ok(());
    };
    Err(Error::invalid(name, format!("its shape is {shape:?}"), fix))
}
