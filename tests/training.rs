//! A short form of the training example: the loss must follow that of float64 attention.

#[path = "../examples/train/attention.rs"]
mod attention;
mod common;
#[path = "../examples/train/model.rs"]
mod model;
#[path = "../examples/train/plot.rs"]
mod plot;
#[path = "../examples/train/task.rs"]
mod task;
#[path = "../examples/train/training.rs"]
mod training;

use std::sync::LazyLock;

use fastrand::Rng;
use flash_attn_hip::ndarray::{Array4, s};
use flash_attn_hip::{Device, Result, Stream, bf16, f16};

use attention::{Exact, Flash, Half, SelfAttention};
use model::Model;
use task::Batch;
use training::{largest_gap, train};

/// By then the heads have found the token to copy, and the loss is falling fastest.
const STEPS: usize = 48;
const SEED: u64 = 0;
/// In nats. Rounding the inputs and results of exact attention moves the loss by up to a quarter of
/// these.
const BF16_GAP: f64 = 0.005;
const FP16_GAP: f64 = 0.001;

static REFERENCE: LazyLock<Vec<f64>> = LazyLock::new(|| train(&Exact, STEPS, SEED).unwrap());

fn gap(attention: &impl SelfAttention) -> f64 {
    largest_gap(&train(attention, STEPS, SEED).unwrap(), &REFERENCE)
}

fn assert_follows_the_reference<T: Half>(limit: f64) {
    // Simulation is slow, and gfx90a is the chip that flushes subnormals.
    let is_wanted = |device: &Device| {
        !common::is_simulated(device) || device.info().arch == "gfx90a" || common::is_full_run()
    };
    for device in common::devices().into_iter().filter(is_wanted) {
        let gap = gap(&Flash::<T>::new(&Stream::new(&device).unwrap()));
        assert!(gap <= limit, "on {} the loss strays by {gap}", common::label(&device));
    }
}

#[test]
fn training_in_bf16_follows_the_reference() {
    assert_follows_the_reference::<bf16>(BF16_GAP);
}

#[test]
fn training_in_fp16_follows_the_reference() {
    assert_follows_the_reference::<f16>(FP16_GAP);
}

#[test]
fn the_model_learns() {
    let (first, last) = (REFERENCE[0], REFERENCE[STEPS - 1]);
    assert!(last < 0.6 * first, "the loss goes from {first} to {last}");
}

/// Exact attention but for a relative L2 error of 30% in `dq`, the size that taking delta from the
/// rounded output reaches in real models.
struct NoisyQueryGradient;

impl SelfAttention for NoisyQueryGradient {
    type Saved = Array4<f64>;

    fn forward(&self, qkv: Array4<f64>) -> Result<(Array4<f64>, Self::Saved)> {
        Exact.forward(qkv)
    }

    fn backward(&self, qkv: &Self::Saved, dout: Array4<f64>) -> Result<Array4<f64>> {
        let (heads, mut rng) = (dout.dim().2, Rng::with_seed(1));
        let mut dqkv = Exact.backward(qkv, dout)?;
        let mut dq = dqkv.slice_mut(s![.., .., ..heads, ..]);
        let noise = 0.3 * dq.pow2().mean().unwrap().sqrt();
        dq.mapv_inplace(|x| if rng.bool() { x + noise } else { x - noise });
        Ok(dqkv)
    }
}

#[test]
fn a_noisy_gradient_does_not_follow_the_reference() {
    let gap = gap(&NoisyQueryGradient);
    assert!(gap > BF16_GAP, "the loss strays by only {gap}");
}

#[test]
fn the_gradient_of_the_model_matches_finite_differences() {
    const STEP: f64 = 1e-6;
    let mut rng = Rng::with_seed(SEED);
    let (model, batch) = (Model::random(&mut rng), Batch::random(&mut rng));
    let (_, mut gradients) = model.evaluate(&Exact, &batch).unwrap();
    for (index, gradient) in gradients.matrices().enumerate() {
        let direction = gradient.mapv(|_| rng.f64() - 0.5);
        let loss_after = |step| {
            let mut moved = model.clone();
            moved.matrices().nth(index).unwrap().scaled_add(step, &direction);
            moved.evaluate(&Exact, &batch).unwrap().0
        };
        let slope = (loss_after(STEP) - loss_after(-STEP)) / (2.0 * STEP);
        let derivative = (&*gradient * &direction).sum();
        assert!((slope - derivative).abs() < 1e-7, "matrix {index}: {derivative}, not {slope}");
    }
}

#[test]
fn the_plot_names_every_run() {
    let shifted = REFERENCE.iter().map(|loss| loss + 0.01).collect();
    let svg =
        plot::svg("Title", &REFERENCE, &[("bf16", shifted), ("fp16", REFERENCE.clone())]).unwrap();
    let counts = ["float64 reference", "bf16", "fp16"].map(|name| svg.matches(name).count());
    assert_eq!(counts, [1, 2, 2], "{svg}");
}
