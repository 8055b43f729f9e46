//! Merges results over disjoint keys. [`problem::merge`](crate::problem::merge) defines the arithmetic.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::sharing::share;
use super::softmax_state::{Merged, SoftmaxState};
use crate::problem::merge::{MAX_PARTS, Merger, Part};
use crate::problem::{Strided, logit_scale_log2, state};
use crate::{DType, Threads};

/// The columns that are summed at once, on the stack.
const COLUMNS: usize = 128;
/// The elements of the parts that one task reads, which also make a thread worth waking.
const TASK_ELEMENTS: usize = 1 << 17;

/// # Safety
///
/// The tensors must be valid host memory.
pub(crate) unsafe fn merge(threads: &dyn Threads, merger: &Merger) {
    let ([_, queries, heads, columns], rows) = (merger.out.shape, merger.rows());
    let task_rows = TASK_ELEMENTS.div_ceil(merger.parts.len() * columns.max(1));
    let workers = match rows.div_ceil(task_rows) {
        tasks @ (0 | 1) => tasks,
        tasks => tasks.min(threads.count()),
    };
    share(threads, &mut vec![(); workers], (0..rows).step_by(task_rows), |(), first| {
        for index in first..rows.min(first + task_rows) {
            let place = Place([index / heads / queries, index / heads % queries, index % heads]);
            // SAFETY: the caller's promise; the row is within the shape, and no other task has it.
            unsafe { place.merge(merger) };
        }
    });
}

/// A batch, a query and a head.
///
/// # Safety
///
/// The unsafe methods check nothing. Each tensor must be valid host memory, and have this row and
/// the columns asked for; `T` must be its element type. No other thread may touch a written row.
#[derive(Clone, Copy)]
struct Place([usize; 3]);

impl Place {
    unsafe fn merge(self, merger: &Merger) {
        let mut states = [SoftmaxState::EMPTY; MAX_PARTS];
        for (state, part) in states.iter_mut().zip(merger.parts) {
            // SAFETY: the caller's promise.
            *state = unsafe { self.state_of(part) };
        }
        let filled = || merger.parts.iter().zip(&states).filter(|(_, state)| state.sum != 0.0);
        let all =
            Merged::new(filled().map(|(_, &state)| state), logit_scale_log2(merger.logit_scale));
        let (maximum, sum) = (all.maximum, all.sum::<f32>());

        let columns = merger.out.shape[3];
        for first in (0..columns).step_by(COLUMNS) {
            let (count, mut merged, mut values) =
                (COLUMNS.min(columns - first), [0.0; COLUMNS], [0.0; COLUMNS]);
            for (part, &state) in filled() {
                // SAFETY: the caller's promise, and every part has these columns.
                unsafe { self.load(&part.out, first, &mut values[..count]) };
                let share = all.weight(state) / sum;
                merged[..count].iter_mut().zip(&values).for_each(|(sum, x)| *sum += share * x);
            }
            // SAFETY: as above.
            unsafe { self.store(&merger.out, first, &merged[..count]) };
        }

        // SAFETY: the caller's promise, and both tensors hold fp32 in these columns.
        unsafe {
            if let Some(lse) = &merger.lse {
                self.scatter(lse, 0, &[maximum.mul_add(merger.logit_scale, sum.ln())]);
            }
            if let Some(merged) = &merger.state {
                self.scatter(merged, state::MAXIMUM, &[maximum]);
                self.scatter(merged, state::SUM, &[sum]);
            }
        }
    }

    unsafe fn state_of(self, part: &Part) -> SoftmaxState {
        // SAFETY: the caller's promise, and only a state is asked for its second column.
        let read = |column| unsafe { self.address::<f32>(&part.state, column).read() };
        let maximum = read(state::MAXIMUM);
        let sum = if part.is_lse { f32::from(!maximum.is_infinite()) } else { read(state::SUM) };
        SoftmaxState { maximum: maximum * part.score_factor, sum }
    }

    unsafe fn load(self, tensor: &Strided, first: usize, values: &mut [f32]) {
        // SAFETY: the caller's promise, and each arm reads the tensor's own dtype.
        unsafe {
            match tensor.dtype {
                DType::F16 => self
                    .gather(tensor, first, &mut [f16::ZERO; COLUMNS][..values.len()])
                    .convert_to_f32_slice(values),
                DType::BF16 => self
                    .gather(tensor, first, &mut [bf16::ZERO; COLUMNS][..values.len()])
                    .convert_to_f32_slice(values),
                _ => _ = self.gather(tensor, first, values),
            }
        }
    }

    unsafe fn store(self, tensor: &Strided, first: usize, values: &[f32]) {
        fn rounded<'a, T>(values: &[f32], room: &'a mut [T; COLUMNS]) -> &'a [T]
        where
            [T]: HalfFloatSliceExt,
        {
            room[..values.len()].convert_from_f32_slice(values);
            &room[..values.len()]
        }
        // SAFETY: the caller's promise, and each arm writes the tensor's own dtype.
        unsafe {
            match tensor.dtype {
                DType::F16 => self.scatter(tensor, first, rounded(values, &mut [f16::ZERO; _])),
                DType::BF16 => self.scatter(tensor, first, rounded(values, &mut [bf16::ZERO; _])),
                _ => self.scatter(tensor, first, values),
            }
        }
    }

    unsafe fn gather<'a, T: Copy>(
        self,
        tensor: &Strided,
        first: usize,
        to: &'a mut [T],
    ) -> &'a [T] {
        for (column, element) in (first..).zip(&mut *to) {
            // SAFETY: the caller's promise.
            *element = unsafe { self.address::<T>(tensor, column).read() };
        }
        to
    }

    unsafe fn scatter<T: Copy>(self, tensor: &Strided, first: usize, from: &[T]) {
        for (column, &element) in (first..).zip(from) {
            // SAFETY: the caller's promise.
            unsafe { self.address::<T>(tensor, column).write(element) };
        }
    }

    fn address<T>(self, tensor: &Strided, column: usize) -> *mut T {
        let Self([batch, query, head]) = self;
        let steps = [batch, query, head, column].into_iter().zip(tensor.strides);
        tensor.data.cast::<T>().wrapping_offset(steps.map(|(n, stride)| n as isize * stride).sum())
    }
}
