//! The training loop.

use fastrand::Rng;
use flash_attn_hip::Result;
use flash_attn_hip::ndarray::Zip;

use super::attention::SelfAttention;
use super::model::{Matrix, Model};
use super::task::Batch;

/// The loss at each step. The seed fixes the first weights and all the batches.
pub fn train(attention: &impl SelfAttention, steps: usize, seed: u64) -> Result<Vec<f64>> {
    let mut rng = Rng::with_seed(seed);
    let mut model = Model::random(&mut rng);
    let mut adam = Adam::new(&mut model);
    let step = |_| {
        let (loss, gradient) = model.evaluate(attention, &Batch::random(&mut rng))?;
        adam.update(&mut model, gradient);
        Ok(loss)
    };
    (0..steps).map(step).collect()
}

/// The largest distance between two loss curves, or NaN if either has one.
pub fn largest_gap(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).max_by(f64::total_cmp).unwrap_or(0.0)
}

struct Adam {
    steps: i32,
    /// For each matrix, the running means of its gradient and of the square of that.
    moments: Vec<[Matrix; 2]>,
}

impl Adam {
    const DECAYS: [f64; 2] = [0.9, 0.99];

    fn new(model: &mut Model) -> Self {
        let zeros = |like: &mut Matrix| [like.dim(); 2].map(Matrix::zeros);
        Self { steps: 0, moments: model.matrices().map(zeros).collect() }
    }

    fn update(&mut self, model: &mut Model, mut gradient: Model) {
        self.steps += 1;
        // At a constant rate, training at its noise floor amplifies any difference between runs.
        let rate = 3e-3 * (50.0 / f64::from(self.steps)).min(1.0);
        let [mean_decay, square_decay] = Self::DECAYS;
        let [mean_weight, square_weight] = Self::DECAYS.map(|decay| 1.0 - decay.powi(self.steps));
        let matrices = model.matrices().zip(gradient.matrices()).zip(&mut self.moments);
        for ((weights, gradient), [means, squares]) in matrices {
            let elements = Zip::from(weights).and(&*gradient).and(means).and(squares);
            elements.for_each(|weight, gradient, mean, square| {
                *mean += (1.0 - mean_decay) * (gradient - *mean);
                *square += (1.0 - square_decay) * (gradient * gradient - *square);
                let deviation = (*square / square_weight).sqrt() + 1e-8;
                *weight -= rate * (*mean / mean_weight) / deviation;
            });
        }
    }
}
