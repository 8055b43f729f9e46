//! The accuracy contract holds for long sums, also on chips whose matrix instructions drift.
//!
//! No sum is split here, as in a call that fills the GPU. `--nocapture` shows the errors.

mod common;

use flash_attn_hip::conformance::Quantity::{Dk, Dq, Dv, Out};
use flash_attn_hip::conformance::{
    BIAS_LIMIT, BandSize, Call, Inputs, Quantity, Random, Results, Shape, round,
};
use flash_attn_hip::ndarray::Array4;
use flash_attn_hip::reference::Reference;
use flash_attn_hip::table::Family;
use flash_attn_hip::{BackwardAlgorithm, DType, Device, Stream};

/// RDNA 3, RDNA 4, Ampere and Hopper.
const ARCHS: [&str; 4] = ["gfx1101", "gfx1201", "sm_80", "sm_90"];
/// CDNA 2, CDNA 3 and the vector unit round to nearest, but can lose a tail behind a sink.
const STEADY_ARCHS: [&str; 3] = ["gfx90a", "gfx942", "gfx900"];
/// The drift is about as large in bf16, whose floor is eight times as large.
const DTYPE: DType = DType::F16;
/// The contract's floor in fp16 is never less than this share of a result.
const LEAST_FLOOR: f64 = 0.2125 / 1024.0;
/// The head dim, and the length of the side that is not summed over.
const SHORT: usize = 32;

#[test]
fn random_over_keys() {
    LongSum::over_keys(&[Out, Dq], Limit::Floors(2.0), |_| {}).holds_when_long();
}

#[test]
fn random_over_queries() {
    LongSum::over_queries(&[Dk, Dv], Limit::Floors(2.0), |_| {}).holds_when_long();
}

#[test]
fn bias_over_keys() {
    LongSum::over_keys(&[Out], Limit::Bias, |_| {}).holds_when_long();
}

#[test]
fn offset_values_over_keys() {
    LongSum::over_keys(&[Out], Limit::Floors(6.0), |x| x.v += 32.0).holds_when_long();
}

#[test]
fn offset_keys_over_keys() {
    LongSum::over_keys(&[Dq], Limit::Floors(6.0), |x| x.k += 64.0).holds_when_long();
}

/// Long enough to fail if the errors between carries add up, as they would with one sign.
#[test]
fn offset_keys_on_rdna_4() {
    let Some(gpu) = common::simulated("gfx1201") else { return };
    let sum = LongSum::over_keys(&[Dq], Limit::Floors(6.0), |x| x.k += 64.0);
    let call = sum.call(1 << 17);
    let (holds, report) = sum.judge(&gpu, &call, &sum.exact(call.inputs()));
    assert!(holds, "{report}");
}

#[test]
fn offset_gradient_over_queries() {
    // The division keeps dv within fp16.
    let offset = |x: &mut Inputs| x.dout = (&x.dout + 32.0) / 64.0;
    LongSum::over_queries(&[Dk, Dv], Limit::Floors(6.0), offset).holds_when_long();
}

#[test]
fn tail_behind_a_sink() {
    let sink = |x: &mut Inputs| x.put_tail_behind_sink(19.0, 0.1);
    LongSum::over_keys(&[Out], Limit::Floors(3.0), sink).holds_when_long();
}

/// The drift of the output goes into delta, so the plan takes five products only up to `most_keys`.
#[test]
fn offset_values_with_five_products() {
    for gpu in ARCHS[..3].iter().filter_map(|arch| common::simulated(arch)) {
        let most_keys = Family::of(&gpu.info().arch).unwrap().speeds.unwrap().most_keys;
        for (dtype, keys) in [DType::F16, DType::BF16].into_iter().zip(most_keys) {
            let sum = LongSum::over_keys(&[Dq, Dk], Limit::Floors(6.0), |x| x.v += 32.0);
            let sum = LongSum { dtype, algorithm: BackwardAlgorithm::FiveProducts, ..sum };
            let call = sum.call(keys);
            let (holds, report) = sum.judge(&gpu, &call, &sum.exact(call.inputs()));
            assert!(holds, "{report}");
        }
    }
}

#[derive(Clone, Copy)]
enum Limit {
    Floors(f64),
    Bias,
}

