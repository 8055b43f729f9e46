//! This library's side of the benchmark.

use std::time::Duration;

use ndarray::{Array4, ArrayD, Slice, Zip, s};

use super::accuracy::Accuracy;
use super::args::PassFlag;
use super::variant::Staged;
use super::{Args, Cost, Pass, timing};
use crate::conformance::{Random, Shape, download_part, round, upload_broadcast};
use crate::reference::Reference;
use crate::{
    Attention, Backward, BackwardAlgorithm, DType, DeviceId, Element, Forward, Result, Saved,
    Stream, Tensor, bf16, f16,
};

/// The error is measured on this many queries. A row of `out` or `dq` depends on no other query.
pub const CHECKED_QUERIES: usize = 128;

/// The tensors of both passes, allocated once.
pub struct Fused<'a> {
    stream: &'a Stream,
    shape: Shape,
    /// One head of `q`, `k`, `v` and `dout`. Every head on the device is a copy of it.
    head: [Array4<f64>; 4],
    inputs: [Tensor; 4],
    options: Staged<'a>,
    out: Tensor,
    /// If the backward pass is timed. Without it, few queries take the decode kernels.
    state: Option<Tensor>,
    algorithm: BackwardAlgorithm,
    /// If the backward pass is timed and uses one. The forward pass then saves it, as in training.
    residual: Option<Tensor>,
    gradients: [Tensor; 3],
    dbias: Option<Tensor>,
    dsinks: Option<Tensor>,
}

impl<'a> Fused<'a> {
    /// Also runs the forward pass, for the backward pass to read.
    pub fn new(stream: &'a Stream, shape: Shape, dtype: DType, args: &'a Args) -> Result<Self> {
        let (variant, algorithm) = (&args.variant, args.algorithm());
        let values = Shape { head_dim: variant.value_dim(shape.head_dim), ..shape };
        let shapes @ [like_q, like_k, like_v, like_out] =
            [shape.of_q(), shape.of_k(), values.of_k(), values.of_q()];
        let zeros = |shape: &[usize]| Tensor::zeros(stream, dtype, shape);
        let out = Tensor::zeros(stream, dtype.of_output(), &like_out)?;
        let gradients = [zeros(&like_q)?, zeros(&like_k)?, zeros(&like_v)?];
        let state_shape = [shape.batch, shape.heads, shape.queries, 2];
        let state = args
            .has(PassFlag::Backward)
            .then(|| Tensor::zeros(stream, DType::F32, &state_shape))
            .transpose()?;

        let rows = shape.queries + shape.keys;
        super::check_room_to_draw(&[rows, shape.head_dim + values.head_dim])?;
        let mut random = Random::new(0);
        let head = shapes
            .map(|[_, rows, _, dim]| random.normals([1, rows, 1, dim]).mapv(|x| round(dtype, x)));
        let input = |index: usize| upload_broadcast(stream, dtype, &head[index], &shapes[index]);
        let inputs = [input(0)?, input(1)?, input(2)?, input(3)?];

        let options = Staged::new(variant, stream, shape, dtype)?;
        let like = |input: &Tensor| Tensor::zeros(stream, input.dtype(), input.shape());
        let dbias =
            options.bias.as_ref().filter(|_| variant.bias_gradient).map(like).transpose()?;
        let dsinks = options.sinks.as_ref().map(like).transpose()?;

        let attention = options
            .apply(Attention::new(&inputs[0], &inputs[1], &inputs[2]))
            .backward_algorithm(algorithm);
        let residual_shape =
            if args.has(PassFlag::Backward) { attention.residual_shape(stream)? } else { None };
        let residual =
            residual_shape.map(|shape| Tensor::zeros(stream, DType::U8, &shape)).transpose()?;

        let mut fused = Self {
            stream,
            shape,
            head,
            inputs,
            options,
            out,
            state,
            algorithm,
            residual,
            gradients,
            dbias,
            dsinks,
        };
        fused.time(Pass::Forward, 1)?;
        Ok(fused)
    }

