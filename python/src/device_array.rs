//! The results for arrays that are neither PyTorch's nor NumPy's.

use std::sync::Arc;

use dlpark::ffi::{DLDevice, DLManagedTensor, DLManagedTensorVersioned};
use dlpark::metadata::Dynamic;
use dlpark::python::{DlpackExporter, ExportRequest, export_dlpack};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use flash_attn_hip::Tensor;
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::dlpack::{Element, device_for};
use crate::errors::{invalid, to_python, without_panic};
use crate::own_stream::own_stream;

/// A result on any device, which every library's `from_dlpack` takes without a copy.
#[pyclass(frozen, module = "flash_attn_hip")]
pub struct DeviceArray {
    /// If a consumer lets go of it under a kernel, the wait in `hipFree` or `cuMemFree` covers that.
    tensor: Arc<Tensor>,
    element: Element,
}

#[pymethods]
impl DeviceArray {
    /// Zeros, which are ready on the module's own stream.
    #[staticmethod]
    fn _zeros(py: Python, shape: Vec<usize>, dtype: &str, device: &str) -> PyResult<Self> {
        without_panic(|| {
            let Some(element @ Element { dtype: Some(dtype), .. }) = Element::named(dtype) else {
                return Err(invalid::<PyTypeError>(
                    "dtype",
                    format!("it is {dtype}"),
                    "use float32",
                ));
            };
            let stream = own_stream(py, device.parse().map_err(to_python)?)?;
            let tensor = py.detach(|| Tensor::zeros(&stream, dtype, &shape)).map_err(to_python)?;
            Ok(Self { tensor: Arc::new(tensor), element })
        })
    }

    /// The size of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor.shape())
    }

    /// The name of the element type, such as `bfloat16`.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.element.name
    }

    /// `cpu`, `hip:N` or `cuda:N`.
    #[getter]
    fn device(&self) -> String {
        self.tensor.device().to_string()
    }

    fn __repr__(&self) -> String {
        format!("DeviceArray({:?}, {}, {})", self.tensor.shape(), self.dtype(), self.device())
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        let DLDevice { device_type, device_id } = device_for(self.tensor.device());
        (device_type.0, device_id)
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        export_dlpack(
            self,
            py,
            ExportRequest::parse(stream.as_ref(), max_version, dl_device, copy)?,
        )
    }
}

impl DeviceArray {
    fn export<M: ManagedTensorBase>(&self) -> PyResult<Managed<M>> {
        let view = self.tensor.view();
        let header = Dynamic::new(view.shape(), view.strides()).initialize_as(self.tensor.clone());
        let mut header = header.map_err(|error| PyRuntimeError::new_err(error.to_string()))?;
        header
            .set_data(view.as_ptr().cast_mut())
            .set_device(device_for(view.device()))
            .set_dtype(self.element.dlpack);
        // SAFETY: the header describes the tensor, which it keeps alive. Nothing in Rust reads or
        // writes that tensor except through such a header.
        Ok(unsafe { header.finish() })
    }
}

impl DlpackExporter for DeviceArray {
    fn device(&self) -> DLDevice {
        device_for(self.tensor.device())
    }

    fn flags(&self) -> DlpackFlags {
        DlpackFlags::empty()
    }

    /// The call that wrote the array has waited for it, so it is ready on every stream.
    fn prepare_export(&self, _: Python, _: &ExportRequest) -> PyResult<()> {
        Ok(())
    }

    fn export_legacy(&self, _: Python) -> PyResult<Managed<DLManagedTensor>> {
        self.export()
    }

    fn export_versioned(&self, _: Python) -> PyResult<Managed<DLManagedTensorVersioned>> {
        self.export()
    }
}
