//! Results over parts of the keys merge into the whole, as accurately as one call.

mod common;

use std::ops::Range;

use flash_attn_hip::conformance::{
    Call, FLOAT_DTYPES, Inputs, Kind, Limits, Options, Random, Results, Shape, download, round,
    upload,
};
use flash_attn_hip::ndarray::{
    Array, Array4, ArrayRef, Axis, Dimension, Zip, arr1, concatenate, s,
};
use flash_attn_hip::{DType, Forward, KeyValuePhase, QueryPhase, Result, Saved, Stream, Tensor};

const QUERIES: usize = 70;
const KEYS: usize = 200;
const HEADS: usize = 2;
const HEAD_DIM: usize = 64;

/// A call over some of the keys of another.
struct Part {
    call: Call,
    /// Where its `k` and `v` lie in those of the whole.
    keys: Range<usize>,
}

struct Split<'a> {
    stream: &'a Stream,
    whole: &'a Call,
    parts: Vec<Part>,
}

impl Split<'_> {
    fn fp32(&self, shape: &[usize]) -> Result<Tensor> {
        upload(self.stream, DType::F32, &Array::from_elem(shape, f64::NAN))
    }

    fn fetch<D: Dimension>(&self, tensor: &Tensor) -> Result<Array<f64, D>> {
        Ok(download(self.stream, tensor)?.into_dimensionality().unwrap())
    }

    /// The logit of a score of 1.
    fn logit_scale(&self) -> f64 {
        let Options { softcap, alibi, bias, .. } = self.whole.options();
        let are_logits = softcap.is_some() || alibi.is_some() || bias.is_some();
        if are_logits { 1.0 } else { (HEAD_DIM as f64).sqrt().recip() }
    }

    /// The output and the state.
    fn forward(&self) -> Result<(Array4<f64>, Array4<f64>)> {
        let mut parts: Vec<(Array4<f64>, Array4<f64>)> = Vec::new();
        for Part { call, .. } in &self.parts {
            let mut out = self.fp32(call.inputs().dout.shape())?;
            let mut state = self.fp32(&[1, HEADS, QUERIES, 2])?;
            let pass = Forward::new(&mut out).state(&mut state);
            call.stage(self.stream)?.attention()?.run(self.stream, pass)?;
            parts.push((self.fetch(&out)?, self.fetch(&state)?));
        }
        let maximum = parts.iter().map(|(_, state)| column(state, 0));
        let maximum =
            maximum.reduce(|a, b| Zip::from(&a).and(&b).map_collect(|a, b| a.max(*b))).unwrap();
        // In a row without any score, the difference of the maxima is NaN.
        let factor = |state| ((column(state, 0) - &maximum) * self.logit_scale()).exp();
        let weight = |state| column(state, 1) * factor(state).mapv(|factor| factor.max(0.0));
        let sum = total(parts.iter().map(|(_, state)| weight(state)));
        let out = total(parts.iter().map(|(out, state)| out * weight(state)));
        let out = out / sum.mapv(|sum| if sum == 0.0 { 1.0 } else { sum });
        Ok((out, concatenate![Axis(3), maximum, sum].permuted_axes([0, 2, 1, 3])))
    }

    /// `dq`, and the row terms of all the keys.
    fn query_phase(&self, saved: &Saved) -> Result<(Array4<f64>, Array4<f64>)> {
        let like_q = self.whole.inputs().q.shape();
        let mut parts: Vec<[Array4<f64>; 3]> = Vec::new();
        for Part { call, .. } in &self.parts {
            let (mut dq, mut terms) = (self.fp32(like_q)?, self.fp32(&[1, HEADS, QUERIES, 4])?);
            let mut mean_key = Tensor::zeros(self.stream, DType::F32, like_q)?;
            let mut pass = QueryPhase::new(saved.clone(), &mut dq, &mut terms);
            if self.parts.len() > 1 {
                pass = pass.partial_keys(&mut mean_key);
            }
            call.stage(self.stream)?.attention()?.run(self.stream, pass)?;
            parts.push([self.fetch(&dq)?, self.fetch(&terms)?, self.fetch(&mean_key)?]);
        }
        let [dq, mut terms, mean_key] =
            [0, 1, 2].map(|i| total(parts.iter().map(|part| part[i].clone())));
        terms.slice_mut(s![.., .., .., ..;3]).assign(&parts[0][1].slice(s![.., .., .., ..;3]));
        Ok((dq - column(&terms, 2) * mean_key, terms))
    }

    /// Adds each part's share of `dk`, `dv`, `dbias` and `dsinks` to `sums`.
    fn key_value_phase(
        &self,
        [state, dout, terms]: [&Tensor; 3],
        sums: &mut Results,
    ) -> Result<()> {
        for Part { call, keys } in &self.parts {
            let (Inputs { k, v, .. }, Options { bias, sinks, .. }) =
                (call.inputs(), call.options());
            let (mut dk, mut dv) = (self.fp32(k.shape())?, self.fp32(v.shape())?);
            let mut dbias = bias.as_ref().map(|bias| self.fp32(bias.shape())).transpose()?;
            let mut dsinks = sinks.as_ref().map(|_| self.fp32(&[HEADS])).transpose()?;
            let mut pass = KeyValuePhase::new(state, dout, terms, &mut dk, &mut dv);
            if let Some(dbias) = &mut dbias {
                pass = pass.dbias(dbias);
            }
            if let Some(dsinks) = &mut dsinks {
                pass = pass.dsinks(dsinks);
            }
            call.stage(self.stream)?.attention()?.run(self.stream, pass)?;

            for (sum, part) in [(&mut sums.dk, dk), (&mut sums.dv, dv)] {
                let part: Array4<f64> = self.fetch(&part)?;
                sum.slice_mut(s![.., keys.clone(), .., ..]).scaled_add(1.0, &part);
            }
            if let Some((sum, part)) = sums.dbias.as_mut().zip(dbias) {
                let part: Array4<f64> = self.fetch(&part)?;
                sum.slice_mut(s![.., .., .., keys.clone()]).scaled_add(1.0, &part);
            }
            if let Some(dsinks) = dsinks {
                sums.dsinks = Some(self.fetch(&dsinks)?);
            }
        }
        Ok(())
    }

    /// Both passes, with the results rounded once.
    fn run(&self) -> Result<Results> {
        let (Inputs { dtype, k, v, dout, .. }, options) =
            (self.whole.inputs(), self.whole.options());
        let (out, state) = self.forward()?;
        let lse =
            state.index_axis(Axis(3), 1).ln() + &state.index_axis(Axis(3), 0) * self.logit_scale();

        let (saved_out, dout) =
            (upload(self.stream, *dtype, &out)?, upload(self.stream, *dtype, dout)?);
        let state = upload(self.stream, DType::F32, &state)?;
        let dlse =
            options.dlse.as_ref().map(|dlse| upload(self.stream, DType::F32, dlse)).transpose()?;
        let saved = dlse.iter().fold(Saved::new(&saved_out, &state, &dout), Saved::dlse);
        let (dq, terms) = self.query_phase(&saved)?;

        let (dk, dv, dbias) =
            (zeros_like(k), zeros_like(v), options.bias.as_deref().map(zeros_like));
        let mut results = Results { out, lse, dq, dk, dv, dbias, ..Results::default() };
        let terms = upload(self.stream, DType::F32, &terms)?;
        self.key_value_phase([&state, &dout, &terms], &mut results)?;
        let Results { out, dq, dk, dv, dbias, .. } = &mut results;
        for result in [out, dq, dk, dv].into_iter().chain(dbias) {
            result.mapv_inplace(|x| round(*dtype, x));
        }
        Ok(results)
    }
}

