//! Merging results over disjoint keys: the parts, and the checks of their tensors.

use smallvec::{SmallVec, smallvec};

use super::checker::HEADS_FIRST;
use super::operands::Operands;
use super::{Attention, Forward, dispatch};
use crate::device::float_mode;
use crate::problem::Access;
use crate::problem::merge::{MAX_PARTS, Merger, Part};
use crate::problem::{Strided, state};
use crate::{DType, Error, Result, Stream, TensorView, TensorViewMut};

/// The result of attention over a part of the keys, for [`merge`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Partial<'a> {
    out: TensorView<'a>,
    /// Or the log-sum-exp.
    state: TensorView<'a>,
    /// Of a state.
    logit_scale: Option<Result<f32>>,
}

impl<'a> Partial<'a> {
    /// The most parts that one [`merge`] takes. More can be merged in rounds.
    pub const MAX_PER_MERGE: usize = MAX_PARTS;

    /// From any library's output and its natural log-sum-exp: fp32, `(batch, heads, queries)`.
    ///
    /// A row is empty if that is -inf, or +inf as `flash_attn` has it.
    pub fn new(out: impl Into<TensorView<'a>>, lse: impl Into<TensorView<'a>>) -> Self {
        Self { out: out.into(), state: lse.into(), logit_scale: None }
    }

    /// From an output and its [`state`](Forward::state), which stays exact for huge scores.
    ///
    /// `attention` is the call that wrote them, or one with the same scale and options. Its tensors
    /// are not read, and need not outlive this.
    pub fn with_state(
        attention: &Attention,
        out: impl Into<TensorView<'a>>,
        state: impl Into<TensorView<'a>>,
    ) -> Self {
        let logit_scale = Some(float_mode::by_default(|| attention.logit_scale()));
        Self { out: out.into(), state: state.into(), logit_scale }
    }

    fn scale(&self) -> Result<f32> {
        self.logit_scale.clone().unwrap_or(Ok(1.0))
    }
}

/// Merges results over disjoint keys into the result over all of them.
///
/// Each `out` is `(batch, queries, heads, value_dim)`, in fp16, bf16 or fp32, with any strides. The
/// sums are taken in fp32, in the order of `parts`, and rounded once; so parts in fp32 lose nothing
/// against one call. The `out` of a part's empty row is not read, and a row that is empty in every
/// part gets zeros and a log-sum-exp of -inf. Sinks go with one of the parts.
///
/// `results` may ask for a [`state`](Forward::state), for the backward pass or another merge, if
/// every part has one from calls with the same scale and options.
///
/// The call needs no workspace, and on a GPU only queues one kernel.
///
/// ```
/// use flash_attn_hip::ndarray::{Array4, s};
/// use flash_attn_hip::{Attention, Device, Forward, Partial, Stream, merge};
///
/// let stream = Stream::new(&Device::cpu())?;
/// let x = Array4::from_shape_fn((1, 10, 2, 8), |(_, row, _, column)| ((row * column) as f32).sin());
/// let (early, late) = (x.slice(s![.., ..4, .., ..]), x.slice(s![.., 4.., .., ..]));
/// let first = Attention::new(&x, early, early).forward(&stream)?;
/// let second = Attention::new(&x, late, late).forward(&stream)?;
///
/// let parts = [Partial::new(&first.out, &first.lse), Partial::new(&second.out, &second.lse)];
/// let mut out = Array4::<f32>::zeros(x.dim());
/// merge(&stream, &parts, Forward::new(&mut out))?;
///
/// let whole = Attention::new(&x, &x, &x).forward(&stream)?.out.to_array::<f32>(&stream)?;
/// assert!((whole - out).iter().all(|error| error.abs() < 1e-5));
/// # Ok::<(), flash_attn_hip::Error>(())
/// ```
pub fn merge(stream: &Stream, parts: &[Partial], results: Forward) -> Result<()> {
    if !(1..=MAX_PARTS).contains(&parts.len()) {
        let fix = format!("pass from 1 to {MAX_PARTS}, and merge more in rounds, through fp32");
        return Err(Error::invalid("parts", format!("there are {}", parts.len()), fix));
    }
    let common_scale = common_scale(parts, results.state.is_some())?;

    let mut checker =
        MergeChecker { operands: Operands::new(stream), shape: out_shape(&results.out.0)? };
    let mut checked = SmallVec::<[Part; MAX_PARTS]>::new();
    for (index, part) in parts.iter().enumerate() {
        let is_lse = part.logit_scale.is_none();
        checked.push(Part {
            out: checker.read(index, &part.out, Role::Out)?,
            state: checker.read(
                index,
                &part.state,
                if is_lse { Role::Lse } else { Role::State },
            )?,
            is_lse,
            score_factor: if common_scale.is_some() { 1.0 } else { part.scale()? },
        });
    }
    let merger = Merger {
        parts: &checked,
        logit_scale: common_scale.unwrap_or(1.0),
        out: checker.write(&results.out, Role::Out)?,
        lse: results.lse.as_ref().map(|lse| checker.write(lse, Role::Lse)).transpose()?,
        state: results.state.as_ref().map(|state| checker.write(state, Role::State)).transpose()?,
    };
    // SAFETY: the checker has admitted them all.
    unsafe { dispatch::merge(&checker.operands, &merger) }
}