    /// Which of a GPU's backward passes runs, as `--backward` names it.
    pub fn backward_name(&self) -> Option<&'static str> {
        let name = if self.residual.is_some() { "five-products" } else { "two-phases" };
        (self.stream.device().id() != DeviceId::Cpu).then_some(name)
    }

    pub fn measure(&mut self, pass: Pass) -> Result<Cost> {
        let time = timing::median(|calls| self.time(pass, calls))?;
        Ok(Cost { time, bytes: self.bytes(pass)? })
    }

    /// The time of so many calls in a row.
    pub fn time(&mut self, pass: Pass, calls: u32) -> Result<Duration> {
        let stream = self.stream;
        stream.time(|| {
            (0..calls).try_for_each(|_| match pass {
                Pass::Forward => {
                    let (attention, pass) = self.forward();
                    attention.run(stream, pass)
                }
                Pass::Backward => {
                    let (attention, pass) = self.backward();
                    attention.run(stream, pass)
                }
            })
        })
    }

    /// Of the last run of `pass`. The error is that of `out` or `dq`, over some queries of the last
    /// head.
    pub fn accuracy(&self, pass: Pass) -> Result<Accuracy> {
        let ([q, k, v, dout], variant) = (&self.head, self.options.variant);
        let [all, keys] = variant.sequences(self.shape).next_back().expect("there is a sequence");
        // The queries at the aligned end keep their diagonal without the others.
        let count = all.len().min(CHECKED_QUERIES);
        let first = if variant.flags.top_left { all.start } else { all.end - count };
        let queries = first..first + count;
        let (rows, keys) = (s![.., queries.clone(), .., ..], s![.., keys, .., ..]);
        let reference = Reference::new(q.slice(rows), k.slice(keys), v.slice(keys))?;
        let mask = variant.blocks.pattern(self.shape).map(|x| x.mask(&queries)).transpose()?;
        let mut reference = self.options.apply_to_reference(reference)?;
        if let Some(mask) = &mask {
            reference = reference.mask(mask.view())?;
        }
        let (result, exact) = match pass {
            Pass::Forward => (&self.out, reference.forward().out),
            Pass::Backward => (&self.gradients[0], reference.backward(dout.slice(rows))?.dq),
        };
        let last = Slice::from(-1..);
        let got = download_part(self.stream, result, &[last, queries.into(), last, (..).into()])?;
        let heads_differ = self.stream.device().id() != DeviceId::Cpu && !self.heads_agree(pass)?;
        Ok(Accuracy { heads_differ, ..Accuracy::of(got, &exact) })
    }

    /// Whether all heads of the last run's results are equal, as their inputs are. On a busy GPU,
    /// that exposes a race which the few blocks of a small call would miss.
    fn heads_agree(&self, pass: Pass) -> Result<bool> {
        fn agree<T: Element + PartialEq>(whole: ArrayD<T>) -> bool {
            let first = whole.slice(s![..1, .., ..1, ..]).into_dyn();
            let copies = first.broadcast(whole.shape()).expect("its other axes are 1");
            // By rows, since stepping through any number of axes is slow.
            Zip::from(copies.rows()).and(whole.rows()).all(|copy, row| copy == row)
        }
        let results = match pass {
            Pass::Forward => std::slice::from_ref(&self.out),
            Pass::Backward => &self.gradients,
        };
        results.iter().try_fold(true, |so_far, result| {
            Ok(so_far
                && match result.dtype() {
                    DType::F16 => agree::<f16>(result.to_array(self.stream)?),
                    DType::BF16 => agree::<bf16>(result.to_array(self.stream)?),
                    _ => agree::<f32>(result.to_array(self.stream)?),
                })
        })
    }

    fn bytes(&mut self, pass: Pass) -> Result<usize> {
        let size = |x: &Tensor| x.shape().iter().product::<usize>() * x.dtype().size();
        let ([q, k, v, dout], [dq, dk, dv]) = (&self.inputs, &self.gradients);
        let in_both = [q, k, v, &self.out]
            .into_iter()
            .chain(&self.state)
            .chain(&self.residual)
            .chain(self.options.tensors());
        let gradients = [dout, dq, dk, dv].into_iter().chain(&self.dbias).chain(&self.dsinks);
        let (in_both, gradients): (usize, usize) =
            (in_both.map(size).sum(), gradients.map(size).sum());
        let stream = self.stream;
        Ok(match pass {
            Pass::Forward => {
                let (attention, pass) = self.forward();
                in_both + attention.workspace_size(stream, &pass)?
            }
            Pass::Backward => {
                let (attention, pass) = self.backward();
                in_both + gradients + attention.workspace_size(stream, &pass)?
            }
        })
    }

    fn forward(&mut self) -> (Attention<'_>, Forward<'_>) {
        let [q, k, v, _] = &self.inputs;
        let pass = self.state.iter_mut().fold(Forward::new(&mut self.out), Forward::state);
        let pass = self.residual.iter_mut().fold(pass, Forward::residual);
        (self.options.apply(Attention::new(q, k, v)).backward_algorithm(self.algorithm), pass)
    }

    fn backward(&mut self) -> (Attention<'_>, Backward<'_>) {
        let ([q, k, v, dout], [dq, dk, dv]) = (&self.inputs, &mut self.gradients);
        let state = self.state.as_ref().expect("it is saved if the backward pass is timed");
        let saved = self.residual.iter().fold(Saved::new(&self.out, state, dout), Saved::residual);
        let pass = Backward::new(saved, dq, dk, dv);
        let pass = self.dbias.iter_mut().fold(pass, Backward::dbias);
        let pass = self.dsinks.iter_mut().fold(pass, Backward::dsinks);
        (self.options.apply(Attention::new(q, k, v)).backward_algorithm(self.algorithm), pass)
    }
}
