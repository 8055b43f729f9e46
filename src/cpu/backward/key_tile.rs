//! A tile of keys and values, and its gradients, as a team shares them.

use std::ops::Range;

use super::job::Job;
use crate::cpu::arena::Arena;
use crate::cpu::dropout;
use crate::cpu::head::Head;
use crate::cpu::kernels::SIDE;
use crate::cpu::long_sum::LongSum;
use crate::cpu::lookahead::Region;
use crate::cpu::matrix::{View, ViewMut};
use crate::cpu::rows::Rows;
use crate::cpu::sharing::InTurns;
use crate::cpu::sizes::{TILE, padded_keys};
use crate::cpu::tiling::{Dim, Tiling};

pub struct KeyTile<'w> {
    pub range: Range<usize>,
    pub keys: ViewMut<'w>,
    pub values: ViewMut<'w>,
    /// The keys again, for dQ, if `keys` holds pairs: transposed for a matrix unit, or else widened.
    second_keys: Option<ViewMut<'w>>,
    pub gradients: Option<InTurns<KeySums<'w>>>,
    /// Where `gradients` are, which can thus be prefetched out of turn.
    gradient_regions: [Region; 2],
}

pub struct KeySums<'w> {
    /// Not yet times the scale's magnitude.
    pub dk: LongSum<'w>,
    /// Not yet times the scale of dropout.
    pub dv: LongSum<'w>,
}

impl<'w> KeyTile<'w> {
    /// With room for so many keys.
    pub fn new(Job { tiling, tensors, .. }: &Job, keys: usize, arena: &mut Arena<'w>) -> Self {
        let (rows, &Tiling { key_dim, value_dim, .. }) = (padded_keys(keys), tiling);
        let paired = tiling.kernels.values_per_word() > 1;
        let mut sums = |Dim { width, .. }| {
            LongSum::carve(arena, tiling.blocks_per_tile(), |arena| {
                arena.matrix(rows, width, width)
            })
        };
        let gradients =
            tensors.key_results.map(|_| KeySums { dk: sums(key_dim), dv: sums(value_dim) });
        let float_keys = |arena: &mut Arena<'w>| arena.spread(rows, key_dim.width);
        Self {
            range: 0..0,
            keys: if paired { tiling.operand_tile(arena, key_dim) } else { float_keys(arena) },
            values: tiling.operand_tile(arena, value_dim),
            second_keys: (paired && tensors.query_results.is_some()).then(|| {
                tiling.transposed_tile(arena, key_dim).unwrap_or_else(|| float_keys(arena))
            }),
            gradient_regions: gradients
                .as_ref()
                .map(|sums| [sums.dk.recent().region(), sums.dv.recent().region()])
                .unwrap_or_default(),
            gradients: gradients.map(InTurns::new),
        }
    }

    pub fn keys_for_dq(&self) -> View<'_> {
        self.second_keys.as_ref().unwrap_or(&self.keys).view()
    }

    pub fn first_sweep_regions(&self) -> [Region; 2] {
        [self.keys.region(), self.values.region()]
    }

    pub fn second_sweep_regions(&self) -> [Region; 3] {
        let [dk, dv] = self.gradient_regions;
        [self.keys_for_dq().region(), dk, dv]
    }

    pub fn start(&mut self, job: &Job, head: &Head, keys: Range<usize>) {
        let Tiling { problem, kernels, key_dim, value_dim, .. } = job.tiling;
        let (selection, rows) = (head.select_keys(&keys), padded_keys(keys.len()));
        if !head.rows_seeing(&keys).is_empty() {
            // SAFETY: see the module `cpu`; these are only read.
            let [k, v] = [&problem.k, &problem.v].map(|x| unsafe { Rows::new(x, &selection) });
            kernels.load_operand(&k, self.keys.top_mut(rows));
            match (&mut self.second_keys, kernels.matrix_unit()) {
                (None, _) => {}
                (Some(widened), None) => kernels.load(&k, widened.top_mut(rows)),
                (Some(to), Some(unit)) => {
                    unit.transpose_pairs(self.keys.top(rows.next_multiple_of(SIDE)), to.view_mut());
                }
            }
            kernels.load_operand(&v, self.values.top_mut(rows));
        }
        if let Some(KeySums { dk, dv }) = self.gradients.as_mut().map(InTurns::restart) {
            dk.start(kernels, rows, key_dim.width);
            dv.start(kernels, rows, value_dim.width);
        }
        self.range = keys;
    }

    pub fn finish(&mut self, job: &Job, head: &Head) {
        let Tiling { problem, kernels, .. } = &job.tiling;
        let (Some(sums), Some(results)) = (&mut self.gradients, &job.tensors.key_results) else {
            return;
        };
        let (sums, selection) = (sums.restart(), head.select_keys(&self.range));
        // SAFETY: see the module `cpu`; only this tile has these keys.
        let [dk, dv] = [&results.dk, &results.dv].map(|x| unsafe { Rows::new(x, &selection) });
        // The scale's sign came in with the queries.
        kernels.store(sums.dk.finish(*kernels), &[problem.scale.magnitude; TILE], &dk);
        kernels.store(sums.dv.finish(*kernels), &[dropout::scale(problem); TILE], &dv);
    }
}
