//! Cases that hold a device to the accuracy contract, and the means to run and judge them.
//!
//! The command-line tool and the tests share this module. **It is not part of the stable API.**
//!
//! ```
//! use flash_attn_hip::{Device, Stream, conformance::Case};
//!
//! let stream = Stream::new(&Device::cpu())?;
//! for verdict in Case::named("key-offset")?.run(&stream)? {
//!     assert!(verdict.passed(), "{verdict}");
//! }
//! # Ok::<(), flash_attn_hip::Error>(())
//! ```

mod block_lists;
mod cache;
mod call;
mod case;
mod cases;
mod descales;
mod inference;
mod instruction_set;
mod judge;
mod latent;
mod options;
mod placement;
mod precision;
mod random;
#[cfg(test)]
mod seeds;
mod shape;
mod staged;
mod terms;
mod verdict;
mod weights;

pub use block_lists::Pattern;
pub use cache::{Cache, Slots};
pub use call::{BandSize, Call, Inputs, Results};
pub use case::Case;
pub use instruction_set::InstructionSet;
pub use judge::{Answer, BIAS_LIMIT, ELEMENTS_FOR_BIAS, ELEMENTS_FOR_FLOORS, Kind, Limits};
#[cfg(feature = "cli")]
pub(crate) use latent::quantise as quantise_latent;
pub use options::Options;
pub use placement::Placement;
pub use precision::{
    FLOAT_DTYPES, FP8_DTYPES, download, download_part, round, upload, upload_broadcast,
};
pub use random::Random;
#[cfg(test)]
pub(crate) use seeds::seeds;
pub use shape::Shape;
pub use staged::Staged;
pub use verdict::{Measurement, Quantity, Unit, Verdict};
