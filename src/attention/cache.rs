//! Attention over a cache of keys and values: the public description of one.

use super::checker::Checker;
use super::passes::CheckPass;
use super::{Attention, Forward, Output, Pass};
use crate::problem::Task;
use crate::{Result, Stream, TensorView, TensorViewMut};

/// Where each sequence's tokens lie in a cache. [`Attention::cached`] takes it.
///
/// A cache is two tensors, `(batch, slots, kv_heads, dim)`, in the dtype of `q` or in fp8. Sequence
/// `s` uses the first [`lengths[s]`](Self::lengths) slots of entry `s`, and what the other slots
/// hold has no effect. All indices are i32, on the device.
///
/// ```
/// use flash_attn_hip::ndarray::{Array4, array};
/// use flash_attn_hip::{Attention, CacheLayout, DType, Device, Stream, Tensor, bf16};
///
/// let stream = Stream::new(&Device::best()?)?;
/// let cache = || Tensor::zeros(&stream, DType::BF16, &[2, 1024, 2, 64]);
/// let (mut k_cache, mut v_cache) = (cache()?, cache()?);
/// let token = |heads| Tensor::from_array(&stream, &Array4::from_elem((2, 1, heads, 64), bf16::ONE));
/// let (q, k, v) = (token(8)?, token(2)?, token(2)?);
/// let lengths = Tensor::from_array(&stream, &array![0, 700])?;
///
/// let step = Attention::new(&q, &k, &v).cached(CacheLayout::new().lengths(&lengths));
/// let output = step.append(&stream, &mut k_cache, &mut v_cache)?;
/// assert_eq!(output.out.to_array::<bf16>(&stream)?[[0, 0, 0, 0]], bf16::ONE);
/// # Ok::<(), flash_attn_hip::Error>(())
/// ```
///
/// On the CPU, an index out of range is an error before anything is written. On a GPU only the
/// kernels read them. There, a token whose slot or page does not exist is not written, nor is any
/// token of a sequence that would overflow, and the results that would have read them are NaN.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CacheLayout<'a> {
    pub(super) lengths: Option<Lengths<'a>>,
    pub(super) left_padding: Option<TensorView<'a>>,
    pub(super) batch_indices: Option<TensorView<'a>>,
    pub(super) block_table: Option<TensorView<'a>>,
    pub(super) indices: Option<TensorView<'a>>,
    pub(super) rotary: Option<Rotary<'a>>,
    pub(super) splits: Option<usize>,
}

#[derive(Clone, Debug)]
pub(super) enum Lengths<'a> {
    Same(usize),
    Each(TensorView<'a>),
}

impl<'a> CacheLayout<'a> {
    /// Every sequence fills its entry.
    pub fn new() -> Self {
        Self::default()
    }

    /// The slots that each sequence has filled before this call, its left padding included:
    /// `(sequences,)`. A call never changes them.
    pub fn lengths(self, lengths: impl Into<TensorView<'a>>) -> Self {
        Self { lengths: Some(Lengths::Each(lengths.into())), ..self }
    }

    /// One length for all sequences, which is checked on the host for any device.
    pub fn common_length(self, length: usize) -> Self {
        Self { lengths: Some(Lengths::Same(length)), ..self }
    }

    /// The unused slots before each sequence's first token: `(sequences,)`.
    pub fn left_padding(self, slots: impl Into<TensorView<'a>>) -> Self {
        Self { left_padding: Some(slots.into()), ..self }
    }

    /// Each sequence's entry of the cache: `(sequences,)`. If two sequences append to one slot, it
    /// is unspecified what it then holds.
    pub fn batch_indices(self, indices: impl Into<TensorView<'a>>) -> Self {
        Self { batch_indices: Some(indices.into()), ..self }
    }

    /// Says that the cache is `(pages, page_size, kv_heads, dim)`, where the page size is a multiple
    /// of 16. Slot `j` of sequence `s` is in page `table[s, j / page_size]`. Entries for unused
    /// slots, and for those before a window, may hold anything.
    pub fn block_table(self, table: impl Into<TensorView<'a>>) -> Self {
        Self { block_table: Some(table.into()), ..self }
    }

