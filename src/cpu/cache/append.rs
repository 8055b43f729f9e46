//! Writes new keys and values into a cache, and rotates the keys and the queries.

use super::slots;
use crate::Threads;
use crate::cpu::kernels::Kernels;
use crate::cpu::matrix::{View, ViewMut};
use crate::cpu::rows::{Rows, Selection};
use crate::cpu::sharing::{share, worth_waking};
use crate::gpu::table::MAX_HEAD_DIM;
use crate::problem::{Append, Cache, Problem, Rotary, Strided, Workspace};

/// An element moves in about the time of this many multiply-adds.
const WORK_PER_ELEMENT: usize = 16;

type WholeRow = [f32; MAX_HEAD_DIM];

/// The bytes that the rotated queries take, at the start of the workspace.
pub fn workspace_size(problem: &Problem) -> usize {
    let is_rotated = problem.cache.and_then(|cache| cache.append?.rotary).is_some();
    let elements: usize = problem.q.shape.iter().product();
    if is_rotated { (elements + 1) * problem.dtype.size() } else { 0 }
}

/// Returns the queries to attend with, and the rest of the workspace.
///
/// # Safety
///
/// The problem's tensors and a workspace of [`workspace_size`] bytes must be valid host memory.
pub unsafe fn run<'a>(
    threads: &dyn Threads,
    kernels: &'static dyn Kernels,
    problem: &Problem<'a>,
    workspace: Workspace<'a>,
) -> (Strided<'a>, Workspace<'a>) {
    let Some(cache @ Cache { append: Some(append), .. }) = &problem.cache else {
        return (problem.q, workspace);
    };
    let mut q = problem.q;
    if append.rotary.is_some() {
        let [_, queries, heads, dim] = q.shape;
        let aligned = workspace.after(workspace.data.align_offset(q.dtype.size()));
        let strides = [queries * heads * dim, heads * dim, dim, 1].map(|stride| stride as isize);
        q = Strided::within(aligned, q.dtype, q.shape, strides);
    }
    let appender = Appender { problem, cache, append, q, kernels };
    let elements =
        append.k.shape.iter().product::<usize>() + append.v.shape.iter().product::<usize>();
    // By heads, since two sequences may name one slot.
    let workers = &mut vec![(); worth_waking(threads, &[elements, WORK_PER_ELEMENT])];
    let is_empty = problem.batch == 0 || problem.queries + cache.appended() == 0;
    let heads = if is_empty { 0 } else { problem.kv_heads };
    share(threads, workers, 0..heads, |(), head| {
        // SAFETY: the caller's promise, and each head is one thread's.
        (0..problem.batch).for_each(|sequence| unsafe { appender.run(sequence, head) })
    });
    (q, workspace.after(workspace_size(problem)))
}

/// Its unsafe methods need valid tensors, and no other thread on the rows that they write.
struct Appender<'a> {
    problem: &'a Problem<'a>,
    cache: &'a Cache<'a>,
    append: &'a Append<'a>,
    /// Where the rotated queries go.
    q: Strided<'a>,
    kernels: &'static dyn Kernels,
}

impl Appender<'_> {
    unsafe fn run(&self, sequence: usize, key_head: usize) {
        let Self { problem, append, .. } = self;
        let end = slots::used(self.cache, sequence).end;
        let first = end - self.cache.appended();
        let [k_descale, v_descale] = [&problem.descales.k, &problem.descales.v]
            .map(|scales| slots::descale(scales, sequence, key_head));
        let places = slots::runs(problem, sequence, first..end)
            .flat_map(|(page, rows)| rows.map(move |row| [page, row, key_head]));
        // SAFETY: the caller's promise, and the checks have found every slot and position to exist.
        unsafe {
            for (token, place) in places.enumerate() {
                let mut key = self.load(&append.k, [sequence, token, key_head]);
                if let Some(rotary) = &append.rotary {
                    rotate(&mut key, rotary, &self.angles(rotary, first + token));
                }
                self.store(key, k_descale, &problem.k, place);
                self.store(
                    self.load(&append.v, [sequence, token, key_head]),
                    v_descale,
                    &problem.v,
                    place,
                );
            }

            let Some(rotary) = &append.rotary else { return };
            let group = problem.group();
            for token in 0..problem.queries {
                let angles =
                    self.angles(rotary, first + if rotary.queries_advance { token } else { 0 });
                for head in key_head * group..(key_head + 1) * group {
                    let mut query = self.load(&problem.q, [sequence, token, head]);
                    rotate(&mut query, rotary, &angles);
                    self.store(query, 1.0, &self.q, [sequence, token, head]);
                }
            }
        }
    }

    unsafe fn angles(&self, rotary: &Rotary, position: usize) -> [WholeRow; 2] {
        // SAFETY: the caller's promise.
        [&rotary.cos, &rotary.sin].map(|table| unsafe { self.load(table, [0, position, 0]) })
    }

    unsafe fn load(&self, tensor: &Strided, place: [usize; 3]) -> WholeRow {
        let (mut row, selection, dim) = ([0.0; _], Selection::one(place), tensor.shape[3]);
        // SAFETY: the caller's promise.
        self.kernels
            .load(&unsafe { Rows::new(tensor, &selection) }, ViewMut::new(&mut row, 1, dim, dim));
        row
    }

    unsafe fn store(&self, mut row: WholeRow, descale: f32, tensor: &Strided, place: [usize; 3]) {
        if descale != 1.0 {
            let finite = row[..tensor.shape[3]].iter_mut().filter(|x| x.is_finite());
            finite.for_each(|x| *x = (*x / descale).clamp(f32::MIN, f32::MAX));
        }
        let (row, selection) = (View::new(&row, 1, row.len(), row.len()), Selection::one(place));
        // SAFETY: the caller's promise.
        self.kernels.store(row, &[1.0], &unsafe { Rows::new(tensor, &selection) });
    }
}

fn rotate(row: &mut WholeRow, rotary: &Rotary, [cos, sin]: &[WholeRow; 2]) {
    let pairs = rotary.cos.shape[3];
    let (step, gap) = if rotary.is_interleaved { (2, 1) } else { (1, pairs) };
    for pair in 0..pairs {
        let [x, y] = [row[pair * step], row[pair * step + gap]];
        row[pair * step] = x * cos[pair] - y * sin[pair];
        row[pair * step + gap] = y * cos[pair] + x * sin[pair];
    }
}