impl Limit {
    /// The error, and how large it may be.
    fn measure(self, dtype: DType, got: &Array4<f64>, exact: &Array4<f64>) -> (f64, f64) {
        let norm = |x: &Array4<f64>| x.pow2().sum().sqrt();
        match self {
            Self::Floors(limit) => {
                let rounding = norm(&exact.mapv(|x| round(dtype, x) - x));
                let least = if dtype == DType::F16 { LEAST_FLOOR } else { 8.0 * LEAST_FLOOR };
                (norm(&(got - exact)) / rounding.max(least * norm(exact)), limit)
            }
            Self::Bias => (((got * exact).sum() / exact.pow2().sum() - 1.0).abs(), BIAS_LIMIT),
        }
    }
}

struct LongSum {
    shape: fn(usize) -> Shape,
    results: &'static [Quantity],
    limit: Limit,
    shape_inputs: fn(&mut Inputs),
    dtype: DType,
    algorithm: BackwardAlgorithm,
}

impl LongSum {
    fn over_keys(results: &'static [Quantity], limit: Limit, inputs: fn(&mut Inputs)) -> Self {
        let (shape, algorithm) =
            (|keys| Shape::new(SHORT, keys, SHORT), BackwardAlgorithm::TwoPhases);
        Self { shape, results, limit, shape_inputs: inputs, dtype: DTYPE, algorithm }
    }

    fn over_queries(results: &'static [Quantity], limit: Limit, inputs: fn(&mut Inputs)) -> Self {
        let shape = |queries| Shape::new(queries, SHORT, SHORT);
        Self { shape, ..Self::over_keys(results, limit, inputs) }
    }

    /// The full run has a million terms on each kind of arithmetic. The ordinary one has enough for
    /// a forward pass without carries to fail on Ampere and RDNA 3, and for two carries in backward.
    fn holds_when_long(&self) {
        let log2 = match (common::is_full_run(), self.needs_backward()) {
            (true, _) => 20,
            (false, false) => 17,
            (false, true) => 14,
        };
        let mut gpus = common::gpus();
        let is_tested = |arch: &str| {
            ARCHS.contains(&arch)
                || (log2 == 20 && !self.needs_backward() && STEADY_ARCHS.contains(&arch))
        };
        gpus.retain(|gpu| common::is_simulated(gpu) && is_tested(&gpu.info().arch));
        if gpus.is_empty() {
            return common::skip(&format!("without any of simulated {ARCHS:?}"));
        }
        let call = self.call((1 << log2) + 100);
        let exact = self.exact(call.inputs());
        let verdicts = gpus.iter().map(|gpu| self.judge(gpu, &call, &exact));
        let failures: Vec<_> =
            verdicts.filter_map(|(holds, report)| (!holds).then_some(report)).collect();
        assert!(failures.is_empty(), "{}", failures.join("\n"));
    }

    fn call(&self, length: usize) -> Call {
        let shape = (self.shape)(length);
        let mut inputs = Inputs::random(self.dtype, shape, &mut Random::new(0));
        (self.shape_inputs)(&mut inputs);
        Call::new(shape, inputs)
    }

    /// Whether the limit holds, and a line with the errors.
    fn judge(&self, gpu: &Device, call: &Call, exact: &[Array4<f64>]) -> (bool, String) {
        let got = self.run(gpu, call);
        let (mut report, mut holds) = (format!("{}, {call}", gpu.info().arch), true);
        for &result in self.results {
            let index = result as usize;
            let (error, limit) = self.limit.measure(self.dtype, &got[index], &exact[index]);
            assert!(error.is_finite(), "{report}: {} is not finite", result.name());
            report += &format!(", {} {error:.5} of {limit}", result.name());
            holds &= error <= limit;
        }
        println!("{report}");
        (holds, report)
    }

    fn needs_backward(&self) -> bool {
        self.results != [Out]
    }

    /// In the order of [`Quantity`], as far as they are needed.
    fn exact(&self, Inputs { q, k, v, dout, .. }: &Inputs) -> Vec<Array4<f64>> {
        let reference = Reference::new(q.view(), k.view(), v.view()).unwrap();
        let mut results = vec![reference.forward().out];
        if self.needs_backward() {
            let gradients = reference.backward(dout.view()).unwrap();
            results.extend([gradients.dq, gradients.dk, gradients.dv]);
        }
        results
    }

    /// The same results from a GPU.
    fn run(&self, gpu: &Device, call: &Call) -> Vec<Array4<f64>> {
        let call = match (self.needs_backward(), self.algorithm) {
            (_, BackwardAlgorithm::FiveProducts) => {
                call.with_five_products(gpu, BandSize::Planned).unwrap()
            }
            (true, _) => call.clone(),
            (false, _) => call.clone().forward_only(),
        };
        let Results { out, dq, dk, dv, .. } = call.run(&Stream::new(gpu).unwrap()).unwrap();
        vec![out, dq, dk, dv]
    }
}
