//! Draws a cache for a trial, and the options that go with one.

use flash_attn_hip::DType;
use flash_attn_hip::conformance::{Cache, ELEMENTS_FOR_FLOORS, FP8_DTYPES, Options, Random, Slots};

use flash_attn_hip::table::{MAX_HEAD_DIM, MAX_LATENT_DIM};

use crate::options::{self, Kernels, sometimes};
use crate::trial::{Trial, length, up_to};

pub fn draw(trial: &mut Trial, dtype: DType, random: &mut Random) {
    let shape = &mut trial.shape;
    shape.queries = shape.queries.min(random.pick(&[1, 1, 2, 5, usize::MAX]));
    if shape.queries <= 5 {
        shape.heads *= random.pick(&[1, 2, 4, 7]);
        shape.keys *= random.pick(&[1, 1, 3]);
        // Half of these calls get enough heads for their pool to be judged by floors.
        if random.pick(&[false, true]) {
            let per_key_head = shape.batch * shape.kv_heads * shape.queries * shape.head_dim;
            let group = ELEMENTS_FOR_FLOORS.div_ceil(per_key_head.max(1)).min(128);
            shape.heads = shape.heads.max(group * shape.kv_heads);
        }
    }
    options::draw(trial, dtype, Kernels::General, random);
    let options = std::mem::take(&mut trial.options);
    trial.options = Options { bias: None, mask: None, dropout: None, dlse: None, ..options };

    let (shape, padding, pairs) = (trial.shape, length(random), trial.shape.head_dim / 2);
    let appends = trial.options.packed.is_none() && !sometimes(random);
    let rotates = appends && pairs > 0 && sometimes(random);
    trial.cache = Some(Cache {
        fp8: sometimes(random).then(|| random.pick(&FP8_DTYPES)),
        slots: random.pick(&[
            Slots::InOrder,
            Slots::Indexed,
            Slots::Paged(16),
            Slots::Paged(48),
            Slots::Paged(256),
        ]),
        left_padding: random.pick(&[0, padding]),
        appended: appends.then(|| random.pick(&[shape.queries, shape.queries, 1, 0])),
        rotary: rotates.then(|| (1 + up_to(random, pairs - 1), sometimes(random))),
        splits: random.pick(&[None, None, Some(1), Some(2), Some(7)]),
        is_latent: false,
    });
}

/// The same for a latent cache, half of which have lists of slots.
pub fn draw_latent(trial: &mut Trial, dtype: DType, random: &mut Random) {
    let drawn = trial.shape.head_dim;
    draw(trial, dtype, random);
    let is_scaled = dtype == DType::BF16 && drawn == MAX_LATENT_DIM && random.pick(&[true, false]);
    let most = drawn.min(MAX_HEAD_DIM);
    let any = 1 + up_to(random, most - 1);
    trial.value_dim = if is_scaled { most } else { random.pick(&[most, any]) };
    trial.set_head_dim(drawn);

    let cache = trial.cache.as_mut().expect("it has just been drawn");
    let fp8 = is_scaled.then_some(DType::F8E4M3);
    *cache = Cache { is_latent: true, fp8, appended: None, rotary: None, ..*cache };
    if random.pick(&[false, true]) {
        (cache.slots, cache.left_padding) = (Slots::Listed(random.pick(&[1, 7, 64])), 0);
        (trial.shape.causal, trial.options.window, trial.options.alibi) = (false, [None; 2], None);
    }
}
