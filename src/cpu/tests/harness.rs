//! Runs one set of kernels on float64 arrays, beneath the public API's choice of the fastest.

use ndarray::{Axis, s};

use super::buffer::{Buffer, Layout, Values};
use super::options::Options;
use crate::DType;
use crate::conformance::{FLOAT_DTYPES, Random, Shape, round};
use crate::cpu::kernels::{self, Kernels};
use crate::cpu::plan::Plan;
use crate::cpu::tiling::Tiling;
use crate::problem::{
    Cache, KeyGradients, Lengths, Saved, Strided, Task, Workspace, row_terms, state,
};
use crate::threads::CurrentPool;

/// One call's inputs, and how to run it.
#[derive(Clone)]
pub struct Call {
    pub kernels: &'static dyn Kernels,
    pub dtype: DType,
    pub result_dtype: DType,
    pub layout: Layout,
    pub threads: usize,
    pub scale: f32,
    pub options: Options,
    pub q: Values,
    pub k: Values,
    pub v: Values,
    pub dout: Values,
}

#[derive(Debug, PartialEq)]
pub struct Results {
    pub out: Values,
    /// `(batch, queries, heads, 1)`.
    pub lse: Values,
    pub dq: Values,
    pub keys: KeyResults,
}

#[derive(Debug, PartialEq)]
pub struct KeyResults {
    pub dk: Values,
    pub dv: Values,
    pub dbias: Option<Values>,
    pub dsinks: Option<Values>,
}

pub struct Forward {
    pub out: Values,
    pub lse: Values,
    pub state: Values,
}

/// A call on random inputs for each dtype and each set of kernels that can run here.
pub fn calls(shape: Shape) -> impl Iterator<Item = Call> {
    let mut random = Random::new(0);
    let inputs =
        [shape.of_q(), shape.of_k(), shape.of_k(), shape.of_q()].map(|x| random.normals(x));
    let paths = FLOAT_DTYPES.map(|dtype| kernels::available(dtype).map(move |set| (dtype, set)));
    paths.into_iter().flatten().map(move |(dtype, kernels)| {
        let [q, k, v, dout] = inputs.clone();
        let scale = (shape.head_dim as f32).sqrt().recip();
        let options = Options { window: [None, shape.causal.then_some(0)], ..Options::default() };
        let (result_dtype, layout) = (dtype, Layout::Dense);
        Call { kernels, dtype, result_dtype, layout, threads: 1, scale, options, q, k, v, dout }
    })
}

/// The bytes that one thread needs for one head, forward and backward.
pub fn workspace_sizes(
    kernels: &'static dyn Kernels,
    dtype: DType,
    [tokens, dim]: [usize; 2],
    options: &Options,
) -> [usize; 2] {
    let x =
        Strided { data: std::ptr::null_mut(), dtype, shape: [1, tokens, 1, dim], strides: [0; 4] };
    let saved = Saved { out: x, state: x, dout: x, dlse: None };
    let dbias = options.bias.as_ref().map(|bias| Strided { shape: bias.dim().into(), ..x });
    let tasks = [
        Task::Forward { out: x, lse: None, state: None },
        Task::Backward { saved, dq: x, keys: KeyGradients { dk: x, dv: x, dbias, dsinks: None } },
    ];
    tasks.map(|task| {
        let (problem, _buffers) = options.problem([x; 3], 1.0, task, Layout::Dense);
        Plan::new(Tiling::new(&problem, kernels), 1).workspace_size().unwrap()
    })
}

/// With a workspace that is misaligned, full of NaNs and no larger than was asked for.
fn execute(plan: &Plan) {
    let bytes = plan.workspace_size().unwrap();
    let mut workspace = vec![u8::MAX; bytes + 1];
    // SAFETY: the plan's buffers and the workspace have the sizes stated, and outlive the call.
    unsafe { plan.run(&CurrentPool, Workspace { data: workspace[1..].as_mut_ptr(), bytes }) }
        .unwrap();
}

impl Call {
    pub fn label(&self) -> String {
        let (name, q, k) = (self.kernels.name(), self.q.shape(), self.k.shape());
        format!("{name}, {}, q {q:?}, k {k:?}, {}", self.dtype, self.options.label())
    }

