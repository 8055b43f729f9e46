//! No chip holds an instruction back for a register that a load has yet to fill. The wave must wait
//! until a counter of the accesses in flight has fallen far enough.

use super::instruction::{Instruction, Unit};
use super::kernel::Kernel;
use super::rule::{Breach, Rule, after};

pub const RULES: &[Rule] = &[Rule { name: "unfinished-load", chips: &["gfx"], check }];

/// No counter goes higher.
const MOST_IN_FLIGHT: u32 = 63;

fn check(kernel: &Kernel) -> Vec<Breach> {
    let units = [Unit::VectorMemory, Unit::Lds, Unit::ScalarMemory];
    units.into_iter().flat_map(|unit| unfinished_loads(kernel, unit)).collect()
}

/// Loads finish in order, so one is done once the wave has waited until no more are in flight than
/// it has issued since. Scalar loads are the exception: they need a wait for all.
///
/// A load into one half of a register counts for all of it, since it can disturb the other half.
fn unfinished_loads(kernel: &Kernel, unit: Unit) -> Vec<Breach> {
    let is_rdna = kernel.arch.starts_with("gfx1");
    let is_load = |any: &Instruction| any.unit == unit && !any.writes.is_empty();
    let is_counted = |any: &Instruction| match unit {
        Unit::ScalarMemory => false,
        // RDNA has another counter for these stores.
        Unit::VectorMemory if is_rdna => is_load(any) || any.is("global_inv"),
        _ => any.unit == unit,
    };
    // RDNA 4 counts loads from global memory in order, but may write their results in any order.
    let writes_in_order =
        unit == Unit::Lds || unit == Unit::VectorMemory && !kernel.arch.starts_with("gfx12");
    after(
        kernel,
        is_load,
        |load, later| match writes_in_order && is_load(later) {
            true => later.reads(load.operand(0)),
            false => later.touches(load.operand(0)),
        },
        |later, issued: u32| {
            let is_done = left_in_flight(later, unit).is_some_and(|left| left <= issued);
            (!is_done).then(|| MOST_IN_FLIGHT.min(issued + u32::from(is_counted(later))))
        },
    )
}

/// The most accesses of `unit` that can be in flight after `wait`, if it waits for those.
fn left_in_flight(wait: &Instruction, unit: Unit) -> Option<u32> {
    if !wait.is("s_wait") {
        return None;
    }
    let field = |name| wait.text.split_once(name)?.1.split_once(')')?.0.parse().ok();
    match (wait.mnemonic, unit) {
        ("s_waitcnt", Unit::VectorMemory) => field("vmcnt("),
        ("s_waitcnt", _) => field("lgkmcnt("),
        ("s_wait_loadcnt", Unit::VectorMemory)
        | ("s_wait_dscnt", Unit::Lds)
        | ("s_wait_kmcnt", Unit::ScalarMemory) => wait.immediate(),
        // These have a byte for each counter.
        ("s_wait_loadcnt_dscnt", Unit::VectorMemory) => wait.immediate().map(|both| both >> 8),
        ("s_wait_loadcnt_dscnt" | "s_wait_storecnt_dscnt", Unit::Lds) => {
            wait.immediate().map(|both| both & 0xff)
        }
        _ => None,
    }
}
