//! The random pattern of blocks that `bench --sparse` times.

use std::ops::Range;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use ndarray::{Array3, Array4, s};

use crate::conformance::{Random, Shape};
use crate::device::host_memory;
use crate::{Result, Stream, Tensor};

#[derive(clap::Args, Default, PartialEq)]
pub struct SparseFlags {
    /// Show each block of queries this share of the blocks of keys, by block lists or with --mask
    #[arg(long, value_name = "SHARE", value_parser = parse_share, conflicts_with = "packed")]
    pub sparse: Option<f64>,

    /// The side of those blocks [default: 128]
    #[arg(long, value_name = "N", requires = "sparse")]
    #[arg(value_parser = PossibleValuesParser::new(["64", "128"]).try_map(|x| x.parse::<usize>()))]
    block_size: Option<usize>,
}

/// The same for every head.
#[derive(Clone, Copy)]
pub struct Pattern {
    pub block_size: usize,
    queries: usize,
    keys: usize,
    /// The blocks in each list.
    listed: usize,
}

impl SparseFlags {
    pub fn block_size(&self) -> Option<usize> {
        self.sparse.map(|_| self.block_size.unwrap_or(128))
    }

    pub fn pattern(&self, Shape { queries, keys, .. }: Shape) -> Option<Pattern> {
        let (share, block_size) = self.sparse.zip(self.block_size())?;
        let listed = (share * keys.div_ceil(block_size) as f64).round().max(1.0) as usize;
        Some(Pattern { block_size, queries, keys, listed })
    }
}

impl Pattern {
    /// For each block of queries in turn, its queries and the keys of its blocks.
    pub fn rows(self) -> impl Iterator<Item = (Range<usize>, Vec<Range<usize>>)> {
        let block = move |index: usize, end: usize| {
            index * self.block_size..end.min((index + 1) * self.block_size)
        };
        (0..self.queries.div_ceil(self.block_size)).map(move |row| {
            let mut list = Random::new(row as u64).permutation(self.keys.div_ceil(self.block_size));
            list.truncate(self.listed);
            list.sort_unstable();
            (block(row, self.queries), list.into_iter().map(|x| block(x, self.keys)).collect())
        })
    }

    /// The offsets and the indices.
    pub fn lists(self, stream: &Stream) -> Result<[Tensor; 2]> {
        let rows = self.queries.div_ceil(self.block_size);
        let mut indices = host_memory::room_for(rows * self.listed)?;
        indices.extend(
            self.rows().flat_map(|(_, keys)| keys).map(|x| (x.start / self.block_size) as i32),
        );
        let offsets =
            Array3::from_shape_fn((1, 1, rows + 1), |(.., row)| (row * self.listed) as i32);
        Ok([Tensor::from_array(stream, &offsets)?, Tensor::from_array(stream, &indices)?])
    }

    /// The mask of some queries.
    pub fn mask(self, queries: &Range<usize>) -> Result<Array4<u8>> {
        let zeros = host_memory::zeros(queries.len() * self.keys)?;
        let mut mask =
            Array4::from_shape_vec((1, 1, queries.len(), self.keys), zeros).expect("it fits");
        for (rows, blocks) in self.rows() {
            let [start, end] =
                [rows.start, rows.end].map(|x| x.clamp(queries.start, queries.end) - queries.start);
            blocks
                .into_iter()
                .for_each(|keys| mask.slice_mut(s![.., .., start..end, keys]).fill(1));
        }
        Ok(mask)
    }
}

fn parse_share(text: &str) -> std::result::Result<f64, &'static str> {
    let share = text.parse().ok().filter(|&share| share > 0.0 && share <= 1.0);
    share.ok_or("use a number above 0 and up to 1, such as 0.1")
}
