//! A call's keys and values as a cache would hold them. This shares no code with the backends.

use ndarray::{Array2, Array4, ArrayView1, ArrayViewMut1, ArrayViewMut2, ArrayViewMut3, s};

use super::{Call, Random, round};
use crate::{DType, Result};

/// A window of this many keys or more is none.
const UNLIMITED: usize = 1 << 29;

/// How a call's keys and values get to the kernels, if it is through a cache.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cache {
    /// Otherwise the cache has the dtype of the call.
    pub fp8: Option<DType>,
    /// Where each sequence lies.
    pub slots: Slots,
    /// The most that any sequence has.
    pub left_padding: usize,
    /// How many of each sequence's last tokens the call appends, if all have so many.
    pub appended: Option<usize>,
    /// The pairs that a rotary embedding turns, and whether they are interleaved.
    pub rotary: Option<(usize, bool)>,
    /// As [`CacheLayout::max_splits`](crate::CacheLayout::max_splits).
    pub splits: Option<usize>,
    /// Then fp8 is FlashMLA's layout, and nothing is appended.
    pub is_latent: bool,
}

/// Where the sequences lie in a cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Slots {
    /// Each in the entry of its number.
    #[default]
    InOrder,
    /// Shuffled, by batch indices.
    Indexed,
    /// In shuffled pages of this size.
    Paged(usize),
    /// Token by token in pages of this size, which lists name. Only in a latent cache.
    Listed(usize),
}

/// The tensors of a call through a cache. Unused slots are NaN, and unused pages are -1.
#[derive(Clone, Debug)]
pub(super) struct Filled {
    pub cache: Cache,
    /// Keys and values as they are stored, before the call and after it.
    pub before: [Array4<f64>; 2],
    pub after: [Array4<f64>; 2],
    /// The queries, keys and values that are passed, before any rotation.
    pub passed: [Array4<f64>; 3],
    pub table: Array2<f64>,
    pub lengths: Vec<usize>,
    pub left_padding: Vec<usize>,
    /// The cosines and the sines.
    pub angles: [Array2<f64>; 2],
}

impl Call {
    /// Makes this a forward pass through a cache. The inputs become what that attends over: rotated,
    /// and rounded to the cache's dtype.
    pub fn through(mut self, mut cache: Cache) -> Result<Self> {
        if cache.is_latent {
            return self.through_latent(cache);
        }
        let sequences: Vec<_> = self.reference()?.heads().filter(|head| head.index == 0).collect();
        let (dtype, random) = (self.inputs.dtype, &mut Random::new(1));
        let shortest = sequences.iter().map(|sequence| sequence.keys.len()).min().unwrap_or(0);
        cache.appended = cache.appended.map(|tokens| tokens.min(shortest));
        let appended = cache.appended.unwrap_or(0);
        let left_padding: Vec<_> =
            (0..sequences.len()).map(|s| cache.left_padding / (s + 1)).collect();
        let ends: Vec<_> = sequences
            .iter()
            .zip(&left_padding)
            .map(|(x, padding)| padding + x.keys.len())
            .collect();
        let (table, pages, page_size) = cache.slots.assign(&left_padding, &ends, random);

        let positions = ends.iter().max().unwrap_or(&0) + self.shape.queries;
        let angles = draw_angles(dtype, positions, cache.rotary.map_or(0, |x| x.0), random);
        if cache.fp8.is_some() {
            self.descales =
                [None, Some(self.draw_descales(random)?), Some(self.draw_descales(random)?)];
        }

        let has_window = self.options.window.iter().flatten().any(|&keys| keys < UNLIMITED);
        let queries_advance = self.shape.causal || has_window;
        let inputs = &mut self.inputs;
        let like = |x: &Array4<f64>, [batch, rows]: [usize; 2]| {
            Array4::from_elem((batch, rows, x.dim().2, x.dim().3), f64::NAN)
        };
        let mut before = [&inputs.k, &inputs.v].map(|x| like(x, [pages, page_size]));
        let mut new = [&inputs.k, &inputs.v].map(|x| like(x, [sequences.len(), appended]));
        let (mut after, passed_q) = (before.clone(), inputs.q.clone());
        for (s, sequence) in sequences.iter().enumerate() {
            let first_new = ends[s] - appended;
            for (side, tensor) in [&mut inputs.k, &mut inputs.v].into_iter().enumerate() {
                for (key, slot) in sequence.keys.clone().zip(left_padding[s]..) {
                    let place = s![table[[s, slot / page_size]] as usize, slot % page_size, .., ..];
                    let mut token = tensor.slice_mut(s![sequence.batch, key, .., ..]);
                    if slot >= first_new {
                        new[side].slice_mut(s![s, slot - first_new, .., ..]).assign(&token);
                    }
                    if side == 0 && slot >= first_new {
                        token
                            .rows_mut()
                            .into_iter()
                            .for_each(|row| cache.rotate(row, &angles, slot));
                    }
                    let mut stored = after[side].slice_mut(place);
                    let descales = self.descales[1 + side].as_ref().map(|x| x.row(s));
                    quantise(token, stored.view_mut(), descales, cache.fp8.unwrap_or(dtype));
                    if slot < first_new {
                        before[side].slice_mut(place).assign(&stored);
                    }
                }
            }
            let queries = inputs.q.slice_mut(s![sequence.batch, .., .., ..]);
            cache.rotate_queries(queries, &angles, first_new, queries_advance);
        }
        inputs.q.mapv_inplace(|x| round(dtype, x));

        let (lengths, [k, v]) = (ends.iter().map(|end| end - appended).collect(), new);
        let passed = [passed_q, k, v];
        self.filled = Some(Box::new(Filled {
            cache,
            before,
            after,
            passed,
            table,
            lengths,
            left_padding,
            angles,
        }));
        Ok(self)
    }
}

