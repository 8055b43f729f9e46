//! The random bits of dropout. `hip/scores/philox.h` computes the same.
//!
//! The generator is Philox4x32 with 7 rounds (Salmon et al., "Parallel random numbers: as easy as
//! 1, 2, 3", 2011). Its key is the seed, and its counter is a position.

pub(crate) const ROUNDS: u32 = 7;
pub(crate) const MULTIPLIERS: [u32; 2] = [0xd251_1f53, 0xcd9e_8d57];
pub(crate) const KEY_STEPS: [u32; 2] = [0x9e37_79b9, 0xbb67_ae85];
/// The keys that one counter serves.
pub(crate) const KEYS: usize = 8;

/// 16 bits for each of the keys from `KEYS * key_group` on: key `n` has half `n % 2` of word
/// `n / 2`, the low half first.
#[inline(always)]
pub(crate) fn words(seed: u64, sequence: u32, head: u32, query: u32, key_group: u32) -> [u32; 4] {
    let mut counter = [key_group, query, head, sequence];
    let mut key = [seed as u32, (seed >> 32) as u32];
    for _ in 0..ROUNDS {
        let first = u64::from(MULTIPLIERS[0]) * u64::from(counter[0]);
        let second = u64::from(MULTIPLIERS[1]) * u64::from(counter[2]);
        counter = [
            (second >> 32) as u32 ^ counter[1] ^ key[0],
            second as u32,
            (first >> 32) as u32 ^ counter[3] ^ key[1],
            first as u32,
        ];
        key = [key[0].wrapping_add(KEY_STEPS[0]), key[1].wrapping_add(KEY_STEPS[1])];
    }
    counter
}

/// `word` with each half all ones if its weight is kept, and otherwise zero.
#[inline(always)]
pub(crate) fn kept_halves(word: u32, threshold: u32) -> u32 {
    let low = if word & 0xffff >= threshold { 0xffff } else { 0 };
    let high = if word >> 16 >= threshold { 0xffff_0000 } else { 0 };
    low | high
}

#[cfg(test)]
mod tests {
    /// The known answers that are published with Random123.
    #[test]
    fn is_philox4x32_7() {
        assert_eq!(super::words(0, 0, 0, 0, 0), [0x5f6fb709, 0x0d893f64, 0x4f121f81, 0x4f730a48]);
        assert_eq!(
            super::words(0x299f31d0_a4093822, 0x03707344, 0x13198a2e, 0x85a308d3, 0x243f6a88),
            [0x4dfccaba, 0x190a87f0, 0xc47362ba, 0xb6b5242a]
        );
    }
}
