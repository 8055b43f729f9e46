//! Runs one set of kernels on float64 arrays, beneath the public API's choice of the fastest.

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};
use ndarray::{Array4, s};

use crate::DType;
use crate::conformance::{FLOAT_DTYPES, Random, Shape, round};
use crate::cpu::Plan;
use crate::cpu::kernels::{self, Kernels};
use crate::cpu::tiling::Tiling;
use crate::problem::{Problem, Saved, Scale, Strided, Task, Workspace, row_terms, state};
use crate::reference::Reference;

pub type Values = Array4<f64>;

/// A tensor amid NaNs.
pub struct Buffer {
    words: Vec<u32>,
    origin: usize,
    pub tensor: Strided,
}

#[derive(Clone, Copy, Debug)]
pub enum Layout {
    Dense,
    /// Axes in reverse order, with gaps, and backwards along the sequence and the head dim.
    Scattered,
}

impl Buffer {
    fn new(dtype: DType, shape: [usize; 4], layout: Layout) -> Self {
        let [batch, seq, heads, dim] = shape.map(|size| size.max(1) as isize);
        let strides = match layout {
            Layout::Dense => [seq * heads * dim, heads * dim, dim, 1],
            Layout::Scattered => [2, -2 * batch, 2 * batch * seq, -2 * batch * seq * heads],
        };
        let origin = (1 - (seq - 1) * strides[1].min(0) - (dim - 1) * strides[3].min(0)) as usize;
        let mut words = vec![u32::MAX; (2 * batch * seq * heads * dim + 2) as usize];
        let data = words.as_mut_ptr().cast::<u8>().wrapping_add(origin * dtype.size());
        Self { words, origin, tensor: Strided { data, dtype, shape, strides } }
    }

    fn position(&self, (b, i, h, d): (usize, usize, usize, usize)) -> usize {
        let steps = [b, i, h, d].into_iter().zip(self.tensor.strides);
        self.origin.wrapping_add_signed(steps.map(|(index, stride)| index as isize * stride).sum())
    }

    fn holding(dtype: DType, values: &Values, layout: Layout) -> Self {
        let mut buffer = Self::new(dtype, values.dim().into(), layout);
        for (index, &value) in values.indexed_iter() {
            let (at, words) = (buffer.position(index), &mut buffer.words[..]);
            match dtype {
                DType::F16 => cast_slice_mut(words)[at] = f16::from_f64(value),
                DType::BF16 => cast_slice_mut(words)[at] = bf16::from_f64(value),
                _ => cast_slice_mut(words)[at] = value as f32,
            }
        }
        buffer
    }

    /// Also checks that nothing around the tensor was written.
    pub fn values(&self) -> Values {
        let elements = cast_slice::<_, u8>(&self.words).chunks(self.tensor.dtype.size());
        let written = elements.filter(|bytes| bytes.iter().any(|&byte| byte != u8::MAX)).count();
        assert!(written <= self.tensor.shape.iter().product());
        Values::from_shape_fn(self.tensor.shape, |index| match self.tensor.dtype {
            DType::F16 => cast_slice::<_, f16>(&self.words)[self.position(index)].into(),
            DType::BF16 => cast_slice::<_, bf16>(&self.words)[self.position(index)].into(),
            _ => cast_slice::<_, f32>(&self.words)[self.position(index)].into(),
        })
    }
}

/// One call's inputs, and how to run it.
#[derive(Clone)]
pub struct Call {
    pub kernels: &'static dyn Kernels,
    pub dtype: DType,
    pub result_dtype: DType,
    pub layout: Layout,
    pub threads: usize,
    pub causal: bool,
    pub scale: f32,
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
    pub dk: Values,
    pub dv: Values,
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
        let (causal, scale) = (shape.causal, (shape.head_dim as f32).sqrt().recip());
        let (result_dtype, layout) = (dtype, Layout::Dense);
        Call { kernels, dtype, result_dtype, layout, threads: 1, causal, scale, q, k, v, dout }
    })
}