/// The logit scale of all the parts, if they have one. Otherwise they are compared by their logits.
fn common_scale(parts: &[Partial], needs_state: bool) -> Result<Option<f32>> {
    let (first, mut is_common) = (parts[0].scale()?, true);
    for (index, part) in parts.iter().enumerate() {
        let scale = part.scale()?;
        is_common &= scale == first;
        let reason = match part.logit_scale {
            None if needs_state => format!("part {index} has only a log-sum-exp"),
            Some(_) if needs_state && !is_common => {
                format!("the scores of part {index} are in units of {scale}, not {first}")
            }
            _ => continue,
        };
        let fix = "make every part by `Partial::with_state`, from calls with one scale that all or \
            none have a softcap, ALiBi or a bias; or ask only for the lse";
        return Err(Error::invalid("state", format!("it is asked for, but {reason}"), fix));
    }
    Ok(is_common.then_some(first))
}

fn out_shape(out: &TensorView) -> Result<[usize; 4]> {
    out.shape().try_into().map_err(|_| {
        let fix = "give it the axes (batch, queries, heads, value_dim)";
        Error::invalid("out", format!("its shape is {:?}", out.shape()), fix)
    })
}

#[derive(Clone, Copy)]
enum Role {
    Out,
    Lse,
    State,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Out => "out",
            Self::Lse => "lse",
            Self::State => "state",
        }
    }
}

/// Holds tensors against the shape of the merged output.
struct MergeChecker<'a> {
    operands: Operands<'a>,
    shape: [usize; 4],
}

impl<'a> MergeChecker<'a> {
    fn read(&mut self, part: usize, view: &'a TensorView, role: Role) -> Result<Strided<'a>> {
        self.admit(view, role, Access::Read).map_err(|error| match error {
            Error::InvalidArgument { argument, reason, fix } => {
                Error::invalid("parts", format!("the {argument} of part {part}: {reason}"), fix)
            }
            other => other,
        })
    }

    fn write(&mut self, TensorViewMut(view): &'a TensorViewMut, role: Role) -> Result<Strided<'a>> {
        self.admit(view, role, Access::Write)
    }

    fn admit(&mut self, view: &'a TensorView, role: Role, access: Access) -> Result<Strided<'a>> {
        let (name, [batch, queries, heads, _]) = (role.name(), self.shape);
        self.operands.admit(name, view, access)?;
        let (shape, axes): (SmallVec<[usize; 4]>, _) = match role {
            Role::Out => (self.shape.into(), "(batch, queries, heads, value_dim)"),
            Role::Lse => (smallvec![batch, heads, queries], "(batch, heads, queries)"),
            Role::State => {
                (smallvec![batch, heads, queries, state::LEN], "(batch, heads, queries, 2)")
            }
        };
        if view.shape() != shape.as_slice() {
            let reason = format!("its shape is {:?}", view.shape());
            return Err(Error::invalid(
                name,
                reason,
                format!("give it the shape {axes} = {shape:?}"),
            ));
        }
        let places = match (role, view.dtype) {
            (Role::Out, DType::F16 | DType::BF16 | DType::F32) => [0, 1, 2, 3],
            (_, DType::F32) => HEADS_FIRST,
            (_, dtype) => {
                let allowed = if matches!(role, Role::Out) { "fp16, bf16 or fp32" } else { "fp32" };
                return Err(Error::invalid(
                    name,
                    format!("it is {dtype}"),
                    format!("make it {allowed}"),
                ));
            }
        };
        Ok(Strided::of(view, &places))
    }
}
