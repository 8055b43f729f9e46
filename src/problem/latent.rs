//! A latent cache holds one vector for each token: its key, whose first entries are also its value.

/// How the tokens of a latent cache are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Latent {
    /// In the problem's dtype. The problem's `v` is a view of the start of each row of its `k`.
    Plain,
    /// As in [`scaled_fp8`]. The problem's `k` and `v` are then the same contiguous bytes.
    ScaledFp8,
}

/// FlashMLA's layout of a token in fp8: the values in e4m3, then an fp32 scale for each group of
/// them, and then the rest of the key in bf16. A value is its product with the scale, rounded to bf16.
pub(crate) mod scaled_fp8 {
    pub const HEAD_DIM: usize = 576;
    pub const VALUE_DIM: usize = 512;
    /// The values that share a scale.
    pub const GROUP: usize = 128;
    /// Offsets in a token, and its size, in bytes.
    pub const SCALES: usize = VALUE_DIM;
    pub const REST: usize = SCALES + VALUE_DIM / GROUP * 4;
    pub const BYTES: usize = REST + (HEAD_DIM - VALUE_DIM) * 2;
}
