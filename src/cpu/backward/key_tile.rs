//! A tile of keys and values as operands, and its gradients, as a team shares them.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::job::Job;
use crate::cpu::arena::Arena;
use crate::cpu::dropout;
use crate::cpu::head::Head;
use crate::cpu::kernels::SIDE;
use crate::cpu::long_sum::LongSum;
use crate::cpu::lookahead::Region;
use crate::cpu::matrix::{View, ViewMut};
use crate::cpu::rows::Rows;
use crate::cpu::sizes::{TILE, padded_keys};
use crate::cpu::tiling::{Dim, Tiling};

pub struct KeyTile<'w> {
    pub range: Range<usize>,
    /// With block lists each span loads those that it visits, since few spans share any one, and a
    /// copy of a whole head would take as much memory as its tensors.
    pub operands: Option<Operands<'w>>,
    /// Only the span whose turn it is locks them.
    gradients: Option<Mutex<KeySums<'w>>>,
    /// Where `gradients` are, which can thus be prefetched out of turn.
    pub gradient_regions: [Region; 2],
}

pub struct Operands<'w> {
    /// The keys that they hold.
    pub range: Range<usize>,
    pub keys: ViewMut<'w>,
    pub values: ViewMut<'w>,
    /// The keys again, for dQ, if `keys` holds pairs: transposed for a matrix unit, or else widened.
    second_keys: Option<ViewMut<'w>>,
}

/// Which sweeps need the operands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sweeps {
    First,
    Second,
    Both,
}

pub struct KeySums<'w> {
    /// Not yet times the scale's magnitude.
    pub dk: LongSum<'w>,
    /// Not yet times the scale of dropout.
    pub dv: LongSum<'w>,
}

impl<'w> Operands<'w> {
    /// With room for so many keys.
    pub fn new(Job { tiling, tensors, .. }: &Job, keys: usize, arena: &mut Arena<'w>) -> Self {
        let (rows, &Tiling { key_dim, value_dim, .. }) = (padded_keys(keys), tiling);
        let paired = tiling.kernels.values_per_word() > 1;
        let float_keys = |arena: &mut Arena<'w>| arena.spread(rows, key_dim.width);
        Self {
            range: 0..0,
            keys: if paired { tiling.operand_tile(arena, key_dim) } else { float_keys(arena) },
            values: tiling.operand_tile(arena, value_dim),
            second_keys: (paired && tensors.query_results.is_some()).then(|| {
                tiling.transposed_tile(arena, key_dim).unwrap_or_else(|| float_keys(arena))
            }),
        }
    }

    pub fn load(&mut self, job: &Job, head: &Head, keys: Range<usize>, sweeps: Sweeps) {
        let Tiling { problem, kernels, .. } = job.tiling;
        let (selection, rows) = (head.select_keys(&keys), padded_keys(keys.len()));
        // SAFETY: see the module `cpu`; these are only read.
        let [k, v] = [&problem.k, &problem.v].map(|x| unsafe { Rows::new(x, &selection) });
        let is_first = sweeps != Sweeps::Second;
        let is_second = sweeps != Sweeps::First && job.tensors.query_results.is_some();
        let widens = self.second_keys.is_some() && kernels.matrix_unit().is_none();
        if is_first || (is_second && !widens) {
            kernels.load_operand(&k, self.keys.top_mut(rows));
        }
        match (self.second_keys.as_mut().filter(|_| is_second), kernels.matrix_unit()) {
            (None, _) => {}
            (Some(widened), None) => kernels.load(&k, widened.top_mut(rows)),
            (Some(to), Some(unit)) => {
                unit.transpose_pairs(self.keys.top(rows.next_multiple_of(SIDE)), to.view_mut());
            }
        }
        if is_first {
            kernels.load_operand(&v, self.values.top_mut(rows));
        }
        self.range = keys;
    }

    pub fn keys_for_dq(&self) -> View<'_> {
        self.second_keys.as_ref().unwrap_or(&self.keys).view()
    }
}

impl<'w> KeyTile<'w> {
    /// With room for so many keys.
    pub fn new(
        job @ Job { tiling, tensors, .. }: &Job,
        keys: usize,
        arena: &mut Arena<'w>,
    ) -> Self {
        let mut sums = |dim: Dim| tiling.sums_over_rows(arena, padded_keys(keys), dim.width);
        let gradients = (tensors.key_results)
            .map(|_| KeySums { dk: sums(tiling.key_dim), dv: sums(tiling.value_dim) });
        Self {
            range: 0..0,
            operands: tiling.problem.block_lists.is_none().then(|| Operands::new(job, keys, arena)),
            gradient_regions: gradients
                .as_ref()
                .map(|sums| [sums.dk.recent().region(), sums.dv.recent().region()])
                .unwrap_or_default(),
            gradients: gradients.map(Mutex::new),
        }
    }

    pub fn gradients(&self) -> Option<MutexGuard<'_, KeySums<'w>>> {
        Some(self.gradients.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn start(&mut self, job: &Job, head: &Head, keys: Range<usize>) {
        let Tiling { kernels, key_dim, value_dim, .. } = job.tiling;
        if let Some(operands) =
            self.operands.as_mut().filter(|_| !head.rows_seeing(&keys).is_empty())
        {
            operands.load(job, head, keys.clone(), Sweeps::Both);
        }
        if let Some(mut sums) = self.gradients() {
            sums.dk.start(kernels, padded_keys(keys.len()), key_dim.width);
            sums.dv.start(kernels, padded_keys(keys.len()), value_dim.width);
        }
        self.range = keys;
    }

    pub fn finish(&mut self, job: &Job, head: &Head) {
        let Tiling { problem, kernels, .. } = &job.tiling;
        let Some((mut sums, results)) = self.gradients().zip(job.tensors.key_results.as_ref())
        else {
            return;
        };
        let selection = head.select_keys(&self.range);
        // SAFETY: see the module `cpu`; only this tile has these keys.
        let [dk, dv] = [&results.dk, &results.dv].map(|x| unsafe { Rows::new(x, &selection) });
        // The scale's sign came in with the queries.
        kernels.store(sums.dk.finish(*kernels), &[problem.scale.magnitude; TILE], &dk);
        kernels.store(sums.dv.finish(*kernels), &[dropout::scale(problem); TILE], &dv);
    }
}
