//! Where a tensor's elements lie in its storage.

use super::{Error, Input};

/// All in elements. The one whose indices are all zero is at `offset`.
#[derive(Clone, Copy)]
pub struct Layout<'a> {
    pub offset: usize,
    pub shape: &'a [usize],
    pub strides: &'a [isize],
}

impl Layout<'_> {
    /// The place of the element at the lowest address, if there are any. It is an error unless all
    /// lie in a storage of so many `elements`, since safe code can give a tensor any strides.
    pub(super) fn lowest_within(
        self,
        input: Input,
        elements: usize,
    ) -> Result<Option<usize>, Error> {
        if self.shape.contains(&0) {
            return Ok(None);
        }
        let widen = |[lowest, highest]: [usize; 2], (&size, &stride): (&usize, &isize)| {
            let reach = (size - 1).checked_mul(stride.unsigned_abs())?;
            Some(match stride {
                ..0 => [lowest.checked_sub(reach)?, highest],
                0.. => [lowest, highest.checked_add(reach)?],
            })
        };
        match self.shape.iter().zip(self.strides).try_fold([self.offset; 2], widen) {
            Some([lowest, highest]) if highest < elements => Ok(Some(lowest)),
            _ => Err(self.refusal(input, "leaves its storage")),
        }
    }

    pub(super) fn refusal(self, input: Input, fault: &str) -> Error {
        let Self { shape, strides, .. } = self;
        let reason = format!("the shape {shape:?} with the strides {strides:?} {fault}");
        Error::tensor(input, reason, "make it contiguous")
    }
}
