//! When a GPU takes the five-product backward pass, how much memory that takes, and what is refused.
//! The cases and the sweeps test its results.

mod common;

use common::calls::{assert_refused, random};
use flash_attn_hip::BackwardAlgorithm::{FiveProducts, TwoPhases};
use flash_attn_hip::conformance::download;
use flash_attn_hip::ndarray::ArrayD;
use flash_attn_hip::{
    Attention, Backward, DType, Device, Forward, Gradients, QueryPhase, Saved, Stream, Tensor,
};

const GIB: usize = 1 << 30;

fn stream_on(arch: &str) -> Option<Stream> {
    Some(Stream::new(&common::simulated(arch)?).unwrap())
}

/// The simulator's memory costs nothing until it is written.
fn zeros(stream: &Stream, dtype: DType, shape: [usize; 4]) -> Tensor {
    Tensor::zeros(stream, dtype, &shape).unwrap()
}

fn values(stream: &Stream, Gradients { dq, dk, dv, .. }: Gradients) -> [ArrayD<f64>; 3] {
    [dq, dk, dv].map(|x| download(stream, &x).unwrap())
}

#[test]
fn the_plan_takes_five_products_for_long_plain_calls_and_not_for_tiny_ones() {
    for arch in ["gfx908", "gfx90a", "gfx942", "gfx950", "gfx1101", "gfx1201", "sm_80", "sm_90"] {
        let Some(stream) = stream_on(arch) else { continue };
        // At the half rate of gfx908's bf16, even 64 tokens outweigh three more launches.
        let dtype = if arch == "gfx908" { DType::F16 } else { DType::BF16 };
        let [long, tiny] = [4096, 64].map(|seq| zeros(&stream, dtype, [1, seq, 32, 128]));
        let takes = |attention: Attention| attention.residual_shape(&stream).unwrap();
        let plain = Attention::new(&long, &long, &long);
        for causal in [false, true] {
            assert_eq!(takes(plain.clone().causal(causal)), Some([1, 4096, 32, 256]), "{arch}");
        }
        assert_eq!(takes(Attention::new(&tiny, &tiny, &tiny)), None, "{arch}");
        assert_eq!(takes(plain.clone().softcap(30.0)), None);
        assert_eq!(takes(plain.clone().workspace_limit(0)), None);
        assert_eq!(takes(plain.clone().batch_invariant(true)), None);
        assert_eq!(takes(plain.backward_algorithm(TwoPhases)), None);
    }
}

#[test]
fn where_the_matrix_unit_drifts_long_rows_keep_to_two_phases() {
    let Some(stream) = stream_on("sm_80") else { return };
    let x = zeros(&stream, DType::BF16, [1, 16_384, 32, 128]);
    let causal = Attention::new(&x, &x, &x).causal(true);
    assert!(causal.residual_shape(&stream).unwrap().is_none());
    assert!(causal.window(Some(4096), None).residual_shape(&stream).unwrap().is_some());
}

#[test]
fn the_workspace_is_linear_but_for_its_limit() {
    let Some(stream) = stream_on("gfx942") else { return };
    for (seq, limit) in [(2048, GIB), (8192, GIB), (8192, GIB / 16), (65_536, 8 * GIB)] {
        let [x, mut dq, mut dk, mut dv] =
            [(); 4].map(|()| zeros(&stream, DType::BF16, [1, seq, 32, 128]));
        let state = zeros(&stream, DType::F32, [1, 32, seq, 2]);
        let residual = zeros(&stream, DType::U8, [1, seq, 32, 256]);
        let attention =
            Attention::new(&x, &x, &x).backward_algorithm(FiveProducts).workspace_limit(limit);
        let pass = Backward::new(
            Saved::new(&x, &state, &x).residual(&residual),
            &mut dq,
            &mut dk,
            &mut dv,
        );
        let beyond_linear = attention.workspace_size(&stream, &pass).unwrap() - 32 * seq * 32;
        let most = limit.min(GIB).min(32 * seq * seq * 2);
        assert!((most / 4..most + 256).contains(&beyond_linear), "{seq}: {beyond_linear}");
    }
}

