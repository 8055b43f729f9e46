//! The lists of block-sparse attention, and the checks of their shapes and entries.

use std::ops::RangeInclusive;

use super::Attention;
use super::checker::{Checker, Expected};
use crate::device::host_memory;
use crate::problem::{self, BLOCK_SIZES, ListBounds, PartialBlocks, Strided};
use crate::{DeviceId, Error, Result, TensorView};

/// For each block of queries, the blocks of keys that it sees. Time and memory then follow the number
/// of listed blocks, and not the square of the length.
///
/// The lists lie end to end, as the rows of a sparse matrix do in CSR form. Blocks count from the start
/// of each sequence, and a sequence may end within one.
///
/// ```
/// use flash_attn_hip::ndarray::{Array3, Array4, array};
/// use flash_attn_hip::{Attention, BlockLists, Device, Stream};
///
/// // Three blocks of queries see the blocks of keys [0], [1] and [0, 2].
/// let (offsets, indices) = (array![[[0, 1, 2, 4]]], array![0, 1, 0, 2]);
/// // Of the third entry's block, only the even keys.
/// let mask_indices = array![-1, -1, 0, -1];
/// let bit_masks = Array3::from_elem((1, 64, 8), 0b0101_0101_u8);
/// let lists = BlockLists::new(64, &offsets, &indices).partial(&mask_indices, &bit_masks);
///
/// let (stream, x) = (Stream::new(&Device::cpu())?, Array4::<f32>::zeros((1, 192, 2, 16)));
/// let lse = Attention::new(&x, &x, &x).block_lists(lists).forward(&stream)?.lse;
/// assert_eq!(lse.to_array::<f32>(&stream)?[[0, 1, 191]].exp().round(), 32.0 + 64.0);
/// # Ok::<(), flash_attn_hip::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct BlockLists<'a> {
    block_size: usize,
    offsets: TensorView<'a>,
    indices: TensorView<'a>,
    partial: Option<[TensorView<'a>; 2]>,
}

impl<'a> BlockLists<'a> {
    /// Lists of whole blocks, of 64 or 128 queries by as many keys. Both tensors are i32.
    ///
    /// Block `b` of the queries sees the blocks of keys `indices[offsets[.., b]..offsets[.., b + 1]]`,
    /// which must rise. `offsets` is `(sequences, heads, blocks + 1)`. It may have 1 for the
    /// sequences, and 1 or `kv_heads` for the heads, which then share their lists.
    pub fn new(
        block_size: usize,
        offsets: impl Into<TensorView<'a>>,
        indices: impl Into<TensorView<'a>>,
    ) -> Self {
        Self { block_size, offsets: offsets.into(), indices: indices.into(), partial: None }
    }

    /// Hides parts of the listed blocks. `mask_indices` is i32 and shaped like `indices`: it names
    /// each entry's bit mask, or is -1 for a whole block. Entries may share one.
    ///
    /// `bit_masks` is u8, `(masks, block_size, block_size / 8)`. A block's query `i` sees its key `j`
    /// if bit `j % 8` of the byte `[i, j / 8]` is set.
    pub fn partial(
        mut self,
        mask_indices: impl Into<TensorView<'a>>,
        bit_masks: impl Into<TensorView<'a>>,
    ) -> Self {
        self.partial = Some([mask_indices.into(), bit_masks.into()]);
        self
    }