impl Slots {
    /// The table, the number of pages, and their size. Listed tokens count as pages of one slot.
    pub(super) fn assign(
        self,
        starts: &[usize],
        ends: &[usize],
        random: &mut Random,
    ) -> (Array2<f64>, usize, usize) {
        let longest = ends.iter().copied().max().unwrap_or(0);
        let (page_size, entries) = match self {
            Self::Paged(size) => (size, longest / size + 2),
            Self::Listed(_) => (1, longest + 1),
            _ => (longest + 3, 1),
        };
        let mut free = random.permutation(ends.len() * entries + 1);
        if self == Self::InOrder {
            free.sort_unstable();
        }
        let table = Array2::from_shape_fn((ends.len(), entries), |(s, entry)| {
            let is_used = starts[s] < ends[s]
                && (starts[s] / page_size..ends[s].div_ceil(page_size)).contains(&entry);
            if is_used { free[s * entries + entry] as f64 } else { -1.0 }
        });
        (table, free.len(), page_size)
    }
}

impl Cache {
    /// Rotates a sequence's queries, which are all at the position `first` unless they `advance`.
    fn rotate_queries(
        &self,
        mut queries: ArrayViewMut3<f64>,
        angles: &[Array2<f64>; 2],
        first: usize,
        advance: bool,
    ) {
        for (query, mut token) in queries.outer_iter_mut().enumerate() {
            let position = first + if advance { query } else { 0 };
            token.rows_mut().into_iter().for_each(|row| self.rotate(row, angles, position));
        }
    }

    /// Multiplies each pair, as a complex number, by the position's. It is done in fp32 so that the
    /// cache's bits can be predicted.
    fn rotate(&self, mut row: ArrayViewMut1<f64>, [cos, sin]: &[Array2<f64>; 2], position: usize) {
        let Some((_, is_interleaved)) = self.rotary else { return };
        let pairs = cos.ncols();
        for pair in 0..pairs {
            let [real, imaginary] =
                if is_interleaved { [2 * pair, 2 * pair + 1] } else { [pair, pair + pairs] };
            let [a, b, c, d] =
                [row[real], row[imaginary], cos[[position, pair]], sin[[position, pair]]]
                    .map(|x| x as f32);
            (row[real], row[imaginary]) = ((a * c - b * d).into(), (a * d + b * c).into());
        }
    }
}

/// The cosines and the sines of a random angle for each position and pair.
fn draw_angles(
    dtype: DType,
    positions: usize,
    pairs: usize,
    random: &mut Random,
) -> [Array2<f64>; 2] {
    let turns = random.normals((positions, pairs)) * 3.0;
    [f64::cos, f64::sin].map(|of| turns.mapv(|turn| round(dtype, of(turn))))
}

/// Stores each head of `token` in `dtype`, and leaves in `token` what the stored values stand for.
fn quantise(
    mut token: ArrayViewMut2<f64>,
    mut stored: ArrayViewMut2<f64>,
    descales: Option<ArrayView1<f64>>,
    dtype: DType,
) {
    for (head, (mut row, mut stored)) in
        token.outer_iter_mut().zip(stored.outer_iter_mut()).enumerate()
    {
        let descale = descales.map_or(1.0, |x| x[head]);
        stored.assign(&row.mapv(|x| round(dtype, f64::from(x as f32 / descale as f32))));
        row.assign(&(&stored * descale));
    }
}
