//! Kernel arguments. Each struct mirrors its namesake in `hip/base/params.h`, field for field.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};

use super::grid::Grid;
use super::pieces::arguments;
use crate::DType;
use crate::problem::{self, Problem, Seed, Strided, logit_scale_log2};

/// Kernels load and store rows in chunks of this many elements.
pub const CHUNK: usize = 8;
/// The same for the inputs of the fp8 kernels.
pub const FP8_CHUNK: usize = 16;
/// The alignment of a chunk, in bytes, unless it is smaller.
pub const ALIGNMENT: usize = 16;
/// The keys of which one block may find the bias's gradient.
pub const PATCH_KEYS: [usize; 3] = [128, 64, 32];
/// Keeps offsets within the rows of a block below 2^31.
const MAX_ROW_STRIDE_BYTES: isize = 1 << 22;

/// A plan is made before there is a workspace, since it gives the workspace's size. So it lays its
/// own tensors out from this address, which no GPU has, and they are relocated just before launch.
pub const PLANNED_WORKSPACE: u64 = 1 << 63;

/// Moves an address from the planned workspace to the real one. Any other stays as it is.
fn relocate(address: &mut u64, workspace: u64) {
    if let Some(offset) = address.checked_sub(PLANNED_WORKSPACE) {
        *address = workspace.wrapping_add(offset);
    }
}

/// A tensor of aligned, contiguous rows. Strides are in bytes.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Rows {
    data: u64,
    batch_stride: i64,
    head_stride: i64,
    row_stride: u32,
    columns: i32,
    is_f32: u32,
    padding: u32,
}

impl Rows {
    pub fn relocate(&mut self, workspace: u64) {
        relocate(&mut self.data, workspace);
    }

    pub fn as_elements(self) -> Elements {
        let element = if self.is_f32 == 1 { 4 } else { 2 };
        let strides = [self.batch_stride, self.row_stride.into(), self.head_stride, element];
        Elements { data: self.data, strides }
    }

    /// Bytes, seen as elements of 16 bits.
    pub fn in_pairs(self) -> Self {
        Self { columns: self.columns / 2, ..self }
    }

    /// A tensor that has a batch of 1 and only the heads from `first` on, addressed as if it had all
    /// the heads of batches of `kv_heads`.
    pub fn with_first_head(self, first: usize, kv_heads: usize) -> Self {
        let data = self.data.wrapping_sub((first as i64).wrapping_mul(self.head_stride) as u64);
        Self { data, batch_stride: (kv_heads as i64).wrapping_mul(self.head_stride), ..self }
    }

    /// `None` if the tensor cannot be addressed in chunks of `chunk` elements.
    pub fn new(tensor: &Strided, chunk: usize) -> Option<Self> {
        let [_, rows, _, dim] = tensor.shape;
        let Elements { data, strides: [batch_stride, row_stride, head_stride, _] } = tensor.into();
        let row_bytes = (dim * tensor.dtype.size()) as i64;
        // The hardware tells rows past the end by their offset, so offsets must grow with the row.
        let row_stride = if rows > 1 { row_stride } else { row_bytes };
        let aligned = [data as i64, batch_stride, head_stride, row_stride]
            .iter()
            .all(|bytes| bytes % ALIGNMENT.min(chunk * tensor.dtype.size()) as i64 == 0);
        let addressable = aligned
            && tensor.strides[3] == 1
            && dim.is_multiple_of(chunk)
            && (row_bytes..=MAX_ROW_STRIDE_BYTES as i64).contains(&row_stride);
        let is_f32 = (tensor.dtype == DType::F32).into();
        addressable.then_some(Self {
            data,
            batch_stride,
            head_stride,
            row_stride: row_stride as u32,
            columns: dim as i32,
            is_f32,
            padding: 0,
        })
    }
}

/// A tensor with any strides, in bytes, along `(batch, seq, heads, dim)`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Elements {
    data: u64,
    strides: [i64; 4],
}

impl Elements {
    pub fn address(self) -> u64 {
        self.data
    }

    pub fn relocate(&mut self, workspace: u64) {
        relocate(&mut self.data, workspace);
    }
}

impl From<&Strided<'_>> for Elements {
    fn from(tensor: &Strided) -> Self {
        let strides = tensor.strides.map(|stride| stride as i64 * tensor.dtype.size() as i64);
        Self { data: tensor.data.expose_provenance() as u64, strides }
    }
}

/// A tensor with a row for each query of a sequence, and a column for each key.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct PerScore {
    elements: Elements,
    is_f32: u32,
    is_in_chunks: u32,
}

impl PerScore {
    /// An fp32 tensor that is only written.
    pub fn of_f32(elements: Elements) -> Self {
        Self { elements, is_f32: 1, is_in_chunks: 0 }
    }
}

