//! The roles that a tensor can have in a call.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Input {
    Query,
    Key,
    Value,
    Bias,
    Sinks,
    Visible,
    AlibiSlopes,
    QueryStarts,
    KeyStarts,
    UsedQueries,
    UsedKeys,

    BlockOffsets,
    BlockIndices,
    MaskIndices,
    BitMasks,

    KeyCache,
    ValueCache,
    CacheLengths,
    LeftPadding,
    BatchIndices,
    BlockTable,
    TopK,
    Cos,
    Sin,
    KeyDescale,
    ValueDescale,

    Out,
    State,
    Residual,
    OutGradient,
    LseGradient,
}

pub const DIFFERENTIABLE: [Input; 5] =
    [Input::Query, Input::Key, Input::Value, Input::Bias, Input::Sinks];

impl Input {
    /// As in the library's errors.
    pub fn name(self) -> &'static str {
        match self {
            Self::Query => "q",
            Self::Key => "k",
            Self::Value => "v",
            Self::Bias => "bias",
            Self::Sinks => "sinks",
            Self::Visible => "mask",
            Self::AlibiSlopes => "alibi_slopes",
            Self::QueryStarts => "cu_seqlens_q",
            Self::KeyStarts => "cu_seqlens_k",
            Self::UsedQueries => "used_queries",
            Self::UsedKeys => "used_keys",
            Self::BlockOffsets => "block_offsets",
            Self::BlockIndices => "block_indices",
            Self::MaskIndices => "mask_indices",
            Self::BitMasks => "bit_masks",
            Self::KeyCache => "k_cache",
            Self::ValueCache => "v_cache",
            Self::CacheLengths => "lengths",
            Self::LeftPadding => "left_padding",
            Self::BatchIndices => "batch_indices",
            Self::BlockTable => "block_table",
            Self::TopK => "indices",
            Self::Cos => "rotary_cos",
            Self::Sin => "rotary_sin",
            Self::KeyDescale => "k_descale",
            Self::ValueDescale => "v_descale",
            Self::Out => "out",
            Self::State => "state",
            Self::Residual => "residual",
            Self::OutGradient => "dout",
            Self::LseGradient => "dlse",
        }
    }

    /// The dtypes that it may have, in the frameworks' spelling.
    pub fn dtypes(self) -> &'static str {
        use Input::*;
        match self {
            Query | Key | Value | Bias | KeyCache | ValueCache | Cos | Sin | Out | OutGradient => {
                "F16, BF16 or F32"
            }
            Sinks | AlibiSlopes | KeyDescale | ValueDescale | State | LseGradient => "F32",
            Visible | BitMasks | Residual => "U8",
            QueryStarts | KeyStarts | UsedQueries | UsedKeys | BlockOffsets | BlockIndices
            | MaskIndices | CacheLengths | LeftPadding | BatchIndices | BlockTable | TopK => {
                "I32 or U32"
            }
        }
    }
}
