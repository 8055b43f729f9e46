//! Which keys a block has to visit, and in what order a head's spans start.
//!
//! The band, block lists, a mask and a bias of -inf can each hide a tile from a block. Both passes
//! follow a [`Route`], which leaves all such tiles out.

mod bit_masks;
mod route;
mod spans;
mod survey;

pub use bit_masks::row_bits;
pub use route::{Route, Visit, first_tile};
pub use spans::Spans;
pub use survey::Survey;