impl From<&Strided<'_>> for PerScore {
    fn from(tensor: &Strided) -> Self {
        let elements @ Elements { data, strides: [batch, row, head, _] } = tensor.into();
        let alignment = ALIGNMENT.min(CHUNK * tensor.dtype.size()) as i64;
        let aligned = [data as i64, batch, row, head].iter().all(|bytes| bytes % alignment == 0);
        Self {
            elements,
            is_f32: (tensor.dtype == DType::F32).into(),
            is_in_chunks: (aligned && tensor.strides[3] == 1).into(),
        }
    }
}

/// A line of i32.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Indices {
    data: u64,
    stride: i64,
}

impl From<&Strided<'_>> for Indices {
    fn from(tensor: &Strided) -> Self {
        let Elements { data, strides: [stride, ..] } = tensor.into();
        Self { data, stride }
    }
}

/// How the rows of the queries' tensors, or the keys', are divided among sequences.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Side {
    starts: Indices,
    used: Indices,
    rows: i32,
    longest: i32,
}

impl Side {
    fn new(side: &problem::Side, rows: usize) -> Self {
        let (starts, used) = (or_null(&side.starts), or_null(&side.used));
        Self { starts, used, rows: rows as i32, longest: side.longest as i32 }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct DropoutParams {
    seed: u64,
    seed_is_address: u32,
    threshold: u32,
}

impl From<problem::Dropout<'_>> for DropoutParams {
    fn from(problem::Dropout { seed, threshold, .. }: problem::Dropout) -> Self {
        match seed {
            Seed::Value(seed) => Self { seed, seed_is_address: 0, threshold },
            Seed::Tensor(tensor) => {
                Self { seed: Elements::from(&tensor).data, seed_is_address: 1, threshold }
            }
        }
    }
}

/// The part of the scores whose dS is in the workspace.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct BandParams {
    pub ds: u64,
    pub first_kv_head: u32,
    pub first_tile: u32,
    pub tiles: u32,
    pub shelf_patches: u32,
    pub head_shelves: u32,
    pub folded_strips: u32,
    pub dk_so_far: Rows,
    pub dv_so_far: Rows,
}

/// How many blocks share the stream of one tile of owned rows.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Splits {
    pub of_rows: u32,
    pub of_heads: u32,
}

impl Splits {
    pub const NONE: Self = Self::of_rows(1);
    /// A split of the rows has a multiple of so many.
    pub const GRANULE: usize = 64;

    pub const fn of_rows(count: usize) -> Self {
        Self { of_rows: count as u32, of_heads: 1 }
    }

    pub fn count(self) -> usize {
        self.of_rows as usize * self.of_heads as usize
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct BlockLists {
    offsets: Elements,
    bit_masks: Elements,
    indices: Indices,
    mask_indices: Indices,
    log2_size: u32,
    heads_per_list: u32,
    entries: i32,
    masks: i32,
}

impl BlockLists {
    fn of(problem: &Problem) -> Self {
        let Some(lists) = &problem.block_lists else { return Self::zeroed() };
        let bit_masks = lists.partial.map(|partial| partial.bit_masks);
        Self {
            offsets: (&lists.offsets).into(),
            bit_masks: or_null(&bit_masks),
            indices: (&lists.indices).into(),
            mask_indices: or_null(&lists.partial.map(|partial| partial.mask_indices)),
            log2_size: lists.block_size.ilog2(),
            heads_per_list: (problem.heads / lists.heads()) as u32,
            entries: lists.indices.shape[0] as i32,
            masks: bit_masks.map_or(0, |masks| masks.shape[0] as i32),
        }
    }
}

/// Where in the workspace each block finds the rows that it has to stream.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Routes {
    pub headers: u64,
    pub runs: u64,
    pub batch_stride: u32,
    pub heads_per_route: u32,
    pub tiles: u32,
    pub padding: u32,
}

impl Routes {
    pub fn relocate(&mut self, workspace: u64) {
        relocate(&mut self.headers, workspace);
        relocate(&mut self.runs, workspace);
    }
}

/// An element type that a kernel learns at run time.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Format(u32);

impl From<DType> for Format {
    fn from(dtype: DType) -> Self {
        Self(match dtype {
            DType::F16 => 0,
            DType::BF16 => 1,
            DType::F32 => 2,
            DType::F8E4M3 => 3,
            DType::F8E4M3Fnuz => 4,
            DType::U8 | DType::I32 | DType::U64 => unreachable!("the checks admit only floats"),
        })
    }
}

/// A tensor that is left out has a null address.
pub fn or_null<T: Zeroable + for<'a> From<&'a Strided<'a>>>(tensor: &Option<Strided>) -> T {
    tensor.as_ref().map_or(T::zeroed(), T::from)
}

