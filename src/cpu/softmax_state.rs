//! What softmax has found over some of a row's keys, and how such states merge.

use std::ops::Add;

/// A row's largest score, and the sum of its weights relative to that.
#[derive(Clone, Copy)]
pub struct SoftmaxState {
    pub maximum: f32,
    pub sum: f32,
}

impl SoftmaxState {
    pub const EMPTY: Self = Self { maximum: f32::NEG_INFINITY, sum: 0.0 };
}

/// States over disjoint keys, taken together.
pub struct Merged<States> {
    states: States,
    pub maximum: f32,
    logit_scale_log2: f32,
}

impl<States: Iterator<Item = SoftmaxState> + Clone> Merged<States> {
    pub fn new(states: States, logit_scale_log2: f32) -> Self {
        let maximum = states.clone().map(|state| state.maximum).fold(f32::NEG_INFINITY, f32::max);
        Self { states, maximum, logit_scale_log2 }
    }

    /// The factor that makes the weights of one state relative to the merged maximum.
    pub fn rescale(&self, state: SoftmaxState) -> f32 {
        if state.maximum == f32::NEG_INFINITY {
            return 0.0;
        }
        ((state.maximum - self.maximum) * self.logit_scale_log2).exp2()
    }

    /// One state's part of the merged sum.
    pub fn weight(&self, state: SoftmaxState) -> f32 {
        state.sum * self.rescale(state)
    }

    /// The merged sum, added up in the precision `T` and in the order of the states.
    pub fn sum<T: From<f32> + Add<Output = T>>(&self) -> T {
        self.states.clone().fold(0.0.into(), |sum, state| sum + self.weight(state).into())
    }
}