    pub fn exact(&self) -> Results {
        let inputs = [&self.q, &self.k, &self.v, &self.dout];
        let (output, gradients) = self.options.exact(self.dtype, inputs, self.scale).unwrap();
        let lse = output.lse.permuted_axes([0, 2, 1]).insert_axis(Axis(3));
        let keys = KeyResults {
            dk: gradients.dk,
            dv: gradients.dv,
            dbias: gradients.dbias.map(|dbias| dbias.permuted_axes([0, 2, 1, 3])),
            dsinks: gradients
                .dsinks
                .map(|x| x.into_shape_with_order((1, 1, self.q.dim().2, 1)).unwrap()),
        };
        Results { out: output.out, lse, dq: gradients.dq, keys }
    }

    pub fn both_passes(&self) -> Results {
        let (forward, dq) = (self.forward(), self.result(&self.q));
        let keys = self.key_results(|keys| {
            self.run_saved(&forward, |saved| Task::Backward { saved, dq: dq.tensor, keys });
        });
        Results { out: forward.out, lse: forward.lse, dq: dq.values(), keys }
    }

    pub fn forward(&self) -> Forward {
        let (out, lse, state) =
            (self.result(&self.dout), self.per_row(1), self.per_row(state::LEN));
        self.run(Task::Forward {
            out: out.tensor,
            lse: Some(lse.tensor),
            state: Some(state.tensor),
        });
        Forward { out: out.values(), lse: lse.values(), state: state.values() }
    }

    /// `dq`, the row terms and, if the keys are `partial`, the mean key.
    pub fn query_phase(&self, forward: &Forward, partial: bool) -> [Values; 3] {
        let [dq, mean_key] = [(); 2].map(|()| self.result(&self.q));
        let row_terms = self.per_row(row_terms::LEN);
        self.run_saved(forward, |saved| Task::QueryPhase {
            saved,
            dq: dq.tensor,
            row_terms: row_terms.tensor,
            mean_key: partial.then_some(mean_key.tensor),
        });
        [dq, row_terms, mean_key].map(|result| result.values())
    }

    pub fn key_value_phase(&self, forward: &Forward, row_terms: &Values) -> KeyResults {
        let row_terms = Buffer::holding(DType::F32, row_terms, self.layout);
        self.key_results(|keys| {
            self.run_saved(forward, |Saved { state, dout, .. }| Task::KeyValuePhase {
                state,
                dout,
                row_terms: row_terms.tensor,
                keys,
            });
        })
    }

    fn key_results(&self, run: impl FnOnce(KeyGradients)) -> KeyResults {
        let [dk, dv] = [&self.k, &self.v].map(|like| self.result(like));
        let dbias = self.options.bias.as_ref().map(|like| self.result(like));
        let in_f32 = |like: &Values| Buffer::new(DType::F32, like.dim().into(), self.layout);
        let dsinks = self.options.sinks.as_ref().map(in_f32);
        let tensor = |result: &Option<Buffer>| result.as_ref().map(|result| result.tensor);
        run(KeyGradients {
            dk: dk.tensor,
            dv: dv.tensor,
            dbias: tensor(&dbias),
            dsinks: tensor(&dsinks),
        });
        let [dbias, dsinks] = [dbias, dsinks].map(|result| result.as_ref().map(Buffer::values));
        KeyResults { dk: dk.values(), dv: dv.values(), dbias, dsinks }
    }

    fn result(&self, like: &Values) -> Buffer {
        Buffer::new(self.result_dtype, like.dim().into(), self.layout)
    }

    fn per_row(&self, values: usize) -> Buffer {
        let (batch, queries, heads, _) = self.q.dim();
        Buffer::new(DType::F32, [batch, queries, heads, values], self.layout)
    }

    fn run_saved(&self, forward: &Forward, task: impl FnOnce(Saved) -> Task) {
        let out = Buffer::holding(self.result_dtype, &forward.out, self.layout);
        let state = Buffer::holding(DType::F32, &forward.state, self.layout);
        let dout = Buffer::holding(self.dtype, &self.dout, self.layout);
        let dlse = self.options.dlse.as_ref().map(|x| Buffer::holding(DType::F32, x, self.layout));
        let dlse = dlse.as_ref().map(|dlse| dlse.tensor);
        self.run(task(Saved { out: out.tensor, state: state.tensor, dout: dout.tensor, dlse }));
    }

