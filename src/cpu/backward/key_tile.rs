//! A tile of keys and values, and its gradients, as a team shares them.

use std::ops::Range;

use super::{Backward, KeyResults};
use crate::cpu::arena::Arena;
use crate::cpu::lookahead::Region;
use crate::cpu::matrix::{View, ViewMut};
use crate::cpu::rows::Rows;
use crate::cpu::threads::InTurns;
use crate::cpu::tiling::{TILE, Tiling, padded_keys};

pub struct KeyTile<'w> {
    pub range: Range<usize>,
    pub keys: ViewMut<'w>,
    pub values: ViewMut<'w>,
    /// The keys again, for dQ, if `keys` holds pairs.
    widened_keys: Option<ViewMut<'w>>,
    pub gradients: Option<InTurns<KeyGradients<'w>>>,
    /// Where `gradients` are, which can thus be prefetched out of turn.
    gradient_regions: [Region; 2],
}

pub struct KeyGradients<'w> {
    /// Not yet times the scale's magnitude.
    pub dk: ViewMut<'w>,
    pub dv: ViewMut<'w>,
}

impl<'w> KeyTile<'w> {
    pub fn new(pass: &Backward, range: Range<usize>, arena: &mut Arena<'w>) -> Self {
        let Backward { tiling, tensors, .. } = pass;
        let rows = padded_keys(range.len());
        let paired = tiling.kernels.values_per_word() > 1;
        let sums = |arena: &mut Arena<'w>| arena.matrix(rows, tiling.width, tiling.width);
        let gradients =
            (tensors.keys.is_some()).then(|| KeyGradients { dk: sums(arena), dv: sums(arena) });
        Self {
            range,
            keys: if paired { tiling.operand_tile(arena) } else { tiling.head_wide(arena, rows) },
            values: tiling.operand_tile(arena),
            widened_keys: (paired && tensors.queries.is_some())
                .then(|| tiling.head_wide(arena, rows)),
            gradient_regions: gradients
                .as_ref()
                .map(|sums| [sums.dk.region(), sums.dv.region()])
                .unwrap_or_default(),
            gradients: gradients.map(InTurns::new),
        }
    }

    pub fn float_keys(&self) -> View<'_> {
        self.widened_keys.as_ref().unwrap_or(&self.keys).view()
    }

    pub fn first_sweep_regions(&self) -> [Region; 2] {
        [self.keys.region(), self.values.region()]
    }

    pub fn second_sweep_regions(&self) -> [Region; 3] {
        let [dk, dv] = self.gradient_regions;
        [self.float_keys().region(), dk, dv]
    }

    pub fn start(&mut self, pass: &Backward, head: usize) {
        let tiling @ Tiling { problem, kernels, .. } = &pass.tiling;
        let selection = tiling.select_keys(head, &self.range);
        // SAFETY: `Backward::run` was promised valid tensors, and these are only read.
        let [k, v] = [&problem.k, &problem.v].map(|x| unsafe { Rows::new(x, &selection) });
        let rows = padded_keys(self.range.len());
        kernels.load_operand(&k, self.keys.top_mut(rows));
        if let Some(keys) = &mut self.widened_keys {
            kernels.load(&k, keys.view_mut());
        }
        kernels.load_operand(&v, self.values.top_mut(rows));
        if let Some(KeyGradients { dk, dv }) = self.gradients.as_mut().map(InTurns::restart) {
            dk.clear();
            dv.clear();
        }
    }

    pub fn finish(&mut self, pass: &Backward, head: usize) {
        let tiling @ Tiling { problem, kernels, .. } = &pass.tiling;
        let (Some(sums), Some(KeyResults { dk, dv })) = (&mut self.gradients, &pass.tensors.keys)
        else {
            return;
        };
        let (sums, selection) = (sums.restart(), tiling.select_keys(head, &self.range));
        // SAFETY: `Backward::run` was promised valid tensors, and only this tile has these keys.
        let [dk, dv] = [dk, dv].map(|x| unsafe { Rows::new(x, &selection) });
        // The scale's sign came in with the queries.
        kernels.store(sums.dk.view(), &[problem.scale.magnitude; TILE], &dk);
        kernels.store(sums.dv.view(), &[1.0; TILE], &dv);
    }
}
