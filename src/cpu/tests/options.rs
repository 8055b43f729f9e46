//! The options of a call, as a `Problem` takes them and as the reference does.

use ndarray::{Array4, s};

use super::buffer::{Buffer, Layout, Values};
use crate::conformance::round;
use crate::cpu::write_dropout_mask;
use crate::problem::{Band, Dropout, Logits, Problem, Scale, Seed, Sequences, Side, Strided, Task};
use crate::reference::{Gradients, Output, Reference};
use crate::threads::CurrentPool;
use crate::{Alignment, DType, Result};

/// Tensors have the axes that a `Problem` gives them. Pairs are for the queries and the keys.
#[derive(Clone, Default)]
pub struct Options {
    pub window: [Option<usize>; 2],
    pub alignment: Alignment,
    pub starts: Option<[Vec<i32>; 2]>,
    pub used: [Option<Vec<i32>>; 2],
    pub softcap: Option<f32>,
    pub alibi_slopes: Option<Values>,
    /// In the dtype of the inputs.
    pub bias: Option<Values>,
    pub mask: Option<Values>,
    pub sinks: Option<Values>,
    pub dropout: Option<f32>,
    pub dlse: Option<Values>,
}

impl Options {
    pub fn label(&self) -> String {
        let Self { window, alignment, starts, used, softcap, dropout, .. } = self;
        let [alibi, bias, mask, sinks, dlse] =
            [&self.alibi_slopes, &self.bias, &self.mask, &self.sinks, &self.dlse]
                .map(|tensor| tensor.as_ref().map(Values::shape));
        format!(
            "window {window:?}, {alignment:?}, starts {starts:?}, used {used:?}, softcap \
             {softcap:?}, alibi {alibi:?}, bias {bias:?}, mask {mask:?}, sinks {sinks:?}, dropout \
             {dropout:?}, dlse {dlse:?}"
        )
    }

    /// A problem, and the memory of its options.
    pub fn problem(
        &self,
        [q, k, v]: [Strided; 3],
        scale: f32,
        task: Task,
        layout: Layout,
    ) -> (Problem, Vec<Buffer>) {
        let ([batch, queries, heads, head_dim], [_, keys, kv_heads, _]) = (q.shape, k.shape);
        let mut buffers = Vec::new();
        let mut hold = |dtype, values: Option<&Values>| {
            buffers.push(Buffer::holding(dtype, values?, layout));
            buffers.last().map(|buffer| buffer.tensor)
        };
        let column = |x: &Vec<i32>| Values::from_shape_fn((x.len(), 1, 1, 1), |at| x[at.0].into());
        let [query_side, key_side] = [(0, queries), (1, keys)].map(|(side, longest)| Side {
            starts: hold(DType::I32, self.starts.as_ref().map(|x| column(&x[side])).as_ref()),
            used: hold(DType::I32, self.used[side].as_ref().map(column).as_ref()),
            longest,
        });
        let [left, right] = self.window.map(|keys| keys.unwrap_or(Band::UNLIMITED));
        let problem = Problem {
            dtype: q.dtype,
            batch,
            queries,
            keys,
            heads,
            kv_heads,
            head_dim,
            value_dim: v.shape[3],
            sequences: Sequences { count: self.count(batch), queries: query_side, keys: key_side },
            band: Band { left, right, bottom_right: self.alignment == Alignment::BottomRight },
            scale: Scale::new(scale),
            logits: Logits {
                softcap: self.softcap,
                alibi_slopes: hold(DType::F32, self.alibi_slopes.as_ref()),
                bias: hold(q.dtype, self.bias.as_ref()),
                mask: hold(DType::U8, self.mask.as_ref()),
            },
            sinks: hold(DType::F32, self.sinks.as_ref()),
            dropout: self.dropout.map(dropout),
            q,
            k,
            v,
            descales: Default::default(),
            cache: None,
            task,
        };
        (problem, buffers)
    }

    /// Both passes of the reference, on `q`, `k`, `v` and `dout` as `dtype` holds them.
    pub fn exact(
        &self,
        dtype: DType,
        inputs: [&Values; 4],
        scale: f32,
    ) -> Result<(Output, Gradients)> {
        let [q, k, v, dout] = inputs.map(|x| x.mapv(|value| round(dtype, value)));
        let ((batch, queries, heads, _), keys) = (q.dim(), k.dim().1);
        let heads_first = |x: &Values| x.clone().permuted_axes([0, 2, 1, 3]);
        let rounded = |dtype, x: &Option<Values>| {
            x.as_ref().map(|x| heads_first(x).mapv(|value| round(dtype, value)))
        };
        let bytes = |x: &Values| -> Array4<u8> { heads_first(x).mapv(|value| value as u8) };
        let [slopes, sinks, dlse] =
            [&self.alibi_slopes, &self.sinks, &self.dlse].map(|x| rounded(DType::F32, x));
        let (bias, mask) = (rounded(dtype, &self.bias), self.mask.as_ref().map(bytes));
        let shape = [self.count(batch), queries, heads, keys];
        let kept = self.dropout.map(|p| (p, bytes(&dropout_mask(p, shape, Layout::Dense))));

        let [left, right] = self.window;
        let mut it = Reference::new(q.view(), k.view(), v.view())?;
        it = it.scale(scale.into()).window(left, right).alignment(self.alignment);
        if let Some([queries, keys]) = &self.starts {
            it = it.packed(queries, keys)?;
        }
        if let Some(used) = &self.used[0] {
            it = it.used_queries(used)?;
        }
        if let Some(used) = &self.used[1] {
            it = it.used_keys(used)?;
        }
        if let Some(cap) = self.softcap {
            it = it.softcap(cap.into())?;
        }
        if let Some(slopes) = &slopes {
            it = it.alibi(slopes.slice(s![.., .., 0, 0]))?;
        }
        if let Some(bias) = &bias {
            it = it.bias(bias.view())?;
        }
        if let Some(mask) = &mask {
            it = it.mask(mask.view())?;
        }
        if let Some(sinks) = &sinks {
            it = it.sinks(sinks.slice(s![0, .., 0, 0]))?;
        }
        if let Some((probability, kept)) = &kept {
            it = it.dropout((*probability).into(), kept.view())?;
        }
        if let Some(dlse) = &dlse {
            it = it.dlse(dlse.slice(s![.., .., .., 0]))?;
        }
        Ok((it.forward(), it.backward(dout.view())?))
    }

    fn count(&self, batch: usize) -> usize {
        self.starts.as_ref().map_or(batch, |[queries, _]| queries.len() - 1)
    }
}

pub const SEED: u64 = 0xfedc_ba98_7654_3210;

pub fn dropout_mask(probability: f32, shape: [usize; 4], layout: Layout) -> Values {
    let mask = Buffer::new(DType::U8, shape, layout);
    // SAFETY: the buffer has the shape stated.
    unsafe { write_dropout_mask(&CurrentPool, dropout(probability), &mask.tensor, None) };
    mask.values()
}

fn dropout(probability: f32) -> Dropout {
    let threshold = (probability * 65_536.0).round() as u32;
    Dropout { threshold, keep_probability: 1.0 - probability, seed: Seed::Value(SEED) }
}
