//! Closes the gaps in the lists of top-k attention. To the passes, a list without gaps is just a
//! block table whose pages have one slot.

use bytemuck::cast_slice_mut;

use crate::cpu::arena::Arena;
use crate::cpu::matrix::ViewMut;
use crate::problem::{Cache, Lengths, Problem, Strided, Workspace};
use crate::{DType, Result};

/// The bytes that the new lists take, at the start of the workspace.
pub fn workspace_size(problem: &Problem) -> usize {
    let Some(Cache { indices: Some(indices), .. }) = &problem.cache else { return 0 };
    Arena::measure(|arena| {
        carve(arena, indices);
    })
}

/// Returns the cache with lists that hold only slots which exist, and the rest of the workspace.
///
/// # Safety
///
/// The problem's tensors and a workspace of [`workspace_size`] bytes must be valid host memory, and
/// nothing else may use those bytes while the result lives.
pub unsafe fn close_gaps<'a>(
    problem: &Problem<'a>,
    workspace: Workspace<'a>,
) -> Result<(Option<Cache<'a>>, Workspace<'a>)> {
    let Some(cache @ Cache { indices: Some(indices), .. }) = problem.cache else {
        return Ok((problem.cache, workspace));
    };
    let ([sequences, k, ..], [pages, page_size, ..]) = (indices.shape, problem.k.shape);
    // SAFETY: the caller's promise.
    let mut lists = unsafe { Arena::carve(workspace, |arena| carve(arena, &indices))? };
    for sequence in 0..sequences {
        let (length, list) = cast_slice_mut::<_, i32>(lists.row_mut(sequence)).split_at_mut(1);
        // SAFETY: the caller's promise, and the checks keep each length within its list.
        let given = unsafe { cache.used_slots(sequence) }
            .map(|n| unsafe { indices.element::<i32>([sequence, n, 0, 0]) });
        let slots = given.filter(|&x| usize::try_from(x).is_ok_and(|x| x < pages * page_size));
        length[0] = list.iter_mut().zip(slots).map(|(entry, slot)| *entry = slot).count() as i32;
    }

    let (first, strides) = (lists.as_mut_ptr(), [1 + k as isize, 1, 0, 0]);
    let columns = |from: usize, count: usize| {
        let memory = Workspace::new(first.wrapping_add(from).cast(), 0);
        Strided::within(memory, DType::I32, [sequences, count, 1, 1], strides)
    };
    let (lengths, indices) = (Lengths::Each(columns(0, 1)), Some(columns(1, k)));
    Ok((Some(Cache { lengths, indices, ..cache }), workspace.after(workspace_size(problem))))
}

/// A row for each sequence: the length of its list, and then the list.
fn carve<'w>(arena: &mut Arena<'w>, indices: &Strided) -> ViewMut<'w> {
    let [sequences, k, ..] = indices.shape;
    arena.matrix(sequences, 1 + k, 1 + k)
}
