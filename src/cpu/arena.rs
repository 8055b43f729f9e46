//! Cuts a workspace into matrices.

use std::{mem, slice};

use super::lookahead::LINE_BYTES;
use super::matrix::{LINE_WORDS, ViewMut, spread_stride};
use crate::device::host_memory;
use crate::problem::Workspace;
use crate::{Error, Result};

/// Hands out matrices that start on cache lines and hold whatever the workspace held.
pub struct Arena<'a> {
    /// `None` while measuring.
    free: Option<&'a mut [f32]>,
    words_taken: usize,
    /// Why a list of [`each`](Self::each) is empty.
    failure: Option<Error>,
}

impl<'a> Arena<'a> {
    /// The bytes of workspace that `carve` takes, saturating. It is handed matrices without rows.
    ///
    /// The code that uses a workspace thus also sizes it, and the two cannot disagree.
    pub fn measure(carve: impl FnOnce(&mut Self)) -> usize {
        let mut arena = Self { free: None, words_taken: 0, failure: None };
        carve(&mut arena);
        match arena.words_taken {
            0 => 0,
            words => words.saturating_mul(size_of::<f32>()).saturating_add(LINE_BYTES - 1),
        }
    }

    /// # Safety
    ///
    /// The workspace must be valid, and used by nothing else, for `'a`.
    pub unsafe fn carve<T>(
        Workspace { data, bytes, .. }: Workspace<'a>,
        carve: impl FnOnce(&mut Self) -> T,
    ) -> Result<T> {
        let skipped = data.addr().wrapping_neg() % LINE_BYTES;
        let free = match bytes.saturating_sub(skipped) / size_of::<f32>() {
            0 => &mut [],
            // SAFETY: these words are aligned and within the workspace, and any bits are an `f32`.
            words => unsafe { slice::from_raw_parts_mut(data.add(skipped).cast(), words) },
        };
        let mut arena = Self { free: Some(free), words_taken: 0, failure: None };
        let carved = carve(&mut arena);
        arena.failure.map_or(Ok(carved), Err)
    }

    /// Carves one thing for each item, none of which may take more than the first. Measuring
    /// carves only that one.
    pub fn each<Item, T>(
        &mut self,
        mut items: impl ExactSizeIterator<Item = Item>,
        mut carve: impl FnMut(&mut Self, Item) -> T,
    ) -> Vec<T> {
        if self.free.is_some() {
            let list = host_memory::room_for(items.len());
            let Ok(mut list) = list.map_err(|error| self.failure = Some(error)) else {
                return Vec::new();
            };
            list.extend(items.map(|item| carve(self, item)));
            return list;
        }
        let (count, before) = (items.len(), mem::take(&mut self.words_taken));
        drop(items.next().map(|first| carve(self, first)));
        self.words_taken = self.words_taken.saturating_mul(count).saturating_add(before);
        Vec::new()
    }

    /// A matrix whose columns each spread over all the sets of a cache.
    pub fn spread(&mut self, rows: usize, columns: usize) -> ViewMut<'a> {
        self.matrix(rows, columns, spread_stride(columns))
    }

    pub fn matrix(&mut self, rows: usize, columns: usize, stride: usize) -> ViewMut<'a> {
        let words = rows.saturating_mul(stride).div_ceil(LINE_WORDS).saturating_mul(LINE_WORDS);
        self.words_taken = self.words_taken.saturating_add(words);
        let Some(free) = &mut self.free else {
            return ViewMut::new(&mut [], 0, columns, stride);
        };
        let (taken, rest) = mem::take(free).split_at_mut(words);
        *free = rest;
        ViewMut::new(taken, rows, columns, stride)
    }
}
