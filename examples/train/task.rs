//! The data: random tokens, then a noisy copy of them. Only attention can predict the copy.

use fastrand::Rng;

pub const VOCABULARY: usize = 16;
pub const SEQUENCE: usize = 32;
pub const BATCH: usize = 8;

/// The copy lags this many tokens behind.
const LAG: usize = 8;
/// The share of copied tokens that are replaced, which keeps the loss away from zero.
const NOISE: f64 = 0.1;

/// `BATCH` sequences, one after the other.
pub struct Batch {
    pub tokens: Vec<usize>,
    /// The token that follows each one, where it can be predicted.
    pub targets: Vec<Option<usize>>,
}

impl Batch {
    pub fn random(rng: &mut Rng) -> Self {
        let mut batch = Self { tokens: Vec::new(), targets: Vec::new() };
        for _ in 0..BATCH {
            let mut text = Vec::new();
            for position in 0..=SEQUENCE {
                let is_copy = position >= LAG && rng.f64() >= NOISE;
                text.push(if is_copy { text[position - LAG] } else { rng.usize(..VOCABULARY) });
            }
            batch.tokens.extend(&text[..SEQUENCE]);
            batch.targets.extend((1..=SEQUENCE).map(|next| (next >= LAG).then_some(text[next])));
        }
        batch
    }
}
