//! The dropout mask of packed sequences, on every device.

use flash_attn_hip::ndarray::{Array1, Array4, s};
use flash_attn_hip::{DType, Device, Dropout, Stream, Tensor};

use crate::{common, streams};

const HEADS: usize = 3;
const ROWS: usize = 90;
const KEYS: usize = 21;

fn packed_mask(stream: &Stream, starts: &[i32]) -> flash_attn_hip::Result<Array4<u8>> {
    let starts = Tensor::from_array(stream, &Array1::from(starts.to_vec()))?;
    let mut mask = Tensor::from_array(stream, &Array4::from_elem([1, HEADS, ROWS, KEYS], 9u8))?;
    Dropout::new(0.4, 7).write_packed_mask(stream, &starts, &mut mask)?;
    Ok(mask.to_array(stream)?.into_dimensionality().unwrap())
}

#[test]
fn it_has_the_rows_of_the_padded_mask_and_zeros_outside_the_sequences() {
    let cpu = Stream::new(&Device::cpu()).unwrap();
    let padded = Dropout::new(0.4, 7).mask(&cpu, [7, HEADS, ROWS, KEYS]).unwrap();
    let padded = padded.to_array::<u8>(&cpu).unwrap();
    for starts in [&[0, 90][..], &[0], &[4, 4], &[0, 1, 2, 90], &[3, 3, 10, 10, 10, 11, 80, 80]] {
        let mut expected = Array4::zeros([1, HEADS, ROWS, KEYS]);
        for (sequence, ends) in starts.windows(2).enumerate() {
            let rows = padded.slice(s![sequence, .., ..ends[1] - ends[0], ..]);
            expected.slice_mut(s![0, .., ends[0]..ends[1], ..]).assign(&rows);
        }
        for stream in streams() {
            let mask = packed_mask(&stream, starts).unwrap();
            assert!(mask == expected, "{starts:?} on {}", common::label(stream.device()));
        }
    }
}

#[test]
fn wrong_starts_are_refused_on_the_cpu_and_harmless_on_a_gpu() {
    let cpu = Stream::new(&Device::cpu()).unwrap();
    for starts in [[0, 50, 40], [0, 50, 91], [0, 50, i32::MIN]] {
        let error = packed_mask(&cpu, &starts).unwrap_err().to_string();
        assert!(
            error.contains(&format!("`cu_seqlens_q`: its entry 2 is {}", starts[2])),
            "{error}"
        );
        for gpu in common::gpus() {
            let mask = packed_mask(&Stream::new(&gpu).unwrap(), &starts).unwrap();
            assert!(mask.iter().all(|&byte| byte <= 1), "{}", common::label(&gpu));
        }
    }
}

#[test]
fn a_wrong_tensor_is_named() {
    for stream in streams() {
        for (dtype, entries, batch, name) in [
            (DType::F32, &[2][..], 1, "`cu_seqlens_q`"),
            (DType::I32, &[0], 1, "`cu_seqlens_q`"),
            (DType::I32, &[2, 1], 1, "`cu_seqlens_q`"),
            (DType::I32, &[2], 2, "`mask`"),
        ] {
            let starts = Tensor::zeros(&stream, dtype, entries).unwrap();
            let mut mask = Tensor::zeros(&stream, DType::U8, &[batch, 1, 4, 4]).unwrap();
            let result = Dropout::new(0.4, 7).write_packed_mask(&stream, &starts, &mut mask);
            let error = result.unwrap_err().to_string();
            assert!(error.contains(name), "{error}");
        }
    }
}
