//! The lengths up to which the accuracy contract holds on chips whose matrix instructions drift.
//!
//! Each test holds the simulated chips to a row of the table in `docs/numerics.md`: the limit must
//! hold at the stated length, and fail at twice that. `--nocapture` shows the errors.

mod common;

use std::collections::BTreeSet;

use flash_attn_hip::conformance::Quantity::{Dk, Dq, Dv, Out};
use flash_attn_hip::conformance::{
    BIAS_LIMIT, Call, Inputs, Quantity, Random, Shape, download, round, upload,
};
use flash_attn_hip::ndarray::Array4;
use flash_attn_hip::reference::Reference;
use flash_attn_hip::table::Family;
use flash_attn_hip::{Attention, BackwardAlgorithm, DType, Device, Stream};

/// RDNA 3, RDNA 4, Ampere and Hopper.
const ARCHS: [&str; 4] = ["gfx1101", "gfx1201", "sm_80", "sm_90"];
/// The drift is about as large in bf16, whose floor is eight times as large.
const DTYPE: DType = DType::F16;
/// The contract's floor in fp16 is never less than this share of a result.
const LEAST_FLOOR: f64 = 0.2125 / 1024.0;
/// The head dim, and the length of the side that is not summed over.
const SHORT: usize = 32;
/// For a limit that still holds at the longest length that is tried.
const UNREACHED: u32 = 31;

#[test]
fn random_over_keys() {
    LongSum::over_keys(&[Out, Dq], Limit::Floors(2.0), |_| {}).holds_up_to([16, 17, 17, 17]);
}

#[test]
fn random_over_queries() {
    LongSum::over_queries(&[Dk, Dv], Limit::Floors(2.0), |_| {}).holds_up_to([16, 17, 17, 17]);
}

#[test]
fn bias_over_keys() {
    LongSum::over_keys(&[Out], Limit::Bias, |_| {}).holds_up_to([17, UNREACHED, 18, 18]);
}

#[test]
fn offset_values_over_keys() {
    LongSum::over_keys(&[Out], Limit::Floors(6.0), |x| x.v += 32.0).holds_up_to([18, 19, 16, 17]);
}

#[test]
fn offset_gradient_over_queries() {
    // The division keeps dv within fp16.
    let offset = |x: &mut Inputs| x.dout = (&x.dout + 32.0) / 64.0;
    let sum = LongSum::over_queries(&[Dk, Dv], Limit::Floors(6.0), offset);
    sum.holds_up_to([18, UNREACHED, 16, 17]);
}

#[test]
fn tail_behind_a_sink() {
    let sink = |x: &mut Inputs| x.put_tail_behind_sink(19.0, 0.1);
    LongSum::over_keys(&[Out], Limit::Floors(3.0), sink).holds_up_to([16, 17, 15, 16]);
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

    /// Takes the log2 of the last length at which the limit holds, for each of [`ARCHS`].
    fn holds_up_to(&self, last_lengths: [u32; 4]) {
        let longest = match (common::is_full_run(), self.needs_backward()) {
            (true, false) => 20,
            (true, true) => 18,
            (false, false) => 17,
            (false, true) => 12,
        };
        let claims: Vec<_> = common::gpus()
            .into_iter()
            .filter(common::is_simulated)
            .filter_map(|gpu| {
                let last = last_lengths[ARCHS.iter().position(|&arch| arch == gpu.info().arch)?];
                Some((gpu, last, [last.min(longest), (last + 1).min(longest)]))
            })
            .collect();
        if claims.is_empty() {
            return common::skip(&format!("without any of simulated {ARCHS:?}"));
        }

        let mut surprises = Vec::new();
        for log2 in claims.iter().flat_map(|&(_, _, tried)| tried).collect::<BTreeSet<_>>() {
            let call = self.call(1 << log2);
            let exact = self.exact(call.inputs());
            for (gpu, last, _) in claims.iter().filter(|(_, _, tried)| tried.contains(&log2)) {
                let (holds, report) = self.judge(gpu, &call, &exact);
                surprises.extend((holds != (log2 <= *last)).then_some(report));
            }
        }
        assert!(surprises.is_empty(), "the stated lengths are wrong:\n{}", surprises.join("\n"));
    }

    fn call(&self, length: usize) -> Call {
        let shape = (self.shape)(length);
        let mut inputs = Inputs::random(self.dtype, shape, &mut Random::new(0));
        (self.shape_inputs)(&mut inputs);
        Call::new(shape, inputs)
    }

    /// Whether the limit holds, and a line with the errors.
    fn judge(&self, gpu: &Device, call: &Call, exact: &[Array4<f64>]) -> (bool, String) {
        let got = self.run(gpu, call.inputs());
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
    fn run(&self, gpu: &Device, Inputs { q, k, v, dout, .. }: &Inputs) -> Vec<Array4<f64>> {
        let stream = Stream::new(gpu).unwrap();
        let [q, k, v, dout] = [q, k, v, dout].map(|x| upload(&stream, self.dtype, x).unwrap());
        let read = |tensor| download(&stream, tensor).unwrap().into_dimensionality().unwrap();
        let attention = Attention::new(&q, &k, &v).backward_algorithm(self.algorithm);
        let output = attention.forward(&stream).unwrap();
        let gradients =
            self.needs_backward().then(|| attention.backward(&stream, &output, &dout).unwrap());
        let gradients = gradients.iter().flat_map(|x| [&x.dq, &x.dk, &x.dv]);
        [&output.out].into_iter().chain(gradients).map(read).collect()
    }
}
