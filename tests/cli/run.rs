//! `run`.

use std::collections::BTreeMap;
use std::fs;

use flash_attn_hip::conformance::{
    Call, Inputs, Kind, Limits, Options, Random, Results, Shape, round,
};
use flash_attn_hip::ndarray::{Array, ArrayRef, Dimension, arr1};
use flash_attn_hip::{Alignment, DType, Device, Dropout, Stream, Workload, bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::common;
use crate::shell::Shell;

type Stored = (Dtype, Vec<usize>, Vec<u8>);
type Tensors = BTreeMap<&'static str, Stored>;

fn store<D: Dimension>(dtype: Dtype, values: &ArrayRef<f64, D>) -> Stored {
    let bytes = values.iter().flat_map(|&x| match dtype {
        Dtype::F16 => f16::from_f64(round(DType::F16, x)).to_le_bytes().to_vec(),
        Dtype::BF16 => bf16::from_f64(round(DType::BF16, x)).to_le_bytes().into(),
        Dtype::F32 => (x as f32).to_le_bytes().into(),
        _ => (x as i64).to_le_bytes()[..dtype.bitsize() / 8].into(),
    });
    (dtype, values.shape().to_vec(), bytes.collect())
}

fn indices(dtype: Dtype, values: &[i32]) -> Stored {
    store(dtype, &arr1(values).mapv(f64::from))
}

pub fn encode(Inputs { dtype, q, k, v, dout }: &Inputs) -> Tensors {
    let dtype = match dtype {
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        _ => Dtype::F32,
    };
    [("q", q), ("k", k), ("v", v), ("dout", dout)].map(|(name, x)| (name, store(dtype, x))).into()
}

fn results(file: &SafeTensors, dtype: Dtype) -> Results {
    let [out, dq, dk, dv] = ["out", "dq", "dk", "dv"].map(|name| decode(file, name, dtype));
    let dbias = file.tensor("dbias").is_ok().then(|| decode(file, "dbias", dtype));
    let dsinks = file.tensor("dsinks").is_ok().then(|| decode(file, "dsinks", Dtype::F32));
    Results {
        out,
        lse: decode(file, "lse", Dtype::F32),
        dq,
        dk,
        dv,
        dbias,
        dsinks,
        ..Results::default()
    }
}

fn decode<D: Dimension>(file: &SafeTensors, name: &str, dtype: Dtype) -> Array<f64, D> {
    let tensor = file.tensor(name).unwrap();
    assert_eq!(tensor.dtype(), dtype, "{name}");
    let element = |bytes: &[u8]| match dtype {
        Dtype::F16 => f64::from(bytemuck::pod_read_unaligned::<f16>(bytes)),
        Dtype::BF16 => f64::from(bytemuck::pod_read_unaligned::<bf16>(bytes)),
        _ => f64::from(bytemuck::pod_read_unaligned::<f32>(bytes)),
    };
    let elements = tensor.data().chunks(dtype.bitsize() / 8).map(element).collect();
    Array::from_shape_vec(tensor.shape(), elements).unwrap().into_dimensionality().unwrap()
}

pub fn small_inputs() -> Tensors {
    encode(&Inputs::random(DType::BF16, Shape::new(3, 5, 8).heads(2, 2), &mut Random::new(0)))
}

pub fn save_inputs(shell: &Shell, name: &str, tensors: &Tensors) {
    let views = tensors.iter().map(|(name, (dtype, shape, bytes))| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    fs::write(shell.path(name), safetensors::serialize(views, None).unwrap()).unwrap();
}

#[test]
fn the_results_keep_the_contract_on_every_device() {
    let shape = Shape::new(70, 75, 64).heads(2, 1).causal();
    for device in common::devices() {
        let is_supported = |&dtype: &DType| device.supports(Workload::new(dtype, 64)).is_ok();
        for dtype in [DType::F16, DType::BF16, DType::F32].into_iter().filter(is_supported) {
            let call = Call::new(shape, Inputs::random(dtype, shape, &mut Random::new(0)));
            let (shell, call) = (Shell::new(), call.scale(Some(-0.1)));
            let inputs = encode(call.inputs());
            save_inputs(&shell, "in", &inputs);
            let id = device.id().to_string();
            let report = shell.json(&format!("run in -o out --causal --scale -0.1 --device {id}"));
            assert_eq!(report["device"]["id"], id);
            assert_eq!(
                report["tensors"]["dk"],
                json!({ "dtype": dtype.name(), "shape": shape.of_k() })
            );

            let bytes = fs::read(shell.path("out")).unwrap();
            let results = results(&SafeTensors::deserialize(&bytes).unwrap(), inputs["q"].0);
            let verdict = Limits::new(Kind::Random).judge(&call, &results).unwrap();
            assert!(verdict.passed(), "{}: {verdict}", common::label(&device));
        }
    }
}

#[test]
fn every_flag_and_tensor_reaches_the_call() {
    let (shape, mut random) = (Shape::new(40, 50, 24).heads(2, 1), Random::new(0));
    let (starts, used) = ([vec![0, 15, 40], vec![0, 20, 50]], [vec![14, 25], vec![20, 22]]);
    let options = Options {
        window: [None, Some(3)],
        alignment: Alignment::TopLeft,
        softcap: Some(3.0),
        alibi: Some(arr1(&[0.125, 0.03]).into_dyn()),
        bias: Some(random.normals([1, 2, 25, 30])),
        mask: Some(random.normals([2, 1, 25, 30]).mapv(|x| u8::from(x < 1.0))),
        sinks: Some(random.normals([2])),
        packed: Some(starts.clone()),
        used_queries: Some(used[0].clone()),
        used_keys: Some(used[1].clone()),
        dropout: Some((0.25, u64::MAX)),
        dlse: Some(random.normals([1, 2, 40])),
        ..Options::default()
    };
    let inputs = Inputs::with_value_dim(DType::BF16, shape, 16, &mut random);
    let call = Call::new(shape, inputs).with(options).unwrap();
    let (shell, mut inputs, options) = (Shell::new(), encode(call.inputs()), call.options());
    inputs.extend([
        ("alibi_slopes", store(Dtype::F32, options.alibi.as_ref().unwrap())),
        ("bias", store(Dtype::BF16, options.bias.as_ref().unwrap())),
        ("mask", store(Dtype::BOOL, &options.mask.as_ref().unwrap().mapv(f64::from))),
        ("sinks", store(Dtype::F32, options.sinks.as_ref().unwrap())),
        ("dlse", store(Dtype::F32, options.dlse.as_ref().unwrap())),
        ("cu_seqlens_q", indices(Dtype::I32, &starts[0])),
        ("cu_seqlens_k", indices(Dtype::I64, &starts[1])),
        ("used_queries", indices(Dtype::I64, &used[0])),
        ("used_keys", indices(Dtype::I32, &used[1])),
    ]);
    save_inputs(&shell, "in", &inputs);
    let cpu = Stream::new(&Device::cpu()).unwrap();
    let kept = Dropout::new(0.25, u64::MAX).mask(&cpu, [2, 2, 25, 30]).unwrap();

    let flags = "--window -1,3 --top-left --softcap 3 --dropout 0.25 --dropout-mask";
    for device in common::devices() {
        shell.text(&format!("run in -o out {flags} --seed {} --device {}", u64::MAX, device.id()));
        let bytes = fs::read(shell.path("out")).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let results = results(&file, Dtype::BF16);
        assert!(results.dbias.is_some() && results.dsinks.is_some());
        let verdict = Limits::new(Kind::Random).judge(&call, &results).unwrap();
        assert!(verdict.passed(), "{}: {verdict}", common::label(&device));
        let mask = file.tensor("dropout_mask").unwrap();
        assert_eq!((mask.dtype(), mask.shape()), (Dtype::BOOL, kept.shape()));
        assert!(mask.data() == kept.to_array::<u8>(&cpu).unwrap().as_slice().unwrap());
    }
}

#[test]
fn a_window_without_limits_is_full_attention() {
    let shell = Shell::new();
    save_inputs(&shell, "in", &small_inputs());
    let [full, unlimited, limited] = ["", "--window -1,-1", "--window 1,-1"].map(|flag| {
        shell.text(&format!("run in -o out --device cpu {flag}"));
        fs::read(shell.path("out")).unwrap()
    });
    assert!(full == unlimited && full != limited);
}

#[test]
fn wrong_indices_are_refused_on_every_device() {
    let (shell, mut inputs) = (Shell::new(), small_inputs());
    inputs.insert("used_keys", indices(Dtype::I32, &[6]));
    save_inputs(&shell, "in", &inputs);
    for device in common::devices() {
        let line = format!("run in -o out --device {}", device.id());
        shell.refuses(&line, 2, &["`used_keys`", "entry 0 is 6", "from 0 to 5"]);
    }
}

#[test]
fn a_misnamed_dout_gives_a_warning_and_no_gradients() {
    let (shell, mut inputs) = (Shell::new(), small_inputs());
    let dout = inputs.remove("dout").unwrap();
    inputs.insert("grad_out", dout);
    save_inputs(&shell, "in", &inputs);

    let (_, warning) = shell.exits("run in -o out --device cpu", 0);
    assert!(warning.starts_with("warning: not using \"grad_out\""), "{warning}");
    let bytes = fs::read(shell.path("out")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let mut names = file.names();
    names.sort_unstable();
    assert_eq!(names, ["lse", "out"]);
}

#[test]
fn wrong_tensors_are_refused_and_earlier_results_are_kept() {
    let refuses = |spoil: fn(&mut Tensors), words: &[&str]| {
        let (shell, mut inputs) = (Shell::new(), small_inputs());
        spoil(&mut inputs);
        save_inputs(&shell, "in", &inputs);
        fs::write(shell.path("out"), "earlier results").unwrap();
        shell.refuses("run in -o out --device cpu", 2, words);
    };
    refuses(|x| drop(x.remove("v")), &["no tensor `v`", "\"dout\", \"k\", \"q\""]);
    refuses(|x| x.get_mut("q").unwrap().0 = Dtype::I16, &["`q`", "I16", "convert"]);
    refuses(|x| x.get_mut("k").unwrap().0 = Dtype::F16, &["`k`", "fp16", "make it bf16"]);
    refuses(|x| x.get_mut("q").unwrap().1 = vec![3, 2, 8], &["`q`", "[3, 2, 8]", "four axes"]);
    refuses(|x| x.get_mut("k").unwrap().1 = vec![1, 2, 5, 8], &["`k`", "5 heads", "(batch, seq"]);
    refuses(
        |x| drop(x.insert("dout", x["k"].clone())),
        &["`dout`", "[1, 5, 2, 8]", "[1, 3, 2, 8]"],
    );
    refuses(|x| drop(x.insert("mask", x["k"].clone())), &["`mask`", "BF16", "name it `bias`"]);
    refuses(|x| drop(x.insert("used_keys", x["k"].clone())), &["`used_keys`", "BF16", "int32"]);
    refuses(
        |x| drop(x.insert("used_keys", store(Dtype::I64, &arr1(&[4294967297.0])))),
        &["4294967297"],
    );
    refuses(
        |x| drop(x.insert("cu_seqlens_q", indices(Dtype::I32, &[0, 3]))),
        &["no `cu_seqlens_k`"],
    );
    refuses(
        |x| drop(x.remove("dout").map(|dout| x.insert("dlse", dout))),
        &["`dlse` but no `dout`"],
    );
}

#[test]
fn damaged_files_are_refused() {
    let shell = Shell::new();
    save_inputs(&shell, "whole", &small_inputs());
    let whole = fs::read(shell.path("whole")).unwrap();
    let refuses = |bytes: &[u8], diagnosis| {
        fs::write(shell.path("in"), bytes).unwrap();
        shell.refuses("run in -o out --device cpu", 2, &[diagnosis]);
    };
    refuses(b"", "in is empty");
    refuses(b"q,k,v\n1,2,3\n", "in is not a safetensors file");
    refuses(&whole[..whole.len() - 1], "in is truncated");
    refuses(&whole[..20], "in is truncated");
    refuses(&[&whole[..12], b"\"\"", &whole[14..]].concat(), "in has a damaged header");
    shell.refuses("run absent -o out --device cpu", 2, &["cannot read absent"]);
}

#[test]
fn wrong_options_are_refused() {
    let shell = Shell::new();
    save_inputs(&shell, "in", &small_inputs());
    let refuses =
        |flags, words: &[&str]| shell.refuses(&format!("run in --device cpu {flags}"), 2, words);
    refuses("-o ./in", &["--output ./in", "would replace the input"]);
    refuses("-o .", &["--output .", "is a folder"]);
    refuses("-o absent/out", &["--output absent/out", "create the folder"]);
    refuses("-o out --scale nan", &["scale", "NaN"]);
    refuses("-o out --scale 1e-60", &["--scale", "1e-60", "too small"]);
    refuses("-o out --scale -1e-400", &["--scale", "-1e-400", "too small"]);
    refuses("-o out --softcap 1e-50", &["--softcap", "1e-50", "too small"]);
    refuses("-o out --dropout 1e-50", &["--dropout", "1e-50", "too small"]);
    refuses("-o out --scale 1e60", &["--scale", "1e60", "too large"]);
    refuses("-o out --scale 0,5", &["--scale", "0,5", "0.125"]);
    refuses("-o out --window 5", &["--window", "1024,0"]);
    refuses("-o out --window -2,0", &["--window", "-2,0", "-1 for no limit"]);
    refuses("-o out --softcap -1", &["softcap", "-1"]);
    refuses("-o out --dropout 1.5", &["dropout", "1.5"]);
    refuses("-o out --seed 7", &["--dropout"]);
    refuses("-o out --dropout-mask", &["--dropout <P>"]);
    refuses("-o out --top-left", &["--top-left does nothing", "--causal"]);
    refuses("-o out --top-left --window -1,-1", &["--top-left does nothing", "with a limit"]);
}

#[test]
fn either_backward_pass_can_be_chosen_on_a_gpu() {
    let Some(gpu) = common::simulated("gfx90a") else { return };
    let (shell, mut inputs) = (Shell::new(), small_inputs());
    save_inputs(&shell, "in", &inputs);
    let run = |device, name| format!("run in -o out --device {device} --backward {name}");
    let [five_products, two_phases] = ["five-products", "two-phases"].map(|name| {
        shell.text(&run(gpu.id(), name));
        let bytes = fs::read(shell.path("out")).unwrap();
        results(&SafeTensors::deserialize(&bytes).unwrap(), Dtype::BF16)
    });
    assert_eq!(five_products.out, two_phases.out);
    assert_ne!(five_products.dk, two_phases.dk);

    shell.refuses(&run(Device::cpu().id(), "five-products"), 2, &["backward_algorithm", "CPU"]);
    inputs.remove("dout");
    save_inputs(&shell, "in", &inputs);
    shell.refuses(&run(gpu.id(), "two-phases"), 2, &["--backward does nothing", "`dout`"]);
}