    /// The output, with `k` and `v` as a full cache of `dtype`.
    pub fn through_cache(&self, dtype: DType, splits: usize) -> Values {
        let (out, q) = (self.result(&self.dout), Buffer::holding(self.dtype, &self.q, self.layout));
        let [k, v] = [&self.k, &self.v].map(|x| Buffer::holding(dtype, x, self.layout));
        let task = Task::Forward { out: out.tensor, lse: None, state: None };
        let (mut problem, _buffers) =
            self.options.problem([q.tensor, k.tensor, v.tensor], self.scale, task, self.layout);
        let (lengths, splits) = (Lengths::Same(problem.keys), Some(splits));
        problem.cache =
            Some(Cache { table: None, lengths, left_padding: None, append: None, splits });
        let unpaired = kernels::available(dtype).find(|x| x.lanes() == self.kernels.lanes());
        let decoding = if self.kernels.values_per_word() == 1 || dtype == DType::BF16 {
            Some(self.kernels)
        } else {
            unpaired
        };
        let decoding = decoding.unwrap_or(kernels::fastest(dtype));
        execute(&Plan::cached(Tiling::new(&problem, self.kernels), self.threads, decoding));
        out.values()
    }

    fn run(&self, task: Task) {
        let inputs =
            [&self.q, &self.k, &self.v].map(|x| Buffer::holding(self.dtype, x, self.layout));
        let inputs = inputs.each_ref().map(|x| x.tensor);
        let (problem, _buffers) = self.options.problem(inputs, self.scale, task, self.layout);
        execute(&Plan::new(Tiling::new(&problem, self.kernels), self.threads));
    }

    /// The worst head's error, in floors: the typical error of rounding once to the dtype. For
    /// fp32 a floor is half the contract's limit on random inputs, as it is for the others.
    pub fn floors(&self, got: &Values, exact: &Values) -> f64 {
        let typical = match self.dtype {
            DType::F16 => 2.08e-4,
            DType::BF16 => 1.66e-3,
            _ => 5e-6,
        };
        let (batch, _, heads, _) = exact.dim();
        let of_head = |(b, h)| {
            let (got, exact) = (got.slice(s![b, .., h, ..]), exact.slice(s![b, .., h, ..]));
            let distance = |x: ndarray::Array2<f64>| (x - exact).pow2().sum().sqrt();
            let rounding = distance(exact.mapv(|value| round(self.dtype, value)));
            let floor = rounding.max(typical * exact.pow2().sum().sqrt());
            distance(got.to_owned()) / floor.max(f64::MIN_POSITIVE)
        };
        let errors = ndarray::indices((batch, heads)).into_iter().map(of_head);
        errors.map(f64::abs).max_by(f64::total_cmp).unwrap_or(0.0)
    }

    #[track_caller]
    pub fn assert_close(&self, name: &str, got: &Values, exact: &Values, limit: f64) {
        let floors = self.floors(got, exact);
        assert!(floors <= limit, "{name} is {floors:.2} floors off: {}", self.label());
    }

    #[track_caller]
    pub fn assert_keys_close(&self, got: &KeyResults, exact: &KeyResults, limit: f64) {
        self.assert_close("dk", &got.dk, &exact.dk, limit);
        self.assert_close("dv", &got.dv, &exact.dv, limit);
        for (name, got, exact) in
            [("dbias", &got.dbias, &exact.dbias), ("dsinks", &got.dsinks, &exact.dsinks)]
        {
            // A head may have a single element of these, so all heads are judged together.
            let flat = |x: &Values| x.to_shape((1, x.len(), 1, 1)).unwrap().into_owned();
            if let Some(exact) = exact {
                self.assert_close(name, &flat(got.as_ref().unwrap()), &flat(exact), limit);
            }
        }
    }

    /// Checks both passes against float64.
    #[track_caller]
    pub fn assert_within(&self, limit: f64) {
        let (got, exact) = (self.both_passes(), self.exact());
        self.assert_close("out", &got.out, &exact.out, limit);
        self.assert_close("dq", &got.dq, &exact.dq, limit);
        self.assert_keys_close(&got.keys, &exact.keys, limit);
        for (got, exact) in got.lse.iter().zip(&exact.lse) {
            let close = got == exact || (got - exact).abs() <= 1e-5 * exact.abs().max(1.0);
            assert!(
                close && got.is_finite() == exact.is_finite(),
                "lse {got} for {exact}: {}",
                self.label()
            );
        }
    }
}
