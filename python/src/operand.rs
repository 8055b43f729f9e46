//! Borrows a Python array: a DLPack capsule, a NumPy array, or anything with `__dlpack__`.

use std::ffi::c_void;

use dlpark::DlpackFlags;
use dlpark::python::{ImportRequest, ImportedDlpack};
use flash_attn_hip::{DType, DeviceId, TensorView, TensorViewMut};
use numpy::npyffi::NPY_ARRAY_WRITEABLE;
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};
use smallvec::SmallVec;

use crate::dlpack::{Consumer, Element, device_of};
use crate::errors::{invalid, to_python, without_panic};
use crate::foreign;
use crate::own_stream::own_stream;

/// The dtypes that an argument may have, by name.
pub type Kind = &'static [&'static str];
pub const FLOATS: Kind = &["float16", "bfloat16", "float32"];
pub const INPUTS: Kind = &["float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e4m3fnuz"];
pub const FLOAT32: Kind = &["float32"];
pub const BYTES: Kind = &["bool", "uint8"];
pub const BITS: Kind = &["uint8"];
pub const INDICES: Kind = &["int32"];
pub const SEED: Kind = &["int64"];

/// The arguments whose dtype and device a result can take.
const NAMES: [&str; 9] = ["q", "k", "v", "qkv", "kv", "k_cache", "v_cache", "bias", "like"];

/// An array whose memory stays alive as long as this does.
pub struct Operand<'py> {
    name: &'static str,
    element: Element,
    pub device: DeviceId,
    /// Or a copy, in which what is written would be lost.
    pub is_read_only: bool,
    layout: Layout,
    /// For the arrays that are read beside this one.
    export: Export<'py>,
    _owner: Owner<'py>,
}

/// A function from an array to its capsule, for a call whose arrays have not been exported yet.
pub type Export<'py> = Option<Bound<'py, PyAny>>;

#[expect(dead_code, reason = "it is held to be dropped")]
enum Owner<'py> {
    Dlpack(ImportedDlpack),
    Numpy(Bound<'py, PyUntypedArray>),
}

struct Layout {
    data: *mut c_void,
    shape: SmallVec<[usize; 5]>,
    strides: SmallVec<[isize; 5]>,
}

impl Clone for Layout {
    /// A derived one would copy element by element.
    fn clone(&self) -> Self {
        let Self { data, shape, strides } = self;
        Self {
            data: *data,
            shape: SmallVec::from_slice(shape),
            strides: SmallVec::from_slice(strides),
        }
    }
}

/// All of an [`Operand`], or one of the tensors that are stacked in it.
#[derive(Clone)]
pub struct Part<'a> {
    operand: &'a Operand<'a>,
    layout: Layout,
}

impl<'py> Operand<'py> {
    pub fn new(name: &'static str, kind: Kind, object: &Bound<'py, PyAny>) -> PyResult<Self> {
        if object.is_exact_instance_of::<PyCapsule>() {
            let imported = ImportRequest::new(object.as_borrowed())?.import(None, None)?;
            Self::from_dlpack(name, kind, imported)
        } else if let Ok(pair) = object.cast_exact::<PyTuple>()
            && let Ok((bytes, element)) = pair.extract::<(Bound<PyCapsule>, String)>()
        {
            // The bytes of a dtype that the array's library cannot export.
            let known = Element::named(&element).filter(|known| known.dlpack.bits == 8);
            Ok(Self {
                element: admit(name, kind, known, || element.clone())?,
                ..Self::new(name, BYTES, &bytes)?
            })
        } else if !object.hasattr(intern!(object.py(), "__dlpack__"))? {
            Err(foreign::not_an_array(name, object)?)
        } else if let Ok(array) = object.cast::<PyUntypedArray>() {
            // NumPy's own DLPack refuses bfloat16, and before 2.1 whatever is read-only.
            Self::from_numpy(name, kind, array)
        } else if !object.hasattr(intern!(object.py(), "__dlpack_device__"))? {
            Err(foreign::not_an_array(name, object)?)
        } else {
            Self::from_dlpack(name, kind, negotiate(name, object)?)
        }
    }

