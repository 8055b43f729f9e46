//! Random inputs with the options that change the logits, the weights or the values.

use ndarray::{Axis, arr1, arr2, s};

use super::{normals, random_mask};
use crate::conformance::Placement::{Padded, Transposed};
use crate::conformance::{Case, FLOAT_DTYPES, Options, Shape};

pub(super) fn cases() -> Vec<Case> {
    let shape = Shape::new(70, 100, 64);
    let batched = Shape::new(130, 130, 32).batch(2).heads(2, 1);
    let cases = [
        Case::new("narrow-values", "the head dim of k used for v", Shape::new(40, 70, 192).causal())
            .value_dim(128),
        Case::new("wide-values", "a kernel chosen by the head dim of k", Shape::new(110, 110, 40))
            .value_dim(72),
        Case::new(
            "sinks",
            "a sink that is scaled, counted twice, or lost in a row without keys",
            Shape::new(100, 70, 64).heads(3, 1).causal(),
        )
        .options(|o| o.sinks = Some(arr1(&[3.0, f64::NEG_INFINITY, -1.0]))),
        Case::new("lse-gradient", "a gradient of the LSE that is lost", shape.heads(2, 1).causal())
            .options(|o| o.dlse = Some(normals((1, 2, 70)) * 4.0)),
        Case::new("softcap", "a softcap, or its slope, that is ignored", shape.causal())
            .options(|o| o.softcap = Some(1.5)),
        Case::new("wide-softcap", "a tanh that is imprecise near zero", shape)
            .options(|o| o.softcap = Some(1e5)),
        Case::new(
            "alibi",
            "a slope of the wrong head, or a distance from the wrong diagonal",
            Shape { keys: 150, ..batched },
        )
        .options(|o| o.alibi = Some(arr2(&[[0.25, 0.03], [0.0, 0.1]]).into_dyn())),
        Case::new("bias", "a bias that is scaled, or a fault in its gradient", shape.causal())
            .options(|o| o.bias = Some(normals((1, 1, 70, 100)))),
        Case::new(
            "shared-bias",
            "a gradient that is not summed over sequences and heads, or an assumption about strides",
            batched,
        )
        .options(|o| {
            o.bias = Some(normals((1, 1, 130, 130)));
            (o.bias_is_fp32, o.placement) = (true, Transposed);
        }),
        Case::new("key-bias", "a gradient that is not summed over queries", batched.causal())
            .options(|o| o.bias = Some(normals((2, 1, 1, 130)))),
        Case::new("infinite-bias", "a NaN where a bias of -inf hides a tile or a row", shape)
            .options(|o| {
                let bias = o.bias.insert(normals((1, 1, 70, 100)));
                bias.slice_mut(s![.., .., ..;3, ..64]).fill(f64::NEG_INFINITY);
                bias.index_axis_mut(Axis(2), 37).fill(f64::NEG_INFINITY);
            }),
        Case::new("mask", "a misread mask, or a row that it leaves empty", batched).options(|o| {
            o.mask.insert(random_mask([1, 2, 130, 130])).index_axis_mut(Axis(2), 70).fill(0);
            o.placement = Padded;
        }),
        Case::new("dropout", "a mask that differs between passes or devices", batched.causal())
            .options(|o| o.dropout = Some((0.3, 0x0123_4567_89ab_cdef))),
        // Each of these reaches the general kernels of another size of head.
        Case::new(
            "everything-packed",
            "options that work only apart",
            Shape::new(140, 150, 128).heads(2, 1),
        )
        .options(|o| {
            o.pack(&[(45, 70), (0, 5), (80, 66), (6, 3)]);
            o.used_keys = Some(vec![67, 5, 66, 2]);
            everything(o, [4, 2, 80, 70], [1, 2, 140]);
        }),
        Case::new(
            "everything-padded",
            "options that work only apart, in wide heads",
            Shape::new(40, 70, 192).batch(2).heads(2, 2).causal(),
        )
        .value_dim(128)
        .options(|o| {
            (o.used_queries, o.used_keys) = (Some(vec![40, 35]), Some(vec![51, 70]));
            everything(o, [1, 2, 40, 70], [2, 2, 40]);
        }),
    ];
    cases.map(|case| case.dtypes(&FLOAT_DTYPES)).into()
}

/// Sets every other option, for two heads.
pub(super) fn everything(o: &mut Options, bias_shape: [usize; 4], lse_shape: [usize; 3]) {
    let [_, _, queries, keys] = bias_shape;
    o.window = [Some(50), Some(9)];
    o.softcap = Some(4.0);
    o.alibi = Some(arr1(&[0.06, 0.01]).into_dyn());
    o.bias = Some(normals(bias_shape));
    o.mask = Some(random_mask([1, 1, queries, keys]));
    o.sinks = Some(arr1(&[0.5, 2.0]));
    (o.dropout, o.seed_is_in_tensor) = (Some((0.1, u64::MAX)), true);
    o.dlse = Some(normals(lse_shape));
}