/// The argument of every attention kernel. Tensors that a kernel does not use are null.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Params {
    pub grid: Grid,
    pub batch: u32,
    pub sequences: u32,
    pub heads: u32,
    pub kv_heads: u32,
    pub queries: Side,
    pub keys: Side,
    pub left: i32,
    pub right: i32,
    pub is_bottom_right: u32,
    pub scale_sign: f32,
    pub scale: f32,
    pub logit_scale: f32,
    pub logit_scale_log2: f32,
    pub patch_keys: i32,
    pub q: Rows,
    pub k: Rows,
    pub v: Rows,
    pub out: Rows,
    pub dout: Rows,
    pub dq: Rows,
    pub dk: Rows,
    pub dv: Rows,
    pub mean_key: Rows,
    pub lse: Elements,
    pub state: Elements,
    pub row_terms: Elements,
    pub dlse: Elements,
    pub sinks: Elements,
    pub dsinks: Elements,
    pub product_factor: f32,
    pub softcap: f32,
    pub keep_probability: f32,
    pub dropout_scale: f32,
    pub dropout: DropoutParams,
    pub alibi_slopes: Elements,
    pub bias: PerScore,
    pub mask: PerScore,
    pub dbias: PerScore,
    pub bias_shape: [u32; 4],
    pub q_descale: Elements,
    pub k_descale: Elements,
    pub v_descale: Elements,
    pub residual: Rows,
    pub band: BandParams,
    pub splits: Splits,
    pub few_queries: u32,
    pub takes_few: u32,
    pub lists: BlockLists,
    pub routes: Routes,
}

impl Params {
    /// Everything but the grid, `q`, `k`, `v` and the tensors of the task. Sizes fit 32 bits, as no
    /// axis is longer than `MAX_SEQUENCE`.
    pub fn with_options(problem: &Problem) -> Self {
        let Problem { sequences, band, scale, logits, .. } = problem;
        // If no weight is kept, any scale will do, and 1 keeps the gradient of the LSE.
        let keep_probability = problem.dropout.map(|dropout| dropout.keep_probability);
        let keep_probability = keep_probability.filter(|&share| share > 0.0).unwrap_or(1.0);
        Self {
            batch: problem.batch as u32,
            sequences: sequences.count as u32,
            heads: problem.heads as u32,
            kv_heads: problem.kv_heads as u32,
            queries: Side::new(&sequences.queries, problem.queries),
            keys: Side::new(&sequences.keys, problem.keys),
            left: band.left as i32,
            right: band.right as i32,
            is_bottom_right: band.bottom_right.into(),
            scale_sign: scale.sign,
            scale: scale.value(),
            logit_scale: problem.logit_scale(),
            logit_scale_log2: logit_scale_log2(problem.logit_scale()),
            sinks: or_null(&problem.sinks),
            product_factor: scale.magnitude / logits.softcap.unwrap_or(problem.logit_scale()),
            softcap: logits.softcap.unwrap_or(0.0),
            keep_probability,
            dropout_scale: keep_probability.recip(),
            dropout: problem.dropout.map_or(DropoutParams::zeroed(), DropoutParams::from),
            alibi_slopes: or_null(&logits.alibi_slopes),
            bias: or_null(&logits.bias),
            mask: or_null(&logits.mask),
            q_descale: or_null(&problem.descales.q),
            k_descale: or_null(&problem.descales.k),
            v_descale: or_null(&problem.descales.v),
            splits: Splits::NONE,
            lists: BlockLists::of(problem),
            ..Self::zeroed()
        }
    }

    /// Relocates every tensor that a plan may put in the workspace.
    pub fn relocate(&mut self, workspace: u64) {
        let Self {
            q, k, v, out, dout, dq, dk, dv, mean_key, state, row_terms, residual, band, ..
        } = self;
        for rows in [
            q,
            k,
            v,
            out,
            dout,
            dq,
            dk,
            dv,
            mean_key,
            residual,
            &mut band.dk_so_far,
            &mut band.dv_so_far,
        ] {
            rows.relocate(workspace);
        }
        relocate(&mut band.ds, workspace);
        state.relocate(workspace);
        row_terms.relocate(workspace);
    }
}

/// The argument of the copy kernel.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CopyParams {
    pub from: Elements,
    pub to: Elements,
    pub rows: u64,
    pub grid: Grid,
    pub sequence: u32,
    pub heads: u32,
    pub from_dim: u32,
    pub to_dim: u32,
    pub element_bytes: u32,
    pub padding: u32,
}

/// The argument of the kernel that writes a dropout mask.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct DropoutMaskParams {
    pub mask: Elements,
    pub dropout: DropoutParams,
    pub rows: u64,
    pub grid: Grid,
    pub queries: u32,
    pub heads: u32,
    pub keys: u32,
    pub packed_sequences: u32,
    pub starts: Indices,
}

arguments!(Params => grid, CopyParams => grid, DropoutMaskParams => grid);

const _: () = {
    assert!(size_of::<Rows>() == 40 && size_of::<Elements>() == 40 && size_of::<Side>() == 40);
    assert!(offset_of!(Params, q) == 136 && offset_of!(Params, lse) == 496);
    assert!(offset_of!(Params, dropout) == 752 && size_of::<Params>() == 1416);
    assert!(offset_of!(DropoutMaskParams, grid) == 64 && size_of::<DropoutMaskParams>() == 104);
    assert!(offset_of!(CopyParams, sequence) == 96 && size_of::<CopyParams>() == 120);
};
