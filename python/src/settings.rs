//! The options that hold for the whole process, so that they reach calls inside libraries too.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use flash_attn_hip::Attention;
use pyo3::prelude::*;

static WORKSPACE_LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);
static IS_BATCH_INVARIANT: AtomicBool = AtomicBool::new(false);

pub fn apply(attention: Attention) -> Attention {
    attention
        .workspace_limit(WORKSPACE_LIMIT.load(Ordering::Relaxed))
        .batch_invariant(IS_BATCH_INVARIANT.load(Ordering::Relaxed))
}

#[pyfunction]
pub fn set_workspace_limit(bytes: Option<usize>) {
    WORKSPACE_LIMIT.store(bytes.unwrap_or(usize::MAX), Ordering::Relaxed);
}

#[pyfunction]
pub fn set_batch_invariant(is_invariant: bool) {
    IS_BATCH_INVARIANT.store(is_invariant, Ordering::Relaxed);
}
