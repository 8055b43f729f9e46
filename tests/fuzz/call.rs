//! Draws a call of any kind, and spoils it.

use fastrand::Rng;
use flash_attn_hip::DType::{BF16, F8E4M3, F16, F32, I32, U8, U64};
use flash_attn_hip::{Alignment, DType};

use crate::tensor::{DTYPES, Described};

pub const BLOCK_SIZE: usize = 64;
const ODD_NUMBERS: [f32; 9] =
    [0.0, -1.0, 1.0, 1e-40, 1e-30, 1e30, f32::MAX, f32::INFINITY, f32::NAN];
const ODD_INDICES: [i32; 6] = [-1, 17, 1000, 1 << 29, i32::MAX, i32::MIN];
const SMALL_SIZES: [usize; 10] = [0, 1, 1, 2, 2, 3, 5, 16, 17, 70];
const HUGE_SIZES: [usize; 9] =
    [257, 65_536, 1 << 20, 1 << 28, 1 << 29, (1 << 29) + 1, 1 << 32, 1 << 62, usize::MAX];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Forward,
    Backward,
    QueryPhase,
    KeyValuePhase,
    Cached,
    Append,
    Merge,
    DropoutMask,
}

#[derive(Debug)]
pub struct Call {
    pub kind: Kind,
    pub tensors: Vec<Described>,
    pub is_causal: bool,
    pub alignment: Alignment,
    pub window: [Option<usize>; 2],
    pub scale: Option<f32>,
    pub softcap: Option<f32>,
    pub dropout: Option<f32>,
    pub length: Option<usize>,
    pub splits: Option<usize>,
}

fn one_in(random: &mut Rng, count: u32) -> bool {
    random.u32(..count) == 0
}

fn size(random: &mut Rng, huge: bool) -> usize {
    let sizes: &[_] = if huge && one_in(random, 4) { &HUGE_SIZES } else { &SMALL_SIZES };
    *random.choice(sizes).unwrap()
}

impl Call {
    pub fn draw(random: &mut Rng, huge: bool) -> Self {
        use Kind::*;
        let kinds =
            [Forward, Backward, QueryPhase, KeyValuePhase, Cached, Append, Merge, DropoutMask];
        // The last two cannot be checked without running.
        let kind = kinds[random.usize(..if huge { 6 } else { 8 })];
        let is_cached = matches!(kind, Cached | Append);
        let mut number = |rarity| {
            let value = if random.bool() { 0.3 } else { random.choice(ODD_NUMBERS).unwrap() };
            one_in(random, rarity).then_some(value)
        };
        let (scale, softcap, dropout) =
            (number(4), number(5), number(if is_cached { 30 } else { 4 }));
        let mut count = |rarity| one_in(random, rarity).then(|| size(random, true));
        let (window, length, splits) = ([count(3), count(3)], count(3), count(4));
        let mut tensors = tensors(kind, random, huge);
        for _ in 0..random.choice([0, 0, 1, 1, 3]).unwrap() {
            let (count, size) = (tensors.len(), size(random, huge));
            tensors[random.usize(..count)].spoil(random, size, count);
        }
        let (is_causal, alignment) =
            (random.bool(), random.choice([Alignment::TopLeft, Alignment::BottomRight]).unwrap());
        Self {
            kind,
            tensors,
            is_causal,
            alignment,
            window,
            scale,
            softcap,
            dropout,
            length,
            splits,
        }
    }

    /// Any bits, except that indices and scales are mostly of the kind that is accepted.
    pub fn contents_of(&self, buffer: usize, random: &mut Rng) -> Vec<u8> {
        let tensors = || self.tensors.iter().filter(move |tensor| tensor.buffer == buffer);
        let mut bytes = vec![0; tensors().map(Described::end).max().unwrap_or(0) as usize];
        random.fill(&mut bytes);
        for tensor in tensors().filter(|tensor| tensor.dtype.size() == 4) {
            let (is_odd, mut start) = (one_in(random, 8), 0);
            tensor.each_element(|at| {
                start += random.i32(0..2);
                let word = match tensor.dtype {
                    I32 if is_odd && random.bool() => random.choice(ODD_INDICES).unwrap(),
                    I32 if tensor.name.starts_with("cu_seqlens")
                        || tensor.name == "block_offsets" =>
                    {
                        start
                    }
                    I32 => random.i32(0..2),
                    _ if is_odd => return,
                    _ => (0.5 + random.f32()).to_bits() as i32,
                };
                bytes[at].copy_from_slice(&word.to_ne_bytes());
            });
        }
        bytes
    }
}