    pub fn exported(
        name: &'static str,
        kind: Kind,
        object: &Bound<'py, PyAny>,
        export: Export<'py>,
    ) -> PyResult<Self> {
        let capsule = export.as_ref().map(|export| export.call1((object,))).transpose()?;
        Ok(Self { export, ..Self::new(name, kind, capsule.as_ref().unwrap_or(object))? })
    }

    /// As [`new`](Self::new), for an array that must be on the device of `q`. `None` is none.
    #[inline(always)]
    pub fn beside(
        q: &Self,
        name: &'static str,
        kind: Kind,
        object: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Self>> {
        if object.is_none() {
            return Ok(None);
        }
        let operand = Self::exported(name, kind, object, q.export.clone())?;
        if operand.device != q.device {
            let reason = format!("it is on {} and `{}` on {}", operand.device, q.name, q.device);
            return Err(invalid::<PyValueError>(name, reason, "put them on one device"));
        }
        Ok(Some(operand))
    }

    pub fn has_export(&self) -> bool {
        self.export.is_some()
    }

    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    pub fn whole(&self) -> Part<'_> {
        Part { operand: self, layout: self.layout.clone() }
    }

    /// Of an array that has four axes.
    pub fn swap_heads_and_seq(&mut self) {
        self.layout.shape.swap(1, 2);
        self.layout.strides.swap(1, 2);
    }

    fn from_dlpack(name: &'static str, kind: Kind, imported: ImportedDlpack) -> PyResult<Self> {
        let malformed = |error| invalid::<PyValueError>(name, error, "report this to its library");
        let tensor = imported.validate().map_err(malformed)?;
        let dtype = tensor.dtype();
        let element = admit(name, kind, Element::of(dtype), || format!("of {dtype:?}"))?;
        let device = known_device(name, tensor.device())?;
        let strides = tensor.strides_or_compact().map_err(malformed)?;
        let layout = Layout {
            data: tensor.data_ptr().cast_mut().wrapping_byte_add(tensor.byte_offset() as usize),
            shape: tensor.shape().iter().map(|&size| size as usize).collect(),
            strides: strides.iter().map(|&stride| stride as isize).collect(),
        };
        let is_read_only =
            imported.flags().intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED);
        let _owner = Owner::Dlpack(imported);
        Ok(Self { name, element, device, is_read_only, layout, export: None, _owner })
    }

    fn from_numpy(
        name: &'static str,
        kind: Kind,
        array: &Bound<'py, PyUntypedArray>,
    ) -> PyResult<Self> {
        let dtype = array.dtype();
        let spelled = || dtype.str().map_or("of another dtype".into(), |name| name.to_string());
        let element = admit(name, kind, element_of(&dtype), spelled)?;
        let size = dtype.itemsize() as isize;
        // SAFETY: this reads the fields of a live array.
        let fields = unsafe { &(*array.as_array_ptr()).fields };
        let (data, is_read_only): (*mut c_void, _) =
            (fields.data.cast(), fields.flags & NPY_ARRAY_WRITEABLE == 0);
        if array.strides().iter().chain(&[data.addr() as isize]).any(|bytes| bytes % size != 0) {
            let reason = format!("its elements are not aligned to {size} bytes");
            return Err(invalid::<PyValueError>(name, reason, "pass a `.copy()`"));
        }
        let strides = array.strides().iter().map(|bytes| bytes / size).collect();
        let layout = Layout { data, shape: array.shape().into(), strides };
        let _owner = Owner::Numpy(array.clone());
        Ok(Self {
            name,
            element,
            device: DeviceId::Cpu,
            is_read_only,
            layout,
            export: None,
            _owner,
        })
    }
}

impl<'a> Part<'a> {
    /// With axes of 1 in front, up to `rank`.
    pub fn raised_to(mut self, rank: usize) -> Self {
        let Layout { shape, strides, .. } = &mut self.layout;
        for _ in shape.len()..rank {
            shape.insert(0, 1);
            strides.insert(0, 0);
        }
        self
    }

