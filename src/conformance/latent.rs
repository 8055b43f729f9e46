//! A call's keys as a latent cache would hold them. This shares no code with the backends.

use half::bf16;
use ndarray::{Array1, Array2, Array4, ArrayViewMut1, s};

use super::cache::Filled;
use super::{Cache, Call, Random, Slots, round};
use crate::{DType, F8E4M3, Result};

/// What lists hold besides slots of the cache.
const GAPS: [i32; 5] = [-1, -1, -7, i32::MIN, i32::MAX];

impl Call {
    /// As [`through`](Self::through). The values become the start of the keys.
    pub(super) fn through_latent(mut self, cache: Cache) -> Result<Self> {
        let sequences: Vec<_> = self.reference()?.heads().filter(|head| head.index == 0).collect();
        let (inputs, random) = (&mut self.inputs, &mut Random::new(1));
        let tokens = if cache.fp8.is_some() { quantise(&mut inputs.k) } else { inputs.k.clone() };
        inputs.v = inputs.k.slice(s![.., .., .., ..inputs.v.dim().3]).to_owned();

        let mut lengths: Vec<_> = sequences.iter().map(|x| x.keys.len()).collect();
        let left_padding: Vec<_> =
            (0..lengths.len()).map(|s| cache.left_padding / (s + 1)).collect();
        lengths.iter_mut().zip(&left_padding).for_each(|(length, padding)| *length += padding);
        let (mut table, mut pages, mut page_size) =
            cache.slots.assign(&left_padding, &lengths, random);
        // Each sequence's slots, counted over all pages.
        let slots_of = |s: usize| {
            let place = |slot| table[[s, slot / page_size]] as usize * page_size + slot % page_size;
            (left_padding[s]..lengths[s]).map(place).collect()
        };
        let slots: Vec<Vec<_>> = (0..lengths.len()).map(slots_of).collect();
        if let Slots::Listed(size) = cache.slots {
            // One more page, so that the last slot is unused.
            (pages, page_size) = (pages.div_ceil(size) + 1, size);
            (table, lengths) = lists_with_gaps(&slots, pages * page_size, random);
        }

        // A byte of all ones is NaN in e4m3, and so are two of them in bf16 and four in fp32.
        let unused = if cache.fp8.is_some() { 255.0 } else { f64::NAN };
        let (_, _, kv_heads, width) = tokens.dim();
        let mut stored = Array4::from_elem((pages, page_size, kv_heads, width), unused);
        for (sequence, slots) in sequences.iter().zip(&slots) {
            for (key, slot) in sequence.keys.clone().zip(slots) {
                let token = tokens.slice(s![sequence.batch, key, .., ..]);
                stored.slice_mut(s![slot / page_size, slot % page_size, .., ..]).assign(&token);
            }
        }
        let passed = [inputs.q.clone(), Array4::default([0; 4]), Array4::default([0; 4])];
        let (before, angles) = ([stored, Array4::default([0; 4])], Default::default());
        let after = before.clone();
        let filled = Filled { cache, before, after, passed, table, lengths, left_padding, angles };
        self.filled = Some(Box::new(filled));
        Ok(self)
    }
}

/// The lists and their lengths. Past its length, a list names the cache's last slot, which is NaN.
fn lists_with_gaps(
    slots: &[Vec<usize>],
    capacity: usize,
    random: &mut Random,
) -> (Array2<f64>, Vec<usize>) {
    let mut with_gaps = |slots: &Vec<usize>| {
        let mut list = Vec::new();
        for (n, &slot) in slots.iter().enumerate() {
            // One gap is longer than any tile.
            let gap = if n == 40 { 130 } else { random.pick(&[0, 0, 0, 0, 1, 2]) };
            list.extend((0..gap).map(|_| f64::from(random.pick(&GAPS))));
            list.push(slot as f64);
        }
        list.push(capacity as f64);
        list
    };
    let lists: Vec<_> = slots.iter().map(&mut with_gaps).collect();
    let lengths: Vec<_> = lists.iter().map(Vec::len).collect();
    let shape = (lists.len(), lengths.iter().max().map_or(0, |longest| longest + 3));
    let entry = |(s, n): (usize, usize)| lists[s].get(n).copied().unwrap_or(capacity as f64 - 1.0);
    (Array2::from_shape_fn(shape, entry), lengths)
}

/// The bytes of `keys` in FlashMLA's layout. It leaves in `keys` what those stand for.
pub(crate) fn quantise(keys: &mut Array4<f64>) -> Array4<f64> {
    let (batch, rows, heads, _) = keys.dim();
    let mut bytes = Array4::zeros((batch, rows, heads, 656));
    for (key, mut token) in keys.rows_mut().into_iter().zip(bytes.rows_mut()) {
        token.assign(&quantise_token(key));
    }
    bytes
}

fn quantise_token(mut key: ArrayViewMut1<f64>) -> Array1<f64> {
    let (mut values, mut scales) = (Vec::new(), Vec::new());
    for mut group in key.slice_mut(s![..512]).exact_chunks_mut(128) {
        let scale = (group.fold(1e-4, |most: f64, x| most.max(x.abs())) / 448.0) as f32;
        scales.extend(scale.to_le_bytes());
        for x in &mut group {
            let stored = F8E4M3::from_f32(*x as f32 / scale);
            values.push(bytemuck::cast(stored));
            *x = round(DType::BF16, (stored.to_f32() * scale).into());
        }
    }
    let rest = key.iter().skip(512).flat_map(|&x| bf16::from_f64(x).to_le_bytes());
    values.into_iter().chain(scales).chain(rest).map(f64::from).collect()
}
