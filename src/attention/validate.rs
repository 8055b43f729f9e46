//! Turns tensors and options into a [`Problem`], or into an error that names the argument.

use smallvec::{SmallVec, smallvec};

use super::{Attention, Pass};
use crate::gpu::{Access, Use};
use crate::problem::{MAX_SEQUENCE, Problem, Scale, Strided};
use crate::{DType, Error, Result, Stream, TensorView, TensorViewMut, Workload};

/// Scales outside these magnitudes would lose bits or overflow on their way to `exp2`.
const SCALE_MAGNITUDES: std::ops::RangeInclusive<f32> = 1e-30..=1e30;

pub(super) type Uses<'a> = SmallVec<[Use<'a>; 10]>;

/// A problem, for as long as its tensors are borrowed.
pub(super) struct Checked<'a> {
    pub problem: Problem,
    pub uses: Uses<'a>,
}

/// The shape and dtype that a tensor must have.
#[derive(Clone, Copy)]
pub(super) enum Expected {
    /// The shape of `q`, in its dtype or fp32.
    LikeQ,
    /// The shape and the dtype of `q`.
    ExactlyLikeQ,
    /// The shape of `q`, in fp32.
    LikeQInF32,
    /// The shape of `k`, in its dtype or fp32.
    LikeK,
    /// The shape and the dtype of `k`.
    ExactlyLikeK,
    /// `(batch, heads, queries)` in fp32.
    OnePerQuery,
    /// `(batch, heads, queries, n)` in fp32.
    PerQuery(usize),
}

/// Checks tensors against the shapes of `q` and `k`.
pub(super) struct Checker<'a> {
    stream: &'a Stream,
    dtype: DType,
    pub query_shape: [usize; 4],
    key_shape: [usize; 4],
    uses: Uses<'a>,
}

impl Attention<'_> {
    pub(super) fn check<'c>(
        &'c self,
        stream: &'c Stream,
        pass: &'c impl Pass,
    ) -> Result<Checked<'c>> {
        let mut checker = self.check_inputs(stream)?;
        let [batch, queries, heads, head_dim] = checker.query_shape;
        let [_, keys, kv_heads, _] = checker.key_shape;
        let problem = Problem {
            dtype: checker.dtype,
            batch,
            queries,
            keys,
            heads,
            kv_heads,
            head_dim,
            causal: self.causal,
            scale: check_scale(self.scale, head_dim)?,
            q: checker.read("q", &self.q, Expected::ExactlyLikeQ)?,
            k: checker.read("k", &self.k, Expected::ExactlyLikeK)?,
            v: checker.read("v", &self.v, Expected::ExactlyLikeK)?,
            task: pass.check(&mut checker)?,
        };
        Ok(Checked { problem, uses: checker.uses })
    }

    /// Checks the sizes that all other tensors are measured against.
    pub(super) fn check_inputs<'c>(&self, stream: &'c Stream) -> Result<Checker<'c>> {
        let query_shape @ [batch, _, heads, head_dim] = input_shape("q", &self.q)?;
        let [_, keys, kv_heads, _] = input_shape("k", &self.k)?;
        if !heads.is_multiple_of(kv_heads) {
            let reason = format!("its {kv_heads} heads do not divide the {heads} heads of q");
            let fix = "give each key head the same number of query heads, and check that the axes \
                       are (batch, seq, heads, dim)";
            return Err(Error::invalid("k", reason, fix));
        }
        let dtype = self.q.dtype;
        stream.device().supports(Workload::new(dtype, head_dim))?;
        let key_shape = [batch, keys, kv_heads, head_dim];
        Ok(Checker { stream, dtype, query_shape, key_shape, uses: Uses::new() })
    }
}

impl<'a> Checker<'a> {
    pub fn read(
        &mut self,
        name: &'static str,
        view: &'a TensorView,
        expected: Expected,
    ) -> Result<Strided> {
        self.admit(name, view, expected, Access::Read)
    }

    pub fn write(
        &mut self,
        name: &'static str,
        TensorViewMut(view): &'a TensorViewMut,
        expected: Expected,
    ) -> Result<Strided> {
        view.layout.check_writable(name)?;
        self.admit(name, view, expected, Access::Write)
    }

