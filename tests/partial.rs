//! Results over parts of the keys merge into the whole, as accurately as one call.

mod common;

use std::ops::Range;

use flash_attn_hip::conformance::{Random, download, round, upload};
use flash_attn_hip::ndarray::{Array4, Axis, Zip, concatenate, s};
use flash_attn_hip::reference::Reference;
use flash_attn_hip::{Attention, DType, Forward, KeyValuePhase, QueryPhase, Saved, Stream, Tensor};

const QUERIES: [usize; 4] = [1, 70, 2, 64];
const KEYS: [usize; 4] = [1, 200, 1, 64];
const PARTS: [Range<usize>; 3] = [0..37, 37..37, 37..200];
const SCALE: f64 = 0.125;

struct Split<'a> {
    stream: &'a Stream,
    q: Tensor,
    k: Tensor,
    v: Tensor,
}

impl Split<'_> {
    fn part(&self, keys: Range<usize>) -> Attention<'_> {
        let [k, v] = [&self.k, &self.v].map(|x| x.view().narrow(1, keys.clone()).unwrap());
        Attention::new(&self.q, k, v)
    }

    fn fp32(&self, shape: [usize; 4]) -> Tensor {
        Tensor::zeros(self.stream, DType::F32, &shape).unwrap()
    }

    fn fetch(&self, tensor: &Tensor) -> Array4<f64> {
        download(self.stream, tensor).unwrap().into_dimensionality().unwrap()
    }

    /// The output and the state.
    fn forward(&self) -> (Array4<f64>, Array4<f64>) {
        let parts = PARTS.map(|keys| {
            let (mut out, mut state) = (self.fp32(QUERIES), self.fp32([1, 2, 70, 2]));
            self.part(keys).run(self.stream, Forward::new(&mut out).state(&mut state)).unwrap();
            (self.fetch(&out), self.fetch(&state))
        });
        let maximum = parts.iter().map(|(_, state)| column(state, 0));
        let maximum =
            maximum.reduce(|a, b| Zip::from(&a).and(&b).map_collect(|a, b| a.max(*b))).unwrap();
        let weight = |state| column(state, 1) * ((column(state, 0) - &maximum) * SCALE).exp();
        let sum = total(parts.iter().map(|(_, state)| weight(state)));
        let out = total(parts.iter().map(|(out, state)| out * weight(state) / &sum));
        (out, concatenate![Axis(3), maximum, sum].permuted_axes([0, 2, 1, 3]))
    }

    fn backward(&self, out: &Tensor, state: &Tensor, dout: &Tensor) -> [Array4<f64>; 3] {
        let parts = PARTS.map(|keys| {
            let [mut dq, mut terms, mut mean_key] =
                [QUERIES, [1, 2, 70, 4], QUERIES].map(|s| self.fp32(s));
            let pass = QueryPhase::new(Saved::new(out, state, dout), &mut dq, &mut terms);
            self.part(keys).run(self.stream, pass.partial_keys(&mut mean_key)).unwrap();
            [dq, terms, mean_key].map(|x| self.fetch(&x))
        });
        let [dq, mut terms, mean_key] =
            [0, 1, 2].map(|i| total(parts.iter().map(|part| part[i].clone())));
        let dq = dq - column(&terms, 2) * mean_key;
        terms.slice_mut(s![.., .., .., ..;3]).assign(&parts[0][1].slice(s![.., .., .., ..;3]));
        let terms = upload(self.stream, DType::F32, &terms).unwrap();

        let (mut dk, mut dv) = (self.fp32(KEYS), self.fp32(KEYS));
        for keys in PARTS {
            let [dk, dv] =
                [&mut dk, &mut dv].map(|x| x.view_mut().narrow(1, keys.clone()).unwrap());
            self.part(keys)
                .run(self.stream, KeyValuePhase::new(state, dout, &terms, dk, dv))
                .unwrap();
        }
        [dq, self.fetch(&dk), self.fetch(&dv)]
    }
}

/// One per-query value, with the axes of `q`.
fn column(values: &Array4<f64>, index: usize) -> Array4<f64> {
    values.slice(s![.., .., .., index..=index]).permuted_axes([0, 2, 1, 3]).to_owned()
}

fn total(parts: impl Iterator<Item = Array4<f64>>) -> Array4<f64> {
    parts.reduce(|sum, part| sum + part).unwrap()
}

#[test]
fn parts_of_the_keys_merge_without_losing_accuracy() {
    for (device, dtype) in
        common::devices().iter().flat_map(|d| [(d, DType::F16), (d, DType::BF16)])
    {
        let mut random = Random::new(0);
        // The offsets punish a delta from the rounded output, and rows of dS that miss zero.
        let [q, k, v, dout] = [(QUERIES, 0.0), (KEYS, 32.0), (KEYS, 16.0), (QUERIES, 0.0)]
            .map(|(shape, offset)| random.normals(shape).mapv(|x| round(dtype, x + offset)));
        let reference = Reference::new(q.view(), k.view(), v.view()).unwrap();
        let exact = reference.backward(dout.view()).unwrap();

        let stream = &Stream::new(device).unwrap();
        let [on_q, on_k, on_v, dout] =
            [&q, &k, &v, &dout].map(|x| upload(stream, dtype, x).unwrap());
        let split = Split { stream, q: on_q, k: on_k, v: on_v };
        let (out, state) = split.forward();
        let state = upload(stream, DType::F32, &state).unwrap();
        let [dq, dk, dv] = split.backward(&upload(stream, dtype, &out).unwrap(), &state, &dout);

        for (name, got, exact) in [
            ("out", out, reference.forward().out),
            ("dq", dq, exact.dq),
            ("dk", dk, exact.dk),
            ("dv", dv, exact.dv),
        ] {
            let error =
                |x: &Array4<f64>| (x.mapv(|x| round(dtype, x)) - &exact).pow2().sum().sqrt();
            let floors = error(&got) / error(&exact);
            assert!(
                floors < 2.0,
                "{name} in {dtype} on {}: {floors} floors",
                common::label(device)
            );
        }
    }
}
