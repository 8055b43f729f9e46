//! Both passes on the CPU, through the public API. Throughput counts floating-point
//! operations: two products forward and five backward, over the unmasked scores.

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use flash_attn_hip::conformance::{FLOAT_DTYPES, Random, Shape, upload_broadcast};
use flash_attn_hip::{Attention, Backward, DType, Device, Forward, Result, Stream};

fn shapes() -> [(&'static str, Shape); 7] {
    let square = |tokens, dim| Shape::new(tokens, tokens, dim).heads(8, 8);
    [
        ("short", square(128, 64)),
        ("d64", square(2048, 64)),
        ("d128", square(2048, 128)),
        ("causal", square(2048, 128).causal()),
        ("grouped", square(2048, 128).heads(8, 2).causal()),
        ("one-head", Shape::new(8192, 8192, 128)),
        ("decode", Shape::new(1, 4096, 128).heads(32, 8)),
    ]
}

fn main() -> Result<()> {
    let stream = Stream::new(&Device::cpu())?;
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    for (name, shape) in shapes() {
        for dtype in FLOAT_DTYPES {
            both_passes(&mut criterion, &stream, name, shape, dtype)?;
        }
    }
    criterion.final_summary();
    Ok(())
}

fn both_passes(
    criterion: &mut Criterion,
    stream: &Stream,
    name: &str,
    shape: Shape,
    dtype: DType,
) -> Result<()> {
    let mut random = Random::new(0);
    let mut tensor = |shape @ [_, seq, _, dim]: [usize; 4]| {
        upload_broadcast(stream, dtype, &random.normals([1, seq, 1, dim]), &shape)
    };
    let (q, k, v) = (tensor(shape.of_q())?, tensor(shape.of_k())?, tensor(shape.of_k())?);
    let dout = tensor(shape.of_q())?;
    let [mut dq, mut dk, mut dv] =
        [tensor(shape.of_q())?, tensor(shape.of_k())?, tensor(shape.of_k())?];
    let attention = Attention::new(&q, &k, &v).causal(shape.causal);
    let mut output = attention.forward(stream)?;

    let per_product = (2 * shape.weights() * shape.head_dim) as u64;
    let mut group = criterion.benchmark_group(name);
    group.sampling_mode(SamplingMode::Flat);

    group.throughput(Throughput::Elements(2 * per_product));
    group.bench_function(BenchmarkId::new("forward", dtype), |bencher| {
        bencher.iter(|| {
            let pass = Forward::new(&mut output.out).state(&mut output.state);
            attention.run(stream, pass).expect("the forward pass runs");
        });
    });
    let output = attention.forward(stream)?;
    group.throughput(Throughput::Elements(5 * per_product));
    group.bench_function(BenchmarkId::new("backward", dtype), |bencher| {
        bencher.iter(|| {
            let saved = output.saved(&dout);
            let pass = Backward::new(saved, &mut dq, &mut dk, &mut dv);
            attention.run(stream, pass).expect("the backward pass runs");
        });
    });
    group.finish();
    Ok(())
}
