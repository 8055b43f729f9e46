//! What the adapter needs of one of burn's backends, and how it gets past burn's dispatch.

use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, BackendTensor, DispatchTensorKind, Flex, TensorMetadata};
use flash_attn_hip::{TensorView, TensorViewMut};

use crate::shared::{Call, Error, Input, Place};

/// A backend whose memory can be reached.
pub trait Reachable: Backend {
    type Place: BurnPlace;

    /// The tensor that holds the elements. Work that the backend has put off is queued first.
    fn resolve(tensor: BackendTensor<Self>) -> Result<Buffer<Self>, Error>;

    /// The reverse. Bytes become an `Int`, and all else a `Float`.
    fn adopt(buffer: Buffer<Self>) -> BackendTensor<Self>;
}

pub type Buffer<B> = <<B as Reachable>::Place as Place>::Buffer;

pub trait BurnPlace: Place + Sized {
    /// The device of the queries.
    fn of(q: &Self::Buffer) -> Result<Self, Error>;

    fn view<'a>(&'a self, input: Input, tensor: &'a Self::Buffer) -> Result<TensorView<'a>, Error>;

    /// burn's tensors are values, so one that shares its memory is first given a copy of its own.
    fn view_to_update<'a>(
        &'a self,
        input: Input,
        tensor: &'a mut Self::Buffer,
    ) -> Result<TensorViewMut<'a>, Error>;
}

/// Runs `pass` on views of the call's tensors.
pub fn with_views<B: Reachable, T>(
    call: &Call<BackendTensor<B>>,
    pass: impl FnOnce(&B::Place, &Call<TensorView>) -> Result<T, Error>,
) -> Result<T, Error> {
    let resolved = call.try_map(|_, tensor| B::resolve(tensor.clone()))?;
    let place = B::Place::of(&resolved.tensors[&Input::Query])?;
    pass(&place, &resolved.try_map(|input, tensor| place.view(input, tensor))?)
}

/// A backend that has a variant in burn's dispatch.
pub trait Dispatched: Reachable {
    fn wrap(tensor: BackendTensor<Self>) -> DispatchTensorKind;

    /// `kind` is under the variant for autodiff, if there is one.
    fn unwrap(kind: &DispatchTensorKind) -> Option<&BackendTensor<Self>>;

    /// The tensor under burn's dispatch and its autodiff.
    fn plain(kind: &DispatchTensorKind) -> Option<BackendTensor<Self>> {
        Some(match Self::unwrap(under_autodiff(kind))? {
            BackendTensor::Autodiff(node) => BackendTensor::Float(node.primitive().clone()),
            tensor => tensor.clone(),
        })
    }

    fn node(kind: &DispatchTensorKind) -> Option<FloatTensor<Autodiff<Self>>> {
        match Self::unwrap(under_autodiff(kind))? {
            BackendTensor::Autodiff(node) => Some(node.clone()),
            _ => None,
        }
    }
}

fn under_autodiff(kind: &DispatchTensorKind) -> &DispatchTensorKind {
    match kind {
        DispatchTensorKind::Autodiff(inner) => inner,
        kind => kind,
    }
}

macro_rules! dispatched {
    ($variant:ident, $Backend:ty) => {
        impl Dispatched for $Backend {
            fn wrap(tensor: BackendTensor<Self>) -> DispatchTensorKind {
                DispatchTensorKind::$variant(tensor)
            }

            fn unwrap(kind: &DispatchTensorKind) -> Option<&BackendTensor<Self>> {
                if let DispatchTensorKind::$variant(tensor) = kind { Some(tensor) } else { None }
            }
        }
    };
}
dispatched!(Flex, Flex);
#[cfg(any(feature = "cuda", feature = "rocm"))]
dispatched!(Cube, burn::backend::Cube);

/// The tensor under burn's dispatch, which must be of the same backend and device as `q`.
pub fn beside<B: Dispatched>(
    q: &DispatchTensorKind,
    input: Input,
    kind: &DispatchTensorKind,
) -> Result<BackendTensor<B>, Error> {
    let [own, of_queries] = [kind, q].map(|kind| under_autodiff(kind).device());
    match B::plain(kind) {
        Some(BackendTensor::Quantized(_)) => Err(Error::dtype(input, kind.dtype())),
        Some(tensor) if own == of_queries => Ok(tensor),
        _ if is_reachable(kind) => Err(Error::elsewhere(input, own, of_queries)),
        _ => Err(out_of_reach(input, own)),
    }
}

fn is_reachable(kind: &DispatchTensorKind) -> bool {
    #[cfg(any(feature = "cuda", feature = "rocm"))]
    if burn::backend::Cube::plain(kind).is_some() {
        return true;
    }
    Flex::plain(kind).is_some()
}

pub fn out_of_reach(input: Input, device: impl std::fmt::Debug) -> Error {
    let fix = "move it to `Device::flex()`, or to `Device::rocm` or `Device::cuda` with the feature \
               of that name of flash-attn-hip-burn";
    Error::tensor(input, format!("it is on {device:?}"), fix)
}