    /// Top-k attention over a [latent](Attention::latent) cache: sequence `s` attends to the slots
    /// that row `s` of `(sequences, k)` lists, in time that follows `k` and not the cache's size. For
    /// a list for each query, make each query a sequence.
    ///
    /// Slots count over all pages, which may be of any size: `page · page_size + slot in the page`.
    /// An entry outside the cache, such as -1, is none on every device, and a slot that is listed
    /// twice counts twice. [`lengths`](Self::lengths) then says how many entries each list has.
    pub fn indices(self, indices: impl Into<TensorView<'a>>) -> Self {
        Self { indices: Some(indices.into()), ..self }
    }

    /// Rotates the keys that [`Append`] writes, and the queries.
    pub fn rotary(self, rotary: Rotary<'a>) -> Self {
        Self { rotary: Some(rotary), ..self }
    }

    /// Cuts a sequence's keys into at most this many parts, up to 256, which run side by side. By
    /// default the number depends on the shapes and, on a GPU, on its compute units. It changes only
    /// the last bits.
    pub fn max_splits(self, splits: usize) -> Self {
        Self { splits: Some(splits), ..self }
    }
}

/// A rotary embedding. `cos` and `sin` are `(positions, pairs)`, in the dtype of `q` or fp32, and
/// turn the first `2 · pairs` elements of each head.
///
/// A new key's position is its slot. Under a causal mask or a window, query `i` has the position of
/// new key `i`; otherwise all queries have that of the first, as in `flash_attn`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Rotary<'a> {
    pub(super) cos: TensorView<'a>,
    pub(super) sin: TensorView<'a>,
    pub(super) is_interleaved: bool,
}

impl<'a> Rotary<'a> {
    /// Pair `n` is the elements `2n` and `2n + 1`, as in GPT-J.
    pub fn interleaved(cos: impl Into<TensorView<'a>>, sin: impl Into<TensorView<'a>>) -> Self {
        Self { cos: cos.into(), sin: sin.into(), is_interleaved: true }
    }

    /// Pair `n` is the elements `n` and `n + pairs`, as in GPT-NeoX and Llama.
    pub fn halves(cos: impl Into<TensorView<'a>>, sin: impl Into<TensorView<'a>>) -> Self {
        Self { cos: cos.into(), sin: sin.into(), is_interleaved: false }
    }
}

/// The pass that writes `k` and `v` into a cache, after each sequence's length, and then attends
/// over the cache. Without any queries, it only writes.
#[derive(Debug)]
#[must_use]
pub struct Append<'a> {
    caches: [TensorViewMut<'a>; 2],
    forward: Forward<'a>,
}

impl<'a> Append<'a> {
    /// `forward` names the results.
    pub fn new(
        k_cache: impl Into<TensorViewMut<'a>>,
        v_cache: impl Into<TensorViewMut<'a>>,
        forward: Forward<'a>,
    ) -> Self {
        Self { caches: [k_cache.into(), v_cache.into()], forward }
    }
}

impl Pass for Append<'_> {}
impl CheckPass for Append<'_> {
    fn check<'c>(&'c self, checker: &mut Checker<'c>) -> Result<Task<'c>> {
        self.forward.check(checker)
    }

    fn caches(&self) -> Option<&[TensorViewMut<'_>; 2]> {
        Some(&self.caches)
    }
}

impl<'a> Attention<'a> {
    /// Attends over a cache. With [`append`](Self::append) or [`Append`], `k` and `v` are the new
    /// tokens. In a plain forward pass they are the cache itself, which is then only read.
    ///
    /// There is no backward pass, bias, mask or dropout. Queries may be [`packed`](Self::packed) if
    /// nothing is appended; `cu_seqlens_k` then gives the lengths, unless the layout does.
    pub fn cached(mut self, layout: CacheLayout<'a>) -> Self {
        self.options.cache = Some(layout);
        self
    }

    /// Runs [`Append`] into new tensors.
    pub fn append<'b>(
        &self,
        stream: &Stream,
        k_cache: impl Into<TensorViewMut<'b>>,
        v_cache: impl Into<TensorViewMut<'b>>,
    ) -> Result<Output> {
        let mut output = self.allocate_output(stream, true)?;
        let pass = Append::new(k_cache.into(), v_cache.into(), output.as_pass());
        self.plan(stream, pass, |plan| plan.run_in_streams_workspace())??;
        Ok(output)
    }
}