#[test]
fn a_workspace_of_the_stated_size_suffices_wherever_it_starts() {
    let Some(stream) = stream_on("gfx90a") else { return };
    let [q, k, v, dout] = [0, 1, 2, 3].map(|seed| random(&stream, seed, &[1, 260, 2, 32]));
    let attention =
        Attention::new(&q, &k, &v).backward_algorithm(FiveProducts).workspace_limit(150_000);
    let output = attention.forward(&stream).unwrap();
    let expected = values(&stream, attention.backward(&stream, &output, &dout).unwrap());

    let mut got = [(); 3].map(|()| zeros(&stream, DType::BF16, [1, 260, 2, 32]));
    let [dq, dk, dv] = &mut got;
    let pass = Backward::new(output.saved(&dout), dq, dk, dv);
    let bytes = attention.workspace_size(&stream, &pass).unwrap();
    // The simulator stops any access past the end, and these bytes are NaNs in every dtype.
    let mut memory = Tensor::from_array(&stream, &vec![u8::MAX; 1 + bytes]).unwrap();
    attention
        .run_with_workspace(&stream, pass, memory.strided_mut(1, &[bytes], &[1]).unwrap())
        .unwrap();
    assert_eq!(got.map(|x| download(&stream, &x).unwrap()), expected);
}

#[test]
fn a_residual_is_never_used_with_another_output() {
    let Some(stream) = stream_on("gfx90a") else { return };
    let [old, new] = [0, 1].map(|seed| random(&stream, seed, &[1, 40, 1, 32]));
    let over = |x| Attention::new(x, x, x).backward_algorithm(FiveProducts);
    let mut output = over(&old).forward(&stream).unwrap();
    over(&old).backward(&stream, &output, &old).unwrap();
    over(&new).run(&stream, Forward::new(&mut output.out).state(&mut output.state)).unwrap();
    assert_refused(
        over(&new).backward(&stream, &output, &new),
        "backward_algorithm",
        "no residual",
    );

    let without = over(&new).forward_only(&stream).unwrap();
    assert_refused(
        over(&new).backward(&stream, &without, &new),
        "backward_algorithm",
        "no residual",
    );
}

#[test]
fn what_cannot_take_five_products_says_why() {
    let cpu = Stream::new(&Device::cpu()).unwrap();
    let (Some(matrix), Some(vector)) = (stream_on("gfx90a"), stream_on("gfx1036")) else { return };
    let shape = [1, 40, 1, 32];
    let calls = [
        (&cpu, DType::BF16, None, "the CPU"),
        (&vector, DType::BF16, None, "gfx1036 has no matrix instructions"),
        (&matrix, DType::F32, None, "are fp32"),
        (&matrix, DType::F16, Some(5.0), "softcap"),
    ];
    for (stream, dtype, softcap, reason) in calls {
        let [x, mut out] = [(); 2].map(|()| zeros(stream, dtype, shape));
        let mut residual = zeros(stream, DType::U8, [1, 40, 1, 64]);
        let attention = softcap.into_iter().fold(Attention::new(&x, &x, &x), Attention::softcap);
        assert_refused(
            attention.run(stream, Forward::new(&mut out).residual(&mut residual)),
            "residual",
            reason,
        );
        assert_refused(
            attention.backward_algorithm(FiveProducts).forward(stream),
            "backward_algorithm",
            reason,
        );
    }

    let [q, kv] = [2, 1].map(|heads| zeros(&matrix, DType::F16, [1, 40, heads, 32]));
    let grouped = Attention::new(&q, &kv, &kv).backward_algorithm(FiveProducts);
    assert_refused(grouped.forward(&matrix), "backward_algorithm", "grouped");

    let x = zeros(&cpu, DType::BF16, shape);
    assert_refused(
        Attention::new(&x, &x, &x).backward_algorithm(TwoPhases).forward(&cpu),
        "backward_algorithm",
        "CPU",
    );

    let [x, mut dq] = [(); 2].map(|()| zeros(&matrix, DType::BF16, shape));
    let attention = Attention::new(&x, &x, &x).backward_algorithm(FiveProducts);
    assert_refused(
        attention.clone().workspace_limit(100).forward(&matrix),
        "workspace_limit",
        "need 16384",
    );
    let (output, mut terms) =
        (attention.forward(&matrix).unwrap(), zeros(&matrix, DType::F32, [1, 1, 40, 4]));
    let phase = QueryPhase::new(output.saved(&x), &mut dq, &mut terms);
    assert_refused(attention.run(&matrix, phase), "residual", "phases");
}
