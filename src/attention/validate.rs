//! Turns tensors and options into a [`Problem`], or into an error that names the argument.

use super::algorithm::check_algorithm;
use super::cache_checks::Keys;
use super::checker::{Checker, Expected};
use super::operands::{Operands, check_limits};
use super::{Attention, Pass};
use crate::device::float_mode;
use crate::problem::Problem;
use crate::{Error, Result, Stream, TensorView, TensorViewMut, Workload};

/// A call that has passed every check.
pub(super) struct Checked<'a> {
    pub problem: Problem<'a>,
    pub operands: Operands<'a>,
}

impl Attention<'_> {
    pub(super) fn check<'c>(
        &'c self,
        stream: &'c Stream,
        pass: &'c impl Pass,
    ) -> Result<Checked<'c>> {
        // The checks compute the default scale and that of dropout.
        float_mode::by_default(|| self.check_all(stream, pass))
    }

    fn check_all<'c>(&'c self, stream: &'c Stream, pass: &'c impl Pass) -> Result<Checked<'c>> {
        let mut checker = self.check_inputs(stream, pass.caches().is_some())?;
        let [batch, queries, heads, head_dim] = checker.query_shape;
        let options = &self.options;
        options.check_inference(checker.dtype.is_fp8(), pass.is_forward())?;
        let logits = options.check_logits(&mut checker)?;
        let block_lists =
            options.block_lists.as_ref().map(|x| x.check(&mut checker)).transpose()?;
        let (lists, is_cached) = (block_lists.as_ref(), options.cache.is_some());
        let sequences = options.sequences.check(&mut checker, &logits, lists, is_cached)?;
        let q = checker.read("q", &self.q, Expected::ExactlyLikeQ)?;
        let Keys { k, v, count: keys, cache } = self.check_keys(&mut checker, pass.caches())?;
        let problem = Problem {
            dtype: checker.dtype,
            batch,
            queries,
            keys,
            heads,
            kv_heads: checker.key_shape[2],
            head_dim,
            value_dim: checker.out_shape[3],
            sequences,
            band: options.band(),
            block_lists,
            scale: options.check_scale(head_dim)?,
            logits,
            sinks: checker.read_if("sinks", &options.sinks, Expected::Sinks)?,
            dropout: options.check_dropout(&mut checker)?,
            q,
            k,
            v,
            descales: options.descales.check(&mut checker, k.dtype)?,
            cache,
            task: pass.check(&mut checker)?,
            outline: self.outline(&checker),
        };
        check_algorithm(stream.device(), &problem.outline, &problem.task)?;
        if let Some((layout, cache)) = options.cache.as_ref().zip(cache) {
            layout.check_indices(stream.device().id(), &problem, &cache)?;
        }
        Ok(Checked { problem, operands: checker.operands })
    }

    fn check_keys<'c>(
        &'c self,
        checker: &mut Checker<'c>,
        caches: Option<&'c [TensorViewMut; 2]>,
    ) -> Result<Keys<'c>> {
        let options = &self.options;
        if let Some(layout) = &options.cache {
            let cu_seqlens_k = options.sequences.check_for_cache(checker)?;
            return layout.check(checker, [&self.k, &self.v], caches, cu_seqlens_k, options.band());
        }
        if caches.is_some() {
            let fix = "call `Attention::cached`, with the lengths to append after";
            return Err(Error::invalid("k_cache", "it has no layout", fix));
        }
        Ok(Keys {
            k: checker.read("k", &self.k, Expected::ExactlyLikeK)?,
            v: checker.read("v", &self.v, Expected::ExactlyLikeV)?,
            count: checker.key_shape[1],
            cache: None,
        })
    }

    /// Checks the sizes that all other tensors are measured against.
    pub(super) fn check_inputs<'c>(
        &'c self,
        stream: &'c Stream,
        appends: bool,
    ) -> Result<Checker<'c>> {
        self.options.check_latent(appends)?;
        let is_cached = self.options.cache.is_some();
        let [k, v] = if is_cached && !appends { ["k_cache", "v_cache"] } else { ["k", "v"] };
        let query_shape @ [batch, queries, heads, head_dim] = input_shape("q", &self.q)?;
        let [_, keys, kv_heads, _] = input_shape(k, &self.k)?;
        let latent_value_dim = self.options.latent_value_dim;
        let value_dim = latent_value_dim.unwrap_or(input_shape(v, &self.v)?[3]);
        if !heads.is_multiple_of(kv_heads) {
            let reason = format!("its {kv_heads} heads do not divide the {heads} heads of q");
            let fix = "give each key head the same number of query heads, and check that the axes \
                       are (batch, seq, heads, dim)";
            return Err(Error::invalid(k, reason, fix));
        }
        let dtype = self.q.dtype;
        let workload = Workload::new(dtype, head_dim).value_dim(value_dim);
        let workload = self.options.block_lists.iter().fold(workload, |x, _| x.block_sparse());
        // A cache to append to is asked about later.
        let cache = is_cached.then_some(if appends { dtype } else { self.k.dtype });
        let over = if latent_value_dim.is_some() { Workload::latent } else { Workload::cached };
        stream.device().supports(cache.map_or(workload, |cache| over(workload, cache)))?;
        let packed = self.options.sequences.count_packed(batch)?;
        Ok(Checker {
            operands: Operands::new(stream),
            dtype,
            query_shape,
            key_shape: [batch, keys, kv_heads, head_dim],
            out_shape: [batch, queries, heads, value_dim],
            score_shape: [packed.unwrap_or(batch), heads, queries, keys],
            is_packed: packed.is_some(),
            bias_shape: self.options.bias.as_ref().map(TensorView::shape),
            has_sinks: self.options.sinks.is_some(),
            is_latent: latent_value_dim.is_some(),
        })
    }
}

pub(super) fn check_workspace(TensorViewMut(view): &TensorViewMut, needed: usize) -> Result<()> {
    if !view.layout.is_dense() {
        let reason = format!("it is not one block of memory ({view:?})");
        return Err(Error::invalid("workspace", reason, "pass a contiguous tensor"));
    }
    let bytes = view.layout.len() * view.dtype.size();
    if bytes < needed {
        let reason = format!("it has {bytes} bytes and the call needs {needed}");
        return Err(Error::invalid(
            "workspace",
            reason,
            "size it with `Attention::workspace_size`",
        ));
    }
    Ok(())
}

fn input_shape(name: &'static str, view: &TensorView) -> Result<[usize; 4]> {
    check_limits(name, view.shape())?;
    let refuse = |fix| Err(Error::invalid(name, format!("its shape is {:?}", view.shape()), fix));
    match *view.shape() {
        [_, _, 0, _] => refuse("give it at least one head"),
        [batch, seq, heads, dim] => Ok([batch, seq, heads, dim]),
        _ => refuse("give it the four axes (batch, seq, heads, dim)"),
    }
}