    pub fn write_if(
        &mut self,
        name: &'static str,
        view: &'a Option<TensorViewMut>,
        expected: Expected,
    ) -> Result<Option<Strided>> {
        view.as_ref().map(|view| self.write(name, view, expected)).transpose()
    }

    fn admit(
        &mut self,
        name: &'static str,
        view: &'a TensorView,
        expected: Expected,
        access: Access,
    ) -> Result<Strided> {
        self.stream.check_holds(name, view.device)?;
        self.check_shape(name, view.shape(), expected)?;
        self.check_dtype(name, view.dtype, expected)?;
        self.uses.extend(view.owner.map(|memory| (memory, access)));

        let per_query = matches!(expected, Expected::OnePerQuery | Expected::PerQuery(_));
        let axes = if per_query { [0, 2, 1, 3] } else { [0, 1, 2, 3] };
        let shape = axes.map(|axis| view.shape().get(axis).copied().unwrap_or(1));
        let strides =
            std::array::from_fn(|i| if shape[i] > 1 { view.strides()[axes[i]] } else { 0 });
        Ok(Strided { data: view.data, dtype: view.dtype, shape, strides })
    }

    fn check_shape(&self, name: &'static str, shape: &[usize], expected: Expected) -> Result<()> {
        let [batch, queries, heads, _] = self.query_shape;
        let (wanted, axes): (SmallVec<[usize; 4]>, _) = match expected {
            Expected::LikeQ | Expected::ExactlyLikeQ | Expected::LikeQInF32 => {
                (self.query_shape.into(), "(batch, queries, heads, dim)")
            }
            Expected::LikeK | Expected::ExactlyLikeK => {
                (self.key_shape.into(), "(batch, keys, kv_heads, dim)")
            }
            Expected::OnePerQuery => (smallvec![batch, heads, queries], "(batch, heads, queries)"),
            Expected::PerQuery(n) => {
                (smallvec![batch, heads, queries, n], "(batch, heads, queries, values)")
            }
        };
        if shape == wanted.as_slice() {
            return Ok(());
        }
        let reason = format!("its shape is {shape:?}, beside a q of {:?}", self.query_shape);
        Err(Error::invalid(name, reason, format!("give it the shape {axes} = {wanted:?}")))
    }

    fn check_dtype(&self, name: &'static str, dtype: DType, expected: Expected) -> Result<()> {
        let allowed = match expected {
            Expected::LikeQ | Expected::LikeK => [self.dtype, DType::F32],
            Expected::ExactlyLikeQ | Expected::ExactlyLikeK => [self.dtype; 2],
            Expected::LikeQInF32 | Expected::OnePerQuery | Expected::PerQuery(_) => [DType::F32; 2],
        };
        if allowed.contains(&dtype) {
            return Ok(());
        }
        let fix = match allowed {
            [only, other] if only == other => format!("make it {only}"),
            [first, second] => format!("make it {first} or {second}"),
        };
        Err(Error::invalid(name, format!("it is {dtype}, beside a q of {}", self.dtype), fix))
    }
}

pub(super) fn check_workspace(
    stream: &Stream,
    TensorViewMut(view): &TensorViewMut,
    needed: usize,
) -> Result<()> {
    stream.check_holds("workspace", view.device)?;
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
    let refuse =
        |fix: String| Err(Error::invalid(name, format!("its shape is {:?}", view.shape()), fix));
    match *view.shape() {
        [_, _, 0, _] => refuse("give it at least one head".into()),
        [_, seq, _, _] if seq > MAX_SEQUENCE => {
            refuse(format!("keep sequences to {MAX_SEQUENCE} tokens"))
        }
        [batch, seq, heads, dim] => Ok([batch, seq, heads, dim]),
        _ => refuse("give it the four axes (batch, seq, heads, dim)".into()),
    }
}

fn check_scale(scale: Option<f32>, head_dim: usize) -> Result<Scale> {
    let scale = scale.unwrap_or((head_dim as f64).sqrt().recip() as f32);
    if scale == 0.0 || SCALE_MAGNITUDES.contains(&scale.abs()) {
        return Ok(Scale::new(scale));
    }
    let (least, most) = SCALE_MAGNITUDES.into_inner();
    let fix = format!("use 0, or a magnitude from {least:e} to {most:e}");
    Err(Error::invalid("scale", format!("it is {scale:e}"), fix))
}
