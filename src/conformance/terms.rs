//! The sum of the absolute terms of each element of the results.
//!
//! Rounding errors grow with that sum, however much of it cancels, so it bounds the error where
//! the size of the result does not. Where it is zero, so is the result, exactly.

use ndarray::{Array1, Array2, ArrayView2, Axis, Zip};

use super::precision::epsilon;
use super::weights::Weights;
use super::{Call, Inputs, Results};
use crate::reference::{Head, Softmax};
use crate::{DType, Result};

/// Kernels scale a weight of 1 to at least 2^13, and gfx90a takes what is under 2^-14 for zero.
const LEAST_FP16_WEIGHT: f64 = 1.0 / (1 << 27) as f64;

/// The absolute terms of a call, and the weights of each of its heads.
pub(super) struct Terms {
    pub sums: Results,
    pub heads: Vec<HeadWeights>,
}

pub(super) struct HeadWeights {
    pub head: Head,
    /// Those of `out` and `dv`.
    pub p: Weights,
    /// Those of `dq` and `dk`.
    pub ds: Weights,
}

/// `tolerance` is the error that an element may have, as a share of its terms. `fp32_share` is the
/// weight of terms that every backend sums in fp32: the tolerance of fp32 over this one.
pub(super) fn absolute_terms(call: &Call, tolerance: f64, fp32_share: f64) -> Result<Terms> {
    let Inputs { dtype, q, k, v, dout } = &call.inputs;
    let (reference, scale) = (call.reference()?, call.exact_scale().abs());
    let mut sums = Results::of(reference.empty_output(), reference.zero_gradients());
    let mut heads = Vec::new();
    // A weight that is subnormal in fp32 may be flushed, and so may each such term of a product.
    let least_term = f64::from(f32::MIN_POSITIVE) / epsilon(*dtype);
    let with_flushes = |sums: Array2<f64>, terms: usize| {
        sums.mapv_into(|sum| if sum == 0.0 { 0.0 } else { sum + terms as f64 * least_term })
    };
    let product = |a: ArrayView2<f64>, b: &Array2<f64>| with_flushes(a.dot(b), b.nrows());

    for head in reference.heads() {
        let (own, shared) = (head.query_rows(), head.key_rows());
        let (q, k, v, dout) = (q.slice(own), k.slice(shared), v.slice(shared), dout.slice(own));
        let Softmax { weights: p, sink_weights, dropout, slopes, .. } = reference.softmax(&head);
        let row_means = |x: &Array2<f64>| (&p * x).sum_axis(Axis(1));
        let signed_dp = dout.dot(&v.t()) * &dropout;
        let signed_delta = row_means(&signed_dp) - reference.dlse_of(&head);
        let signed_ds = (&signed_dp - column(signed_delta)) * &p * &slopes;
        let [p_weights, ds_weights] = [&p * &dropout, signed_ds].each_ref().map(Weights::of);
        let [q, k, v, dout] = [q, k, v, dout].map(|x| x.abs());
        let dlse = reference.dlse_of(&head).abs();

        let dp_in_fp32 = dout.dot(&v.t()) * &dropout * fp32_share;
        if let Some(dsinks) = &mut sums.dsinks {
            let delta = row_means(&signed_dp).abs() + row_means(&dp_in_fp32) + &dlse;
            dsinks[head.index] += sink_weights.dot(&delta);
        }
        let dp = signed_dp.abs() + &dp_in_fp32;
        let delta = row_means(&dp);
        // The estimate of delta comes from the output, which has been rounded.
        let estimate_error = row_means(&dp_in_fp32) * (epsilon(*dtype) / fp32_share);
        let addends = Zip::indexed(&p).map_collect(|score, &p| {
            if p == 0.0 { 0.0 } else { reference.addend(&head, score).abs() }
        });
        let sink = call.options.sinks.as_ref().map_or(0.0, |sinks| sinks[head.index].abs());
        let sink = sink_weights.mapv(|weight| if weight == 0.0 { 0.0 } else { weight * sink });
        let logit = (p.dot(&k) * &q).sum_axis(Axis(1)) * scale + row_means(&addends) + sink;
        sums.lse.slice_mut(head.per_query()).assign(&(logit + 1.0));

        let (p, slopes) = (with_flushes(p, 1), with_flushes(slopes.abs(), 1));
        let capped_p = &p * &slopes;
        let correction = correction_terms(&capped_p, &(sink_weights * scale), &dp);
        let dq_delta = Zip::from(&delta).and(&correction).map_collect(|&a, &b| a.max(b));
        let corrected_ds = (&dp + column(dq_delta + estimate_error + &dlse)) * capped_p;
        let dlogits = (dp + column(delta + dlse)) * &p;
        let may_vanish = |p| *dtype == DType::F16 && p < LEAST_FP16_WEIGHT;
        let p = p.mapv_into(|p| if may_vanish(p) { p / tolerance } else { p });
        let (ds, p) = (&dlogits * slopes, p * dropout);
        sums.out.slice_mut(own).assign(&product(p.view(), &v));
        sums.dq.slice_mut(own).assign(&product(corrected_ds.view(), &k));
        sums.dk.slice_mut(shared).scaled_add(1.0, &product(ds.t(), &q));
        sums.dv.slice_mut(shared).scaled_add(1.0, &product(p.t(), &dout));
        if let Some(dbias) = &mut sums.dbias {
            head.add_to(dbias, &dlogits);
        }
        heads.push(HeadWeights { head, p: p_weights, ds: ds_weights });
    }
    Ok(Terms { sums, heads })
}

/// The correction of `dq` spreads the rounding of a row of dS over its keys, in proportion to P
/// times the softcap's slope. So each key also has the mean of dP under those weights among its
/// terms. Without a softcap that is delta again.
fn correction_terms(
    capped_p: &Array2<f64>,
    sink_weights: &Array1<f64>,
    dp: &Array2<f64>,
) -> Array1<f64> {
    let mass = capped_p.sum_axis(Axis(1)) + sink_weights;
    (capped_p * dp).sum_axis(Axis(1)) / mass.mapv(|mass| mass.max(f64::MIN_POSITIVE))
}

fn column(values: Array1<f64>) -> Array2<f64> {
    values.insert_axis(Axis(1))
}
