//! Whether the results of a timed call are right.

use ndarray::{Array4, ArrayD};

/// The default is that of a call whose results were not looked at.
#[derive(Clone, Copy, Default)]
pub struct Accuracy {
    /// Relative L2. There is none if the exact answer is zero, as `dq` is for one key.
    pub error: Option<f64>,
    pub heads_differ: bool,
}

impl Accuracy {
    /// `exact` is one head, which every head of `got` should equal.
    pub fn of(got: ArrayD<f64>, exact: &Array4<f64>) -> Self {
        let size = exact.pow2().sum() * (got.len() / exact.len().max(1)) as f64;
        let error = (got - exact).pow2().sum();
        let error = (size > 0.0 || !error.is_finite()).then(|| (error / size).sqrt());
        Self { error, heads_differ: false }
    }

    pub fn fault(self) -> Option<&'static str> {
        // First, since a NaN also makes heads differ.
        if self.error.is_some_and(|error| !error.is_finite()) {
            return Some("the results are not finite");
        }
        self.heads_differ.then_some("heads with equal inputs got unequal results")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of three heads.
    fn accuracy(got: f64, exact: f64) -> Accuracy {
        Accuracy::of(
            ArrayD::from_elem(vec![1, 2, 3, 4], got),
            &Array4::from_elem((1, 2, 1, 4), exact),
        )
    }

    #[test]
    fn the_error_is_relative_unless_the_answer_is_zero() {
        assert_eq!((accuracy(3.0, 2.0).error, accuracy(3.0, 2.0).fault()), (Some(0.5), None));
        assert_eq!((accuracy(1e-9, 0.0).error, accuracy(1e-9, 0.0).fault()), (None, None));
    }

    #[test]
    fn a_result_that_is_not_finite_is_a_fault_whatever_the_answer() {
        for (got, exact) in [(f64::NAN, 2.0), (f64::NAN, 0.0), (f64::INFINITY, 2.0)] {
            let accuracy = Accuracy { heads_differ: true, ..accuracy(got, exact) };
            assert_eq!(accuracy.fault(), Some("the results are not finite"));
        }
    }
}
