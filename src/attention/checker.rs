//! Holds one tensor at a time against the shapes and the dtype of the inputs.

use smallvec::{SmallVec, smallvec};

use super::operands::Operands;
use crate::problem::Access;
use crate::problem::Strided;
use crate::{DType, Error, Result, TensorView, TensorViewMut};

/// The places in a [`Strided`] of the axes `(batch, heads, queries, ..)`.
pub(super) const HEADS_FIRST: [usize; 4] = [0, 2, 1, 3];

/// The shape and dtype that a tensor must have. "Like" allows the dtype of `q` and fp32.
#[derive(Clone, Copy)]
pub(super) enum Expected {
    LikeQ,
    ExactlyLikeQ,
    LikeQInF32,
    LikeK,
    ExactlyLikeK,
    LikeV,
    ExactlyLikeV,
    LikeOut,
    ExactlyLikeOut,
    /// Bytes, two for each element of `out`.
    Residual,
    /// `(batch, heads, queries)` in fp32.
    OnePerQuery,
    /// `(batch, heads, queries, n)` in fp32.
    PerQuery(usize),
    /// `(sequences, heads, queries, keys)`, with any of them 1 instead.
    Bias,
    /// The same in bytes.
    Mask,
    /// The very shape that the bias has.
    LikeBias,
    /// `(heads,)` in fp32.
    Sinks,
    /// The same, if there are sinks.
    LikeSinks,
    /// `(heads,)` or `(sequences, heads)` in fp32.
    Slopes,
    /// `(sequences + 1,)` in i32.
    Starts,
    /// `(sequences,)` in i32.
    Lengths,
    /// `(sequences, pages)` in i32, with any number of pages.
    Table,
    /// `(sequences, k)` in i32, with any k.
    Lists,
    /// `(sequences or 1, heads or kv_heads or 1, blocks + 1)` in i32, for blocks of so many queries.
    Offsets(usize),
    /// `(n,)` in i32.
    Entries(usize),
    /// `(masks, n, n / 8)` in bytes, with any number of masks.
    BitMasks(usize),
    /// `(1,)`, `(kv_heads,)` or `(sequences, kv_heads)` in fp32.
    Descales,
    /// `(batch or pages, slots, kv_heads, dim)`.
    Cache([usize; 4], DType),
    /// `(positions, pairs)`.
    Angles([usize; 2], DType),
}

/// Checks tensors against the shapes of the inputs.
pub(super) struct Checker<'a> {
    pub operands: Operands<'a>,
    pub dtype: DType,
    pub query_shape: [usize; 4],
    pub key_shape: [usize; 4],
    pub out_shape: [usize; 4],
    /// `(sequences, heads, queries, keys)`. Packed sequences may be of any lengths up to these.
    pub score_shape: [usize; 4],
    pub is_packed: bool,
    pub bias_shape: Option<&'a [usize]>,
    pub has_sinks: bool,
    pub is_latent: bool,
}