    pub(super) fn check<'c>(
        &'c self,
        checker: &mut Checker<'c>,
    ) -> Result<problem::BlockLists<'c>> {
        let block_size = self.block_size;
        if !BLOCK_SIZES.contains(&block_size) {
            return Err(Error::invalid(
                "block_size",
                format!("it is {block_size}"),
                "use 64 or 128",
            ));
        }
        let offsets =
            checker.read("block_offsets", &self.offsets, Expected::Offsets(block_size))?;
        let entries = Expected::Entries(self.indices.shape().last().copied().unwrap_or(1));
        let indices = checker.read("block_indices", &self.indices, entries)?;
        let partial = match &self.partial {
            Some([mask_indices, bit_masks]) => Some(PartialBlocks {
                mask_indices: checker.read("mask_indices", mask_indices, entries)?,
                bit_masks: checker.read("bit_masks", bit_masks, Expected::BitMasks(block_size))?,
            }),
            None => None,
        };
        let bounds = ListBounds::default();
        let lists = problem::BlockLists { block_size, offsets, indices, partial, bounds };
        if checker.operands.stream.device().id() != DeviceId::Cpu {
            return Ok(lists);
        }
        // SAFETY: the checker has just found the tensors on the CPU, with these shapes.
        let bounds = unsafe { check_entries(&lists, checker.key_shape[1].div_ceil(block_size))? };
        Ok(problem::BlockLists { bounds, ..lists })
    }
}

impl<'a> Attention<'a> {
    /// Hides every block of keys that `lists` does not name, at no cost in time. All other options
    /// apply as well. Give both passes the same lists.
    ///
    /// On the CPU it is an error if an index leaves its tensor or the keys, or is out of order. A GPU
    /// touches no foreign memory then, and the output of that list's queries is NaN.
    pub fn block_lists(mut self, lists: BlockLists<'a>) -> Self {
        self.options.block_lists = Some(Box::new(lists));
        self
    }
}

/// Reads only the entries that lie in a list.
///
/// # Safety
///
/// The tensors of `lists` must be readable host memory.
unsafe fn check_entries(lists: &problem::BlockLists, key_blocks: usize) -> Result<ListBounds> {
    let within = |name, tensor: &Strided, index, range: RangeInclusive<i64>, rule| {
        // SAFETY: the caller's promise, and `element` checks the bounds.
        let value = i64::from(unsafe { tensor.element::<i32>(index) });
        if range.contains(&value) {
            return Ok(value);
        }
        let place = match index {
            [sequence, block, head, _] if name == "block_offsets" => vec![sequence, head, block],
            [entry, ..] => vec![entry],
        };
        let fix = format!("keep it from {} to {}: {rule}", range.start(), range.end());
        Err(Error::invalid(name, format!("its entry {place:?} is {value}"), fix))
    };
    let offset = |index, least| {
        let (most, rule) =
            (lists.indices.shape[0] as i64, "offsets never fall or leave the indices");
        within("block_offsets", &lists.offsets, index, least..=most, rule)
    };
    let key_block = |entry, least| {
        let rule = "each list names blocks of the keys, once each and in rising order";
        within(
            "block_indices",
            &lists.indices,
            [entry, 0, 0, 0],
            least..=key_blocks as i64 - 1,
            rule,
        )
    };
    let check_mask_index = |entry| {
        let Some(PartialBlocks { mask_indices, bit_masks }) = &lists.partial else { return Ok(()) };
        let (last, rule) = (bit_masks.shape[0] as i64 - 1, "it is -1, or names one of `bit_masks`");
        within("mask_indices", mask_indices, [entry, 0, 0, 0], -1..=last, rule).map(drop)
    };

    let [sequences, offsets, heads, _] = lists.offsets.shape;
    let (mut bounds, mut readers) = (ListBounds::default(), host_memory::zeros::<u32>(key_blocks)?);
    for (sequence, head) in (0..sequences * heads).map(|index| (index / heads, index % heads)) {
        let first = offset([sequence, 0, head, 0], 0)?;
        let mut end = first;
        for block in 1..offsets {
            let (begin, mut least) = (end, 0);
            end = offset([sequence, block, head, 0], begin)?;
            bounds.longest = bounds.longest.max((end - begin) as usize);
            for entry in begin as usize..end as usize {
                let index = key_block(entry, least)?;
                check_mask_index(entry)?;
                least = index + 1;
                readers[index as usize] += 1;
                bounds.most_readers = bounds.most_readers.max(readers[index as usize] as usize);
            }
        }
        // By entry, since many short sequences name few of the blocks each.
        for entry in first as usize..end as usize {
            readers[key_block(entry, 0)? as usize] = 0;
        }
    }
    Ok(bounds)
}