/// One per-query value, with the axes of `q`.
fn column(values: &Array4<f64>, index: usize) -> Array4<f64> {
    values.slice(s![.., .., .., index..=index]).permuted_axes([0, 2, 1, 3]).to_owned()
}

fn total(parts: impl Iterator<Item = Array4<f64>>) -> Array4<f64> {
    parts.reduce(|sum, part| sum + part).unwrap()
}

fn zeros_like<D: Dimension>(x: &ArrayRef<f64, D>) -> Array<f64, D> {
    Array::zeros(x.raw_dim())
}

fn shape() -> Shape {
    Shape::new(QUERIES, KEYS, HEAD_DIM).heads(HEADS, 1)
}

/// Holds the merged parts to the limits for random inputs, in spite of the offsets.
fn assert_merges(
    shape: Shape,
    value_dim: usize,
    options: &Options,
    split: impl Fn(&Call) -> Vec<Part>,
) {
    for (device, dtype) in common::devices().iter().flat_map(|d| FLOAT_DTYPES.map(|x| (d, x))) {
        let mut inputs = Inputs::with_value_dim(dtype, shape, value_dim, &mut Random::new(0));
        if dtype != DType::F32 {
            // The offsets punish a delta from the rounded output, and rows of dS that miss their
            // sum. With queries that sum to zero, they leave the scores near the sink and the cap.
            inputs.q -= &inputs.q.mean_axis(Axis(3)).unwrap().insert_axis(Axis(3));
            inputs.k += 32.0;
            inputs.v += 16.0;
        }
        let whole = &Call::new(shape, inputs).with(options.clone()).unwrap();
        let stream = &Stream::new(device).unwrap();
        let results = Split { stream, whole, parts: split(whole) }.run().unwrap();
        let verdict = Limits::new(Kind::Random).judge(whole, &results).unwrap();
        assert!(verdict.passed(), "{}: {verdict}", common::label(device));
    }
}

