//! Block lists on the host, made from the pattern that they stand for.

use ndarray::{Array1, Array3, Array4, ArrayView2, s};

/// Which keys each query sees, to be passed as [`BlockLists`](crate::BlockLists).
#[derive(Clone, Debug)]
pub struct Pattern {
    /// The side of the blocks.
    pub block_size: usize,
    /// `(sequences or 1, heads or kv_heads or 1, queries, keys)`.
    pub visible: Array4<bool>,
}

/// The arguments of [`BlockLists`](crate::BlockLists), in the form in which tensors are uploaded.
pub(super) struct HostLists {
    pub offsets: Array3<f64>,
    pub indices: Array1<f64>,
    /// The mask indices and the bit masks, unless all blocks are whole.
    pub partial: Option<(Array1<f64>, Array3<f64>)>,
}

impl Pattern {
    /// With both a mask and the pattern in it, and every axis in full.
    pub(super) fn as_mask(&self, shape: [usize; 4], mask: Option<&Array4<u8>>) -> Array4<u8> {
        let (sequences, heads, ..) = self.visible.dim();
        Array4::from_shape_fn(shape, |(sequence, head, query, key)| {
            let place = [sequence, head, query, key];
            let is_shown = mask.is_none_or(|mask| {
                mask[std::array::from_fn::<_, 4, _>(|axis| place[axis] % mask.shape()[axis])] != 0
            });
            let own = [sequence % sequences, head / (shape[1] / heads), query, key];
            u8::from(is_shown && self.visible[own])
        })
    }

    /// Leaves out the blocks past the first `keys`.
    pub(super) fn lists(&self, keys: usize) -> HostLists {
        let (size, (sequences, heads, queries, columns)) = (self.block_size, self.visible.dim());
        let mut offsets = Array3::zeros((sequences, heads, queries.div_ceil(size) + 1));
        let (mut indices, mut mask_indices, mut bytes) = (Vec::new(), Vec::new(), Vec::new());
        for ((sequence, head, row), offset) in offsets.indexed_iter_mut() {
            *offset = indices.len() as f64;
            let rows = queries.min(row * size)..queries.min((row + 1) * size);
            for column in 0..keys.min(columns).div_ceil(size) {
                let keys = column * size..columns.min((column + 1) * size);
                let block = self.visible.slice(s![sequence, head, rows.clone(), keys]);
                if !block.iter().any(|&is_visible| is_visible) {
                    continue;
                }
                indices.push(column as f64);
                if block.iter().all(|&is_visible| is_visible) {
                    mask_indices.push(-1.0);
                } else {
                    mask_indices.push((bytes.len() / (size * size / 8)) as f64);
                    bytes.extend(packed(block, size));
                }
            }
        }
        let partial = (!bytes.is_empty()).then(|| {
            let shape = (bytes.len() / (size * size / 8), size, size / 8);
            (mask_indices.into(), Array3::from_shape_vec(shape, bytes).expect("masks are whole"))
        });
        HostLists { offsets, indices: indices.into(), partial }
    }
}

/// The bits past the ends of a sequence are set, and must not show anything.
fn packed(block: ArrayView2<bool>, size: usize) -> impl Iterator<Item = f64> {
    (0..size * size).step_by(8).map(move |first| {
        let bit = |n: usize| *block.get([first / size, first % size + n]).unwrap_or(&true);
        (0..8).map(|n| f64::from(u8::from(bit(n)) << n)).sum()
    })
}
