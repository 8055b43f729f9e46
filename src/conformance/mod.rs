//! Cases that hold a device to the accuracy contract, and the means to run and judge them.
//!
//! The command-line tool and the tests share this module. **It is not part of the stable API.**

mod precision;
mod random;
mod shape;

pub use precision::{FLOAT_DTYPES, download, download_part, round, upload, upload_broadcast};
pub use random::Random;
pub use shape::Shape;
