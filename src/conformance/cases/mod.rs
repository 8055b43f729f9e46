//! The cases. Each is as small as its purpose allows, so that a simulator can run them all.

mod activations;
mod causes;
mod gradients;
mod shapes;

use super::Case;

pub(super) fn all() -> Vec<Case> {
    [shapes::cases(), causes::cases(), gradients::cases(), activations::cases()].concat()
}
