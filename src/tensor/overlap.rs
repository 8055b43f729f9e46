//! Whether two strided tensors share a byte.
//!
//! Their extents are not enough, since the gradients of a packed QKV interleave. Counting one tensor
//! up from its lowest byte and the other down from its highest, they meet exactly if the distance
//! between those two bytes is a sum of their strides, each taken at most as often as its axis allows.

use std::ops::Range;

use smallvec::SmallVec;

use crate::TensorView;

/// The problem is NP-hard. Slices of one array take a few steps, or one for each row.
const MOST_STEPS: u32 = 1 << 20;

/// A tensor with its extent, which settles most comparisons.
pub(crate) struct Footprint<'a> {
    pub view: &'a TensorView<'a>,
    /// The addresses from its lowest byte to one past its highest.
    extent: Range<i128>,
}

impl<'a> Footprint<'a> {
    pub fn new(view: &'a TensorView<'a>) -> Self {
        let (Range { start, end }, size) = (view.layout.extent(), view.dtype.size() as i128);
        let address = |offset: isize| view.data.addr() as i128 + offset as i128 * size;
        Self { view, extent: address(start)..address(end) }
    }

    /// Exact, except that tensors which are too hard to tell apart count as overlapping.
    #[inline]
    pub fn may_overlap(&self, other: &Footprint) -> bool {
        let (rising, falling) = (&self.extent, &other.extent);
        rising.start.max(falling.start) < rising.end.min(falling.end) && {
            let terms = simplified(terms(self.view).chain(terms(other.view)).collect());
            is_sum_of(&terms, falling.end - 1 - rising.start, &mut { MOST_STEPS })
        }
    }
}

/// Any multiple of `step` from 0 up to `reach`, in bytes.
#[derive(Clone, Copy)]
struct Term {
    step: i128,
    reach: i128,
}

type Terms = SmallVec<[Term; 10]>;

fn terms(view: &TensorView) -> impl Iterator<Item = Term> {
    let size = view.dtype.size() as i128;
    let axes = view.shape().iter().zip(view.strides()).map(move |(&count, &stride)| {
        let step = (stride as i128).abs() * size;
        Term { step, reach: step * (count as i128 - 1) }
    });
    axes.chain([Term { step: 1, reach: size - 1 }]).filter(|term| term.reach > 0)
}

/// Sorts by step, and joins each term to a smaller one that fills its gaps.
fn simplified(mut terms: Terms) -> Terms {
    terms.sort_unstable_by_key(|term| term.step);
    let mut joined = Terms::new();
    for term in terms {
        let fills = |x: &&mut Term| term.step % x.step == 0 && term.step <= x.reach + x.step;
        match joined.iter_mut().find(fills) {
            Some(smaller) => smaller.reach += term.reach,
            None => joined.push(term),
        }
    }
    joined
}

/// Tries each multiple of the largest step that leaves the others a remainder within their reach.
fn is_sum_of(terms: &[Term], total: i128, steps_left: &mut u32) -> bool {
    let Some((&Term { step, reach }, others)) = terms.split_last() else { return total == 0 };
    let least = (total - others.iter().map(|term| term.reach).sum::<i128>()).max(0);
    ((least + step - 1) / step..=total.min(reach) / step).any(|count| {
        *steps_left = steps_left.saturating_sub(1);
        *steps_left == 0 || is_sum_of(others, total - count * step, steps_left)
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::ptr::without_provenance_mut;

    use super::*;
    use crate::tensor::layout::Layout;
    use crate::{DType, DeviceId};

    fn may_overlap(first: &TensorView, second: &TensorView) -> bool {
        Footprint::new(first).may_overlap(&Footprint::new(second))
    }

    fn view(dtype: DType, at: usize, shape: &[usize], strides: &[isize]) -> TensorView<'static> {
        let layout = Layout::new(dtype, shape, strides).unwrap();
        let data = without_provenance_mut(at);
        TensorView { device: DeviceId::Cpu, dtype, data, layout, owner: None }
    }

    fn bytes(view: &TensorView) -> HashSet<isize> {
        let size = view.dtype.size() as isize;
        let of_element = |index: ndarray::IxDyn| {
            let offset = |axis: usize| index[axis] as isize * view.strides()[axis] * size;
            let start =
                view.data.addr() as isize + (0..view.shape().len()).map(offset).sum::<isize>();
            start..start + size
        };
        ndarray::indices(view.shape()).into_iter().flat_map(of_element).collect()
    }

    #[test]
    fn it_agrees_with_listing_every_byte() {
        let (seeds, mut overlapping) = (crate::conformance::seeds(20_000), 0);
        for seed in seeds.clone() {
            let mut random = fastrand::Rng::with_seed(seed);
            let [first, second] = [(); 2].map(|()| {
                let dtype = random.choice([DType::U8, DType::F16, DType::F32]).unwrap();
                let axes =
                    (0..random.usize(..5)).map(|_| (random.usize(..5), random.isize(-24..24)));
                let (shape, strides): (Vec<_>, Vec<_>) = axes.unzip();
                view(dtype, 4096 + random.usize(..16) * dtype.size(), &shape, &strides)
            });
            let expected = !bytes(&first).is_disjoint(&bytes(&second));
            assert_eq!(
                may_overlap(&first, &second),
                expected,
                "seed {seed}: {first:?} and {second:?}"
            );
            overlapping += usize::from(expected);
        }
        let count = seeds.count();
        assert!(count < 1000 || (count / 20..count / 2).contains(&overlapping), "{overlapping}");
    }

    #[test]
    fn huge_interleaved_tensors_are_told_apart() {
        let (tokens, row) = (1 << 26, 48 * 128);
        let heads = |first: usize, count| {
            let strides = [tokens as isize * row, row, 128, 1];
            view(DType::BF16, first * 256, &[64, tokens, count, 128], &strides)
        };
        let [q, k, v] = [heads(0, 32), heads(32, 8), heads(40, 8)];
        assert!(!may_overlap(&q, &k) && !may_overlap(&v, &k) && !may_overlap(&q, &v));
        assert!(may_overlap(&heads(33, 8), &v));
    }
}
