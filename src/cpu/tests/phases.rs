//! The backward pass as its two phases.

use ndarray::{Array4, ArrayD, ArrayView1, Axis, Dimension, arr1, concatenate, s};

use super::plain::ragged;
use super::variants::{everything, normals};
use super::{
    HALVES, assert_pass, assert_same_bits, call, calls, run, run_each, sets_for, strictly,
};
use crate::conformance::{Call, Kind, Options, Results, Shape, download, upload};
use crate::problem::{row_terms, state};
use crate::{DType, KeyValuePhase, QueryPhase, Result, Saved, Stream, Tensor};

#[test]
fn they_give_the_bits_of_the_whole_pass() {
    for call in calls(ragged()) {
        let in_phases = call.clone().in_phases();
        assert_same_bits(&call, &in_phases, 1);
        let largest = |row: ArrayView1<f64>| row.fold(0.0, |a, x| x.abs().max(a));
        let bounds = call.inputs().dout.map_axis(Axis(3), largest).permuted_axes([0, 2, 1]);
        for terms in run_each(&in_phases).into_iter().map(|got| got.row_terms.unwrap()) {
            assert_eq!(terms.index_axis(Axis(3), row_terms::DOUT_BOUND), bounds);
        }
    }
}

#[test]
fn they_do_with_all_options_too() {
    for call in everything(|_, _| {}).map(Call::with_fp32_results) {
        let in_phases = call.clone().in_phases();
        assert_same_bits(&call, &in_phases, 1);
        for got in run_each(&in_phases) {
            let terms = got.row_terms.unwrap();
            for unused in [0, 181, 192] {
                assert!(terms.index_axis(Axis(2), unused).iter().all(|&x| x == 0.0));
                let saved = got.state.slice(s![0, 0, unused, ..]);
                assert_eq!([saved[state::MAXIMUM], saved[state::SUM]], [f64::NEG_INFINITY, 0.0]);
            }
        }
    }
}

#[test]
fn over_parts_of_the_keys_they_add_up() {
    let with_options = Options {
        softcap: Some(8.0),
        bias: Some(normals([1, 1, 70, 150])),
        sinks: Some(arr1(&[8.0])),
        dlse: Some(normals([1, 1, 70])),
        ..Options::default()
    };
    for options in [Options::default(), with_options] {
        for dtype in HALVES {
            let whole = call(dtype, Shape::new(70, 150, 64), |inputs, own| {
                inputs.k += 4.0;
                inputs.v += 4.0;
                *own = options.clone();
            });
            let on_each = sets_for(&whole).map(|set| {
                let stream = Stream::new(&set.device(1)).unwrap();
                backward_in_two_parts(&stream, &whole, run(&whole, set, 1)).unwrap()
            });
            assert_pass(&strictly(Kind::Random), &whole, &on_each.collect::<Vec<_>>());
        }
    }
}

/// `forward` with its gradients replaced by those that come from two parts of the keys.
fn backward_in_two_parts(stream: &Stream, whole: &Call, forward: Results) -> Result<Results> {
    let (inputs, options) = (whole.inputs(), whole.options());
    let parts = [0..41, 41..150].map(|keys| {
        call(inputs.dtype, Shape::new(70, keys.len(), 64), |own, own_options| {
            let part = |x: &Array4<f64>| x.slice(s![.., keys.clone(), .., ..]).to_owned();
            (own.q, own.k, own.v) = (inputs.q.clone(), part(&inputs.k), part(&inputs.v));
            *own_options = options.clone();
            own_options.sinks.take_if(|_| keys.start > 0);
            own_options.bias = (options.bias.clone()).map(|x| x.slice_move(s![.., .., .., keys]));
        })
    });
    let out = upload(stream, inputs.dtype, &forward.out)?;
    let dout = upload(stream, inputs.dtype, &inputs.dout)?;
    let state = upload(stream, DType::F32, &forward.state)?;
    let dlse = options.dlse.as_ref().map(|x| upload(stream, DType::F32, x)).transpose()?;
    let zeros = |shape: &[usize]| Tensor::zeros(stream, DType::F32, shape).unwrap();
    let values = |tensor: &Tensor| fixed(download(stream, tensor).unwrap());

    let query_phase = |part: &Call| -> Result<[Array4<f64>; 3]> {
        let mut results = [inputs.q.shape(), &[1, 1, 70, 4], inputs.q.shape()].map(zeros);
        let [dq, terms, mean_key] = &mut results;
        let saved = dlse.iter().fold(Saved::new(&out, &state, &dout), Saved::dlse);
        let phase = QueryPhase::new(saved, dq, terms).partial_keys(mean_key);
        part.stage(stream)?.attention()?.run(stream, phase)?;
        Ok(results.each_ref().map(values))
    };
    let [first, second] = [query_phase(&parts[0])?, query_phase(&parts[1])?];
    let [dq, sums, mean_key] = [0, 1, 2].map(|i| &first[i] + &second[i]);
    let term = |index: usize| s![.., .., .., index..=index];
    let dq = dq - mean_key * sums.slice(term(row_terms::DQ_CORRECTION)).permuted_axes([0, 2, 1, 3]);

    let [_, mut terms, _] = first;
    let correction = term(row_terms::DELTA_CORRECTION);
    terms.slice_mut(correction).assign(&sums.slice(correction));
    let terms = upload(stream, DType::F32, &terms)?;
    let key_value_phase = |part: &Call| -> Result<Results> {
        let [mut dk, mut dv] = [part.inputs().k.shape(); 2].map(zeros);
        let mut dbias = part.options().bias.as_ref().map(|x| zeros(x.shape()));
        let mut dsinks = part.options().sinks.as_ref().map(|x| zeros(x.shape()));
        let phase = KeyValuePhase::new(&state, &dout, &terms, &mut dk, &mut dv);
        let phase = dbias.iter_mut().fold(phase, KeyValuePhase::dbias);
        let phase = dsinks.iter_mut().fold(phase, KeyValuePhase::dsinks);
        part.stage(stream)?.attention()?.run(stream, phase)?;
        let dsinks = dsinks.map(|x| download(stream, &x).map(fixed)).transpose()?;
        let (dk, dv, dbias) = (values(&dk), values(&dv), dbias.as_ref().map(values));
        Ok(Results { dk, dv, dbias, dsinks, ..Results::default() })
    };
    let [first, second] = [key_value_phase(&parts[0])?, key_value_phase(&parts[1])?];
    Ok(Results {
        dq,
        dk: concatenate![Axis(1), first.dk, second.dk],
        dv: concatenate![Axis(1), first.dv, second.dv],
        dbias: first.dbias.zip(second.dbias).map(|(a, b)| concatenate![Axis(3), a, b]),
        dsinks: first.dsinks,
        ..forward
    })
}

fn fixed<D: Dimension>(values: ArrayD<f64>) -> ndarray::Array<f64, D> {
    values.into_dimensionality().unwrap()
}
