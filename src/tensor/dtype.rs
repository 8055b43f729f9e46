//! Element types, as values ([`DType`]) and as Rust types ([`Element`]).

use std::fmt;

use half::{bf16, f16};

use crate::{F8E4M3, F8E4M3Fnuz};

/// The element type of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// IEEE single precision.
    F32,
    /// Bytes, for masks and workspaces.
    U8,
    /// 32-bit integers, for positions and lengths.
    I32,
    /// Unsigned 64-bit integers, for seeds.
    U64,
    /// fp8 in the OCP encoding, for caches and for the forward pass of gfx950 and gfx12.
    F8E4M3,
    /// fp8 in the FNUZ encoding, for caches and for the forward pass of gfx942.
    F8E4M3Fnuz,
}

impl DType {
    /// The size of one element in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::U8 | Self::F8E4M3 | Self::F8E4M3Fnuz => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::U64 => 8,
        }
    }

    /// The name used in messages and kernel symbols, such as `bf16`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F16 => "fp16",
            Self::BF16 => "bf16",
            Self::F32 => "fp32",
            Self::U8 => "u8",
            Self::I32 => "i32",
            Self::U64 => "u64",
            Self::F8E4M3 => "fp8_e4m3",
            Self::F8E4M3Fnuz => "fp8_e4m3fnuz",
        }
    }

    /// Whether it is either encoding of fp8.
    pub const fn is_fp8(self) -> bool {
        matches!(self, Self::F8E4M3 | Self::F8E4M3Fnuz)
    }

    /// That of the output, for inputs of this dtype.
    pub(crate) const fn of_output(self) -> Self {
        if self.is_fp8() { Self::BF16 } else { self }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A Rust type that tensors can hold: [`f16`](struct@f16), [`bf16`], `f32`, [`F8E4M3`],
/// [`F8E4M3Fnuz`], `u8`, `i32` or `u64`.
pub trait Element: Copy + Send + Sync + 'static + sealed::Sealed {
    /// The matching [`DType`].
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

macro_rules! elements {
    ($($element:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $element {}
        impl Element for $element {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f16 => F16, bf16 => BF16, f32 => F32, u8 => U8, i32 => I32, u64 => U64);
elements!(F8E4M3 => F8E4M3, F8E4M3Fnuz => F8E4M3Fnuz);
