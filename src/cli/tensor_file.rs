//! Between safetensors files and tensors on a device.

use std::cmp::Reverse;
use std::path::Path;

use bytemuck::{BoxBytes, Pod};
use ndarray::ArrayD;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde_json::{Map, Value, json};

use crate::cli::failure::{Failure, Result};
use crate::cli::files;
use crate::device::host_memory;
use crate::{DType, Element, Stream, Tensor, bf16, f16};

const _: () = assert!(cfg!(target_endian = "little"), "elements are copied as the file has them");

/// What a tensor is for, which decides the dtypes that it may have.
#[derive(Clone, Copy)]
pub enum Kind {
    Float,
    Mask,
    Index,
}

pub struct TensorFile<'a> {
    path: &'a Path,
    tensors: SafeTensors<'a>,
}

impl<'a> TensorFile<'a> {
    pub fn parse(path: &'a Path, bytes: &'a [u8]) -> Result<Self> {
        let tensors = SafeTensors::deserialize(bytes).map_err(|error| {
            Failure::Input(format!("{} {}", path.display(), diagnose(bytes, &error)))
        })?;
        Ok(Self { path, tensors })
    }

    /// The names of all tensors, sorted.
    pub fn names(&self) -> Vec<&str> {
        let mut names = self.tensors.names();
        names.sort_unstable();
        names
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.tensor(name).is_ok()
    }

    /// Copies a tensor to the device of `stream`.
    pub fn load(&self, name: &str, kind: Kind, stream: &Stream) -> Result<Tensor> {
        let path = self.path.display();
        let view = self.tensors.tensor(name).map_err(|_| {
            let present = list(&self.names());
            Failure::Input(format!(
                "{path} has no tensor `{name}` (it holds {present}); name the inputs q, k and v"
            ))
        })?;
        let refuse =
            |what: String, fix| Failure::Input(format!("`{name}` in {path} {what}; {fix}"));
        let shape = view.shape();
        match (kind, view.dtype()) {
            (Kind::Float, Dtype::F16) => upload::<f16>(name, shape, elements(&view)?, stream),
            (Kind::Float, Dtype::BF16) => upload::<bf16>(name, shape, elements(&view)?, stream),
            (Kind::Float, Dtype::F32) => upload::<f32>(name, shape, elements(&view)?, stream),
            (Kind::Mask, Dtype::BOOL | Dtype::U8) => {
                upload::<u8>(name, shape, elements(&view)?, stream)
            }
            (Kind::Index, Dtype::I32) => upload::<i32>(name, shape, elements(&view)?, stream),
            // What PyTorch and NumPy make of a list of integers.
            (Kind::Index, Dtype::I64) => {
                let too_large =
                    |x| refuse(format!("holds {x}"), "keep its entries within the tensors");
                let wide = elements::<i64>(&view)?;
                let mut indices = host_memory::room_for(wide.len())?;
                for x in wide {
                    indices.push(i32::try_from(x).map_err(|_| too_large(x))?);
                }
                upload(name, shape, indices, stream)
            }
            (_, other) => {
                let fix = match kind {
                    Kind::Float => "convert it to fp16, bf16 or fp32",
                    Kind::Mask => "convert it to bool, or name it `bias` if it is to be added",
                    Kind::Index => "convert it to int32",
                };
                Err(refuse(format!("is {other}"), fix))
            }
        }
    }
}

/// Names for a message. A model's checkpoint has hundreds.
pub fn list(names: &[&str]) -> String {
    const SHOWN: usize = 8;
    let shown: Vec<_> = names.iter().take(SHOWN).map(|name| format!("{name:?}")).collect();
    match names.len() {
        0 => "nothing".into(),
        1..=SHOWN => shown.join(", "),
        count => format!("{} and {} more", shown.join(", "), count - SHOWN),
    }
}

/// Writes the format itself, since the `safetensors` crate would copy it all into one more buffer.
pub fn save(path: &Path, tensors: &[(&str, &Tensor)], stream: &Stream) -> Result<()> {
    // The widest elements first, so that all are aligned.
    let mut tensors = tensors.to_vec();
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
    let (mut entries, mut contents, mut offset) = (Map::new(), Vec::new(), 0);
    for (name, tensor) in tensors {
        let (dtype, bytes) = match tensor.dtype() {
            DType::F16 => (Dtype::F16, download::<f16>(tensor, stream)?),
            DType::BF16 => (Dtype::BF16, download::<bf16>(tensor, stream)?),
            DType::U8 => (Dtype::BOOL, download::<u8>(tensor, stream)?),
            _ => (Dtype::F32, download::<f32>(tensor, stream)?),
        };
        let range = [offset, offset + bytes.len()];
        let entry = json!({ "dtype": dtype, "shape": tensor.shape(), "data_offsets": range });
        entries.insert(name.into(), entry);
        offset += bytes.len();
        contents.push(bytes);
    }
    let mut header = Value::from(entries).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    let length = (header.len() as u64).to_le_bytes();
    let pieces = [&length[..], &header].into_iter().chain(contents.iter().map(|bytes| &**bytes));
    files::replace(path, &pieces.collect::<Vec<_>>())
}

/// A copy, because nothing aligns the data in a file.
fn elements<T: Pod>(view: &TensorView) -> Result<Vec<T>> {
    let mut elements = host_memory::zeros(view.data().len() / size_of::<T>())?;
    bytemuck::cast_slice_mut(&mut elements).copy_from_slice(view.data());
    Ok(elements)
}

fn upload<T: Element>(
    name: &str,
    shape: &[usize],
    elements: Vec<T>,
    stream: &Stream,
) -> Result<Tensor> {
    let array = ArrayD::from_shape_vec(shape, elements)
        .map_err(|_| Failure::Input(format!("`{name}` has the impossible shape {shape:?}")))?;
    Ok(Tensor::from_array(stream, &array)?)
}

fn download<T: Element>(tensor: &Tensor, stream: &Stream) -> Result<BoxBytes> {
    let (elements, _) = tensor.to_array::<T>(stream)?.into_raw_vec_and_offset();
    Ok(elements.into_boxed_slice().into())
}

/// What is wrong with a file that does not parse, and what to do about it.
fn diagnose(bytes: &[u8], error: &SafeTensorError) -> String {
    use SafeTensorError::{InvalidHeaderLength, MetadataIncompleteBuffer};
    // The format starts with eight bytes of length and a JSON object.
    let has_header = bytes.get(8) == Some(&b'{');
    match error {
        _ if bytes.is_empty() => "is empty; save or copy it again".into(),
        _ if !has_header => {
            "is not a safetensors file; save the tensors with `safetensors.torch.save_file`".into()
        }
        InvalidHeaderLength | MetadataIncompleteBuffer => format!(
            "is truncated or padded: its header does not describe a file of {} bytes; copy it again",
            bytes.len()
        ),
        _ => format!("has a damaged header ({error}); save it again"),
    }
}