/// The tensors of a call that is right, unless a size is one that the library refuses.
fn tensors(kind: Kind, random: &mut Rng, huge: bool) -> Vec<Described> {
    let is_cached = matches!(kind, Kind::Cached | Kind::Append);
    let is_packed = kind != Kind::Append && one_in(random, 4);
    let [queries, keys, slots] = [(); 3].map(|()| size(random, huge));
    let [sequences, kv_heads, group] = [0, 1, 1].map(|least| {
        if huge && one_in(random, 4) { size(random, true) } else { random.usize(least..4) }
    });
    let (batch, heads) = (if is_packed { 1 } else { sequences }, kv_heads.saturating_mul(group));
    let [dim, value_dim] = [(); 2].map(|()| random.choice([1, 2, 7, 8, 8, 24, 32]).unwrap());
    let dtype =
        if one_in(random, 20) { random.choice(DTYPES) } else { random.choice([F16, BF16, F32]) }
            .unwrap();
    let stored = if one_in(random, 3) { F8E4M3 } else { dtype };
    let (is_paged, pages) = (random.bool(), sequences.saturating_add(1));
    let slots = if is_paged { slots.saturating_mul(16) } else { slots };
    let scores =
        [sequences, heads, queries, keys].map(|size| if one_in(random, 3) { 1 } else { size });
    let [has_bias, has_sinks, has_rotary] =
        [!is_cached, true, kind == Kind::Append].map(|x| x && one_in(random, 3));

    let (has_lists, entries) = (one_in(random, 4), size(random, huge));

    let mut tensors = Vec::new();
    let mut add = |rarity: u32, name, is_result, dtype: DType, shape: &[usize]| {
        if rarity > 0 && one_in(random, rarity) {
            let (shape, strides, buffer) = (shape.into(), Vec::new(), tensors.len());
            tensors.push(Described { name, is_result, dtype, shape, strides, buffer, offset: 0 });
            tensors[buffer].lay_out(random);
        }
    };
    let [like_q, like_out] = [dim, value_dim].map(|dim| [batch, queries, heads, dim]);
    let [like_k, like_v] = [dim, value_dim].map(|dim| [batch, keys, kv_heads, dim]);
    let [k_cache, v_cache] = [dim, value_dim].map(|dim| [pages, slots, kv_heads, dim]);
    let [state, row_terms] = [2, 4].map(|count| [batch, heads, queries, count]);

    add(1, "q", false, dtype, &like_q);
    let (k, v, of_keys) =
        if kind == Kind::Cached { (k_cache, v_cache, stored) } else { (like_k, like_v, dtype) };
    add(1, "k", false, of_keys, &k);
    add(1, "v", false, of_keys, &v);
    add(is_packed.into(), "cu_seqlens_q", false, I32, &[sequences.saturating_add(1)]);
    add(is_packed.into(), "cu_seqlens_k", false, I32, &[sequences.saturating_add(1)]);
    add(4, "used_queries", false, I32, &[sequences]);
    add(4, "alibi", false, F32, &[sequences, heads]);
    add(has_sinks.into(), "sinks", false, F32, &[heads]);
    add(has_bias.into(), "bias", false, dtype, &scores);
    add(2, "seed", false, U64, &[1]);
    if is_cached {
        add(1, "lengths", false, I32, &[sequences]);
        add(4, "left_padding", false, I32, &[sequences]);
        add(is_paged.into(), "block_table", false, I32, &[sequences, group.saturating_mul(2)]);
        add(if is_paged { 30 } else { 2 }, "batch_indices", false, I32, &[sequences]);
        add(if stored == dtype { 30 } else { 2 }, "k_descale", false, F32, &[1]);
        add(has_rotary.into(), "cos", false, F32, &[slots, dim / 2]);
        add(has_rotary.into(), "sin", false, F32, &[slots, dim / 2]);
    } else {
        add(4, "used_keys", false, I32, &[sequences]);
        add(4, "mask", false, U8, &scores);
        let offsets = [scores[0], scores[1], queries.div_ceil(BLOCK_SIZE) + 1];
        add(has_lists.into(), "block_offsets", false, I32, &offsets);
        add(has_lists.into(), "block_indices", false, I32, &[entries]);
        add(has_lists.into(), "mask_indices", false, I32, &[entries]);
        add(has_lists.into(), "bit_masks", false, U8, &[2, BLOCK_SIZE, BLOCK_SIZE / 8]);
    }

    let is_backward = matches!(kind, Kind::Backward | Kind::QueryPhase | Kind::KeyValuePhase);
    if kind == Kind::DropoutMask {
        add(1, "kept", true, U8, &scores);
    } else {
        add(1, "out", !is_backward, dtype, &like_out);
        add(if is_backward { 1 } else { 2 }, "state", !is_backward, F32, &state);
        add(2, if is_backward { "dlse" } else { "lse" }, !is_backward, F32, &state[..3]);
        add(is_backward.into(), "dout", false, dtype, &like_out);
    }
    if kind == Kind::Append {
        add(1, "k_cache", true, stored, &k_cache);
        add(1, "v_cache", true, stored, &v_cache);
    }
    if kind == Kind::Merge {
        add(1, "part", false, F32, &like_out);
        add(1, "part_state", false, F32, &state);
    }
    if matches!(kind, Kind::Backward | Kind::QueryPhase) {
        add(1, "dq", true, F32, &like_q);
    }
    if matches!(kind, Kind::QueryPhase | Kind::KeyValuePhase) {
        add(1, "row_terms", kind == Kind::QueryPhase, F32, &row_terms);
        add(if kind == Kind::QueryPhase { 2 } else { 0 }, "mean_key", true, F32, &like_q);
    }
    if matches!(kind, Kind::Backward | Kind::KeyValuePhase) {
        add(1, "dk", true, dtype, &like_k);
        add(1, "dv", true, dtype, &like_v);
        add(has_bias.into(), "dbias", true, dtype, &scores);
        add(has_sinks.into(), "dsinks", true, F32, &[heads]);
    }
    tensors
}