impl<'a> Checker<'a> {
    pub fn read(
        &mut self,
        name: &'static str,
        view: &'a TensorView,
        expected: Expected,
    ) -> Result<Strided<'a>> {
        self.admit(name, view, expected, Access::Read)
    }

    pub fn read_if(
        &mut self,
        name: &'static str,
        view: &'a Option<TensorView>,
        expected: Expected,
    ) -> Result<Option<Strided<'a>>> {
        view.as_ref().map(|view| self.read(name, view, expected)).transpose()
    }

    pub fn write(
        &mut self,
        name: &'static str,
        TensorViewMut(view): &'a TensorViewMut,
        expected: Expected,
    ) -> Result<Strided<'a>> {
        self.admit(name, view, expected, Access::Write)
    }

    pub fn write_if(
        &mut self,
        name: &'static str,
        view: &'a Option<TensorViewMut>,
        expected: Expected,
    ) -> Result<Option<Strided<'a>>> {
        view.as_ref().map(|view| self.write(name, view, expected)).transpose()
    }

    pub fn residual_shape(&self) -> [usize; 4] {
        let [batch, queries, heads, value_dim] = self.out_shape;
        [batch, queries, heads, 2 * value_dim]
    }

    fn admit(
        &mut self,
        name: &'static str,
        view: &'a TensorView,
        expected: Expected,
        access: Access,
    ) -> Result<Strided<'a>> {
        self.operands.admit(name, view, access)?;
        self.check_shape(name, view.shape(), expected)?;
        self.check_dtype(name, view.dtype, expected)?;

        let places: &[usize] = match expected {
            Expected::OnePerQuery | Expected::PerQuery(_) | Expected::Offsets(_) => &HEADS_FIRST,
            Expected::Bias | Expected::Mask | Expected::LikeBias => &HEADS_FIRST,
            Expected::Slopes | Expected::Descales if view.shape().len() == 2 => &[0, 2],
            Expected::Slopes | Expected::Descales | Expected::Sinks | Expected::LikeSinks => &[2],
            Expected::Angles(..) => &[1, 3],
            Expected::BitMasks(_) => &[0, 1, 3],
            _ => &[0, 1, 2, 3],
        };
        Ok(Strided::of(view, places))
    }

    fn check_shape(&self, name: &'static str, shape: &[usize], expected: Expected) -> Result<()> {
        let [batch, queries, heads, value_dim] = self.out_shape;
        let [_, keys, kv_heads, _] = self.key_shape;
        let (sequences, any_last) = (self.score_shape[0], shape.last().copied().unwrap_or(1));
        let missing = |input| {
            let reason = format!("it is asked for, but the call has no {input}");
            Error::invalid(name, reason, format!("call `Attention::{input}`, or leave it out"))
        };
        let (wanted, axes): (SmallVec<[usize; 4]>, _) = match expected {
            Expected::LikeQ | Expected::ExactlyLikeQ | Expected::LikeQInF32 => {
                (self.query_shape.into(), "(batch, queries, heads, dim)")
            }
            Expected::LikeK | Expected::ExactlyLikeK => {
                (self.key_shape.into(), "(batch, keys, kv_heads, dim)")
            }
            Expected::LikeV | Expected::ExactlyLikeV => {
                (smallvec![batch, keys, kv_heads, value_dim], "(batch, keys, kv_heads, value_dim)")
            }
            Expected::LikeOut | Expected::ExactlyLikeOut => {
                (self.out_shape.into(), "(batch, queries, heads, value_dim)")
            }
            Expected::Residual => {
                (self.residual_shape().into(), "(batch, queries, heads, 2 · value_dim)")
            }
            Expected::OnePerQuery => (smallvec![batch, heads, queries], "(batch, heads, queries)"),
            Expected::PerQuery(n) => {
                (smallvec![batch, heads, queries, n], "(batch, heads, queries, values)")
            }
            Expected::Bias | Expected::Mask => return self.check_broadcast(name, shape),
            Expected::LikeBias => {
                (self.bias_shape.ok_or_else(|| missing("bias"))?.into(), "of the bias")
            }
            Expected::LikeSinks if !self.has_sinks => return Err(missing("sinks")),
            Expected::Sinks | Expected::LikeSinks => (smallvec![heads], "(heads,)"),
            Expected::Slopes if shape == [heads] => return Ok(()),
            Expected::Slopes => (smallvec![sequences, heads], "(heads,) or (sequences, heads)"),
            Expected::Starts => (smallvec![sequences + 1], "(sequences + 1,)"),
            Expected::Lengths => (smallvec![sequences], "(sequences,)"),
            Expected::Table => (smallvec![sequences, any_last], "(sequences, pages)"),
            Expected::Lists => (smallvec![sequences, any_last], "(sequences, k)"),
            Expected::Offsets(block_size) => return self.check_offsets(name, shape, block_size),
            Expected::Entries(n) => (smallvec![n], "(entries,)"),
            Expected::BitMasks(n) => {
                let masks = shape.first().copied().unwrap_or(1);
                (smallvec![masks, n, n / 8], "(masks, block_size, block_size / 8)")
            }
            Expected::Descales if matches!(shape, [] | [1]) || shape == [kv_heads] => return Ok(()),
            Expected::Descales => {
                (smallvec![sequences, kv_heads], "(1,), (kv_heads,) or (sequences, kv_heads)")
            }
            Expected::Cache(shape, _) => (shape.into(), "(batch or pages, slots, kv_heads, dim)"),
            Expected::Angles(shape, _) => (shape[..].into(), "(positions, pairs)"),
        };
        if shape == wanted.as_slice() {
            return Ok(());
        }
        Err(self.wrong_shape(name, shape, format!("give it the shape {axes} = {wanted:?}")))
    }

    fn check_broadcast(&self, name: &'static str, shape: &[usize]) -> Result<()> {
        let fits = |(axis, &size): (usize, &usize)| {
            size == 1 || size == self.score_shape[axis] || self.is_packed && axis >= 2
        };
        if shape.len() == 4 && shape.iter().enumerate().all(fits) {
            return Ok(());
        }
        let [sequences, heads, ..] = self.score_shape;
        let wanted = if self.is_packed {
            format!("[{sequences}, {heads}, the most queries, the most keys]")
        } else {
            format!("{:?}", self.score_shape)
        };
        let fix = format!(
            "give it the shape (sequences, heads, queries, keys) = {wanted}, with 1 for any of them \
             to broadcast"
        );
        Err(self.wrong_shape(name, shape, fix))
    }

    fn check_offsets(&self, name: &'static str, shape: &[usize], block_size: usize) -> Result<()> {
        let ([sequences, heads, queries, _], kv_heads) = (self.score_shape, self.key_shape[2]);
        let offsets = queries.div_ceil(block_size) + 1;
        if matches!(*shape, [s, h, n] if [1, sequences].contains(&s)
            && [1, kv_heads, heads].contains(&h)
            && (n == offsets || self.is_packed && n > 0))
        {
            return Ok(());
        }
        let offsets =
            if self.is_packed { "the most blocks + 1".into() } else { offsets.to_string() };
        let fix = format!(
            "for blocks of {block_size}, give it the shape (sequences, heads, blocks + 1) = \
             [{sequences}, {heads}, {offsets}], with 1 to share the lists, or {kv_heads} key heads"
        );
        Err(self.wrong_shape(name, shape, fix))
    }

    fn wrong_shape(&self, name: &'static str, shape: &[usize], fix: String) -> Error {
        let reason = format!("its shape is {shape:?}, beside a q of {:?}", self.query_shape);
        Error::invalid(name, reason, fix)
    }

    fn check_dtype(&self, name: &'static str, dtype: DType, expected: Expected) -> Result<()> {
        use Expected::*;
        let allowed = match expected {
            LikeQ | LikeK | LikeV | LikeOut | Bias | LikeBias => {
                [self.dtype.of_output(), DType::F32]
            }
            ExactlyLikeQ | ExactlyLikeK | ExactlyLikeV | ExactlyLikeOut => [self.dtype; 2],
            LikeQInF32 | OnePerQuery | PerQuery(_) | Sinks | LikeSinks | Slopes => [DType::F32; 2],
            Mask | Residual | BitMasks(_) => [DType::U8; 2],
            Descales => [DType::F32; 2],
            Starts | Lengths | Table | Lists | Offsets(_) | Entries(_) => [DType::I32; 2],
            Cache(_, dtype) | Angles(_, dtype) => [dtype; 2],
        };
        if allowed.contains(&dtype) {
            return Ok(());
        }
        let fix = match allowed {
            [only, other] if only == other => format!("make it {only}"),
            [first, second] => format!("make it {first} or {second}"),
        };
        Err(Error::invalid(name, format!("it is {dtype}, beside a q of {}", self.dtype), fix))
    }
}