/// Three runs of keys, of which the second is empty and the last holds any causal diagonal.
fn runs_of_keys(whole: &Call, is_causal: bool, part_with_sinks: usize) -> Vec<Part> {
    let part = |(index, keys): (usize, Range<usize>)| {
        let (mut inputs, mut options) = (whole.inputs().clone(), whole.options().clone());
        for tensor in [&mut inputs.k, &mut inputs.v] {
            tensor.slice_axis_inplace(Axis(1), keys.clone().into());
        }
        options.bias = options.bias.map(|bias| bias.slice_move(s![.., .., .., keys.clone()]));
        options.sinks.take_if(|_| index != part_with_sinks);
        let shape = Shape { keys: keys.len(), causal: is_causal && keys.end == KEYS, ..shape() };
        Part { call: Call::new(shape, inputs).with(options).unwrap(), keys }
    };
    [0..37, 37..37, 37..KEYS].into_iter().enumerate().map(part).collect()
}

/// The options that shift the sum of a row of dS.
fn sinks_and_dlse() -> Options {
    let dlse =
        Random::new(1).normals((1, HEADS, QUERIES)) * arr1(&[1.0, 0.01]).insert_axis(Axis(1));
    Options { sinks: Some(arr1(&[4.0, -2.0])), dlse: Some(dlse), ..Options::default() }
}

fn every_option() -> Options {
    let random = &mut Random::new(2);
    Options {
        packed: Some([vec![0, 3, 3, 68], vec![0, 20, 30, KEYS as i32]]),
        used_keys: Some(vec![0, 10, 160]),
        window: [Some(120), Some(7)],
        softcap: Some(20.0),
        alibi: Some(arr1(&[0.02, 0.005]).into_dyn()),
        bias: Some(random.normals((1, HEADS, QUERIES, KEYS))),
        mask: Some(random.normals((1, 1, QUERIES, KEYS)).mapv(|x| u8::from(x < 1.0))),
        dropout: Some((0.2, 9)),
        ..sinks_and_dlse()
    }
}

#[test]
fn parts_of_the_keys_merge_without_losing_accuracy() {
    assert_merges(shape(), HEAD_DIM, &Options::default(), |whole| runs_of_keys(whole, false, 0));
}

#[test]
fn sinks_go_with_one_part_and_dlse_with_all() {
    for part_with_sinks in [1, 2] {
        let split = |whole: &Call| runs_of_keys(whole, true, part_with_sinks);
        assert_merges(shape().causal(), 60, &sinks_and_dlse(), split);
    }
}

#[test]
fn parts_merge_under_a_softcap_and_a_bias() {
    let Options { softcap, bias, .. } = every_option();
    let options = Options { softcap, bias, ..Options::default() };
    assert_merges(shape(), HEAD_DIM, &options, |whole| runs_of_keys(whole, false, 0));
}

/// Masks split the keys without moving them, which windows, ALiBi and dropout would notice.
#[test]
fn parts_merge_under_every_option() {
    assert_merges(shape(), HEAD_DIM, &every_option(), |whole| {
        let part = |hidden, has_sinks: bool| {
            let mut options = whole.options().clone();
            options.mask.as_mut().unwrap().slice_axis_mut(Axis(3), Range::into(hidden)).fill(0);
            options.sinks.take_if(|_| !has_sinks);
            Part { call: whole.clone().with(options).unwrap(), keys: 0..KEYS }
        };
        vec![part(0..90, true), part(90..KEYS, false)]
    });
}

#[test]
fn the_phases_run_apart_under_every_option() {
    let undivided = |whole: &Call| vec![Part { call: whole.clone(), keys: 0..KEYS }];
    assert_merges(shape(), HEAD_DIM, &every_option(), undivided);
}