    /// The `N` tensors that are stacked along the axis before the heads.
    pub fn unstack<const N: usize>(self) -> PyResult<[Self; N]> {
        let Self { operand, layout: Layout { data, mut shape, mut strides } } = self;
        let Some(axis) = shape.len().checked_sub(3).filter(|&axis| shape[axis] == N) else {
            let fix = format!("make its last axes ({N}, heads, dim)");
            return Err(invalid::<PyValueError>(operand.name, format!("it is {shape:?}"), fix));
        };
        shape.remove(axis);
        let step = strides.remove(axis).wrapping_mul(operand.dtype().size() as isize);
        Ok(std::array::from_fn(|index| {
            let data = data.wrapping_byte_offset(step.wrapping_mul(index as isize));
            Self {
                operand,
                layout: Layout { data, shape: shape.clone(), strides: strides.clone() },
            }
        }))
    }

    pub fn view(&self) -> PyResult<TensorView<'a>> {
        let (operand, Layout { data, shape, strides }) = (self.operand, &self.layout);
        // SAFETY: the operand keeps these elements alive. Past its life, either the call has waited
        // or the memory is PyTorch's, which is reused only in the order of the call's stream. As in
        // NumPy and PyTorch, it is the user's to keep other threads from writing them meanwhile.
        unsafe { TensorView::from_raw(operand.device, *data, operand.dtype(), shape, strides) }
            .map_err(to_python)
    }

    /// # Safety
    ///
    /// The elements must be writable, and in no view of another call.
    pub unsafe fn view_mut(&self) -> PyResult<TensorViewMut<'a>> {
        let (operand, Layout { data, shape, strides }) = (self.operand, &self.layout);
        // SAFETY: as in `view`, with the caller's promise. Even an `empty` array holds some bits,
        // since it comes from outside Rust.
        unsafe { TensorViewMut::from_raw(operand.device, *data, operand.dtype(), shape, strides) }
            .map_err(to_python)
    }
}

impl Operand<'_> {
    pub fn dtype(&self) -> DType {
        self.element.dtype.expect("every kind lists only dtypes of the library")
    }
}

/// The shape, the dtype and the device of an array of floats.
#[pyfunction]
pub fn describe<'py>(
    name: &str,
    array: &Bound<'py, PyAny>,
) -> PyResult<(Bound<'py, PyTuple>, &'static str, String)> {
    let name = NAMES.into_iter().find(|known| *known == name).unwrap_or("array");
    without_panic(|| {
        let Operand { element, device, layout, .. } = Operand::new(name, INPUTS, array)?;
        Ok((PyTuple::new(array.py(), layout.shape)?, element.name, device.to_string()))
    })
}

/// Imports an array so that it is ready on this module's own stream of its device.
fn negotiate(name: &str, object: &Bound<PyAny>) -> PyResult<ImportedDlpack> {
    let request = ImportRequest::new(object.as_borrowed())?;
    match known_device(name, request.device()?)? {
        DeviceId::Cpu => request.import(None, None),
        gpu => request.import(Some(&Consumer(&*own_stream(object.py(), gpu)?)), None),
    }
}

/// By the name of its scalar type, since printing a dtype takes microseconds.
fn element_of(dtype: &Bound<PyArrayDescr>) -> Option<Element> {
    let scalar =
        dtype.typeobj().name().ok().filter(|_| dtype.is_native_byteorder() != Some(false))?;
    // NumPy 1 calls its boolean `bool_`, and a C `long long` may be an `int64` too.
    Element::named(match scalar.to_str().ok()? {
        "bool_" => "bool",
        "longlong" => "int64",
        name => name,
    })
}

fn known_device(name: &str, device: dlpark::ffi::DLDevice) -> PyResult<DeviceId> {
    device_of(device).ok_or_else(|| {
        let reason = format!("it is on a device of DLPack's type {}", device.device_type.0);
        invalid::<PyValueError>(name, reason, "move it to the CPU, or an AMD or NVIDIA GPU")
    })
}

fn admit(
    name: &str,
    kind: Kind,
    element: Option<Element>,
    spelled: impl Fn() -> String,
) -> PyResult<Element> {
    element.filter(|element| kind.contains(&element.name)).ok_or_else(|| {
        let reason = format!("it is {}", element.map_or_else(spelled, |known| known.name.into()));
        invalid::<PyTypeError>(name, reason, format!("convert it to {}", kind.join(" or ")))
    })
}
