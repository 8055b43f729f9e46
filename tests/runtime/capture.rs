//! A framework's streams, and its capture of a graph.

use std::ptr::without_provenance_mut;
use std::thread;

use flash_attn_hip::conformance::download;
use flash_attn_hip::{Attention, DType, Device, Error, Forward, Stream, Tensor};

use crate::common::rerun::simulating;
use crate::common::simulator::{captures, live_objects};
use crate::{common, random};

fn two_streams() -> [Stream; 2] {
    [(); 2].map(|()| Stream::new(&Device::best().unwrap()).unwrap())
}

#[test]
fn tensors_of_a_synchronised_stream_can_be_captured_on_another() {
    simulating("gfx90a", |_| {
        let [other, captured] = two_streams();
        let x = random(&other, 0).unwrap();
        let [mut y, mut z] = [(); 2].map(|()| Tensor::zeros(&other, x.dtype(), x.shape()).unwrap());
        let mut workspace = Tensor::zeros(&other, DType::U8, &[1 << 16]).unwrap();
        Attention::new(&x, &x, &x).run(&other, Forward::new(&mut y)).unwrap();
        let attention = Attention::new(&y, &y, &y);
        let mut attend =
            || attention.run_with_workspace(&captured, Forward::new(&mut z), &mut workspace);

        assert!(!captures(&captured, || assert!(attend().is_err())));
        other.synchronize().unwrap();
        let _unrelated = Attention::new(&x, &x, &x).forward(&other).unwrap();
        assert!(captures(&captured, || attend().unwrap()));
        let expected = attention.forward(&other).unwrap().out;
        assert_eq!(download(&other, &z).unwrap(), download(&other, &expected).unwrap());
    });
}

/// A garbage collector may do this at any time.
#[test]
fn dropping_other_tensors_and_streams_spares_a_capture_and_leaks_nothing() {
    simulating("gfx90a", |_| {
        let [other, captured] = two_streams();
        let (x, before) = (random(&other, 0).unwrap(), live_objects());
        let garbage = || {
            let stream = Stream::new(other.device()).unwrap();
            let x = random(&stream, 0).unwrap();
            (Attention::new(&x, &x, &x).forward(&stream).unwrap(), stream)
        };
        let (here, elsewhere) = (garbage(), garbage());
        let (warm_up, mut out) =
            (Attention::new(&x, &x, &x).forward(&captured).unwrap(), random(&captured, 1).unwrap());
        assert!(captures(&captured, || {
            Attention::new(&x, &x, &x).run(&captured, Forward::new(&mut out)).unwrap();
            drop((here, warm_up));
            thread::spawn(|| drop(elsewhere)).join().unwrap();
        }));
        // `out`, and the stream's workspace.
        assert_eq!(live_objects(), before + 2);
        let allocate = || assert!(Attention::new(&x, &x, &x).forward(&other).is_err());
        assert!(!captures(&captured, allocate));
    });
}

#[test]
fn the_legacy_handle_is_the_default_stream_and_the_per_thread_one_takes_no_tensor() {
    for gpu in common::gpus() {
        // SAFETY: both runtimes reserve these handles.
        let [legacy, per_thread] =
            [1, 2].map(|handle| unsafe { Stream::from_raw(&gpu, without_provenance_mut(handle)) });
        let refused = Tensor::zeros(&per_thread.unwrap(), DType::F32, &[1]);
        assert!(matches!(refused, Err(Error::InvalidArgument { argument: "stream", .. })));
        let legacy = legacy.unwrap();
        assert_eq!(legacy.as_raw(), Some(std::ptr::null_mut()));
        let zeros = Tensor::zeros(&legacy, DType::F32, &[1]).unwrap();
        assert_eq!(download(&legacy, &zeros).unwrap()[0], 0.0);
    }
}