/// The bytes that one thread needs for one head, forward and backward.
pub fn workspace_sizes(
    kernels: &'static dyn Kernels,
    dtype: DType,
    tokens: usize,
    dim: usize,
) -> [usize; 2] {
    let x =
        Strided { data: std::ptr::null_mut(), dtype, shape: [1, tokens, 1, dim], strides: [0; 4] };
    let saved = Saved { out: x, state: x, dout: x };
    let tasks = [
        Task::Forward { out: x, lse: None, state: None },
        Task::Backward { saved, dq: x, dk: x, dv: x },
    ];
    tasks.map(|task| {
        let problem = problem([x; 3], false, 1.0, task);
        Plan::new(Tiling::new(&problem, kernels), 1).workspace_size().unwrap()
    })
}

fn problem([q, k, v]: [Strided; 3], causal: bool, scale: f32, task: Task) -> Problem {
    let ([batch, queries, heads, head_dim], [_, keys, kv_heads, _]) = (q.shape, k.shape);
    let (dtype, scale) = (q.dtype, Scale::new(scale));
    Problem { dtype, batch, queries, keys, heads, kv_heads, head_dim, causal, scale, q, k, v, task }
}

impl Call {
    pub fn label(&self) -> String {
        let (name, q, k) = (self.kernels.name(), self.q.shape(), self.k.shape());
        format!("{name}, {}, q {q:?}, k {k:?}, causal {}", self.dtype, self.causal)
    }

    pub fn exact(&self) -> Results {
        let inputs = [&self.q, &self.k, &self.v, &self.dout];
        let [q, k, v, dout] = inputs.map(|x| x.mapv(|value| round(self.dtype, value)));
        let reference = Reference::new(q.view(), k.view(), v.view()).unwrap();
        let reference = reference.causal(self.causal).scale(self.scale.into());
        let (output, gradients) = (reference.forward(), reference.backward(dout.view()).unwrap());
        let lse = output.lse.permuted_axes([0, 2, 1]).slice_move(s![.., .., .., ndarray::NewAxis]);
        Results { out: output.out, lse, dq: gradients.dq, dk: gradients.dk, dv: gradients.dv }
    }

    pub fn both_passes(&self) -> Results {
        let forward = self.forward();
        let [dq, dk, dv] = [&self.q, &self.k, &self.v].map(|like| self.result(like));
        self.run_saved(&forward, |saved| Task::Backward {
            saved,
            dq: dq.tensor,
            dk: dk.tensor,
            dv: dv.tensor,
        });
        let [dq, dk, dv] = [dq, dk, dv].map(|result| result.values());
        Results { out: forward.out, lse: forward.lse, dq, dk, dv }
    }

    pub fn forward(&self) -> Forward {
        let (out, lse, state) = (self.result(&self.q), self.per_row(1), self.per_row(state::LEN));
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

    pub fn key_value_phase(&self, forward: &Forward, row_terms: &Values) -> [Values; 2] {
        let [dk, dv] = [(); 2].map(|()| self.result(&self.k));
        let row_terms = Buffer::holding(DType::F32, row_terms, self.layout);
        self.run_saved(forward, |Saved { state, dout, .. }| Task::KeyValuePhase {
            state,
            dout,
            row_terms: row_terms.tensor,
            dk: dk.tensor,
            dv: dv.tensor,
        });
        [dk, dv].map(|result| result.values())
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
        self.run(task(Saved { out: out.tensor, state: state.tensor, dout: dout.tensor }));
    }

    /// With a workspace that is misaligned, full of NaNs and no larger than was asked for.
    fn run(&self, task: Task) {
        let inputs =
            [&self.q, &self.k, &self.v].map(|x| Buffer::holding(self.dtype, x, self.layout));
        let problem = problem(inputs.each_ref().map(|x| x.tensor), self.causal, self.scale, task);
        let plan = Plan::new(Tiling::new(&problem, self.kernels), self.threads);
        let bytes = plan.workspace_size().unwrap();
        let mut workspace = vec![u8::MAX; bytes + 1];
        // SAFETY: the buffers and the workspace have the sizes stated, and outlive the call.
        unsafe { plan.run(Workspace { data: workspace[1..].as_mut_ptr(), bytes }) };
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

    /// Checks both passes against float64.
    #[track_caller]
    pub fn assert_within(&self, limit: f64) {
        let (got, exact) = (self.both_passes(), self.exact());
        self.assert_close("out", &got.out, &exact.out, limit);
        self.assert_close("dq", &got.dq, &exact.dq, limit);
        self.assert_close("dk", &got.dk, &exact.dk, limit);
        self.assert_close("dv", &got.dv, &exact.dv, limit);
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
