//! One test for each conformance case, on every device.

mod common;

use flash_attn_hip::conformance::Case;

fn assert_holds_everywhere(case: &Case) {
    let mut failures = Vec::new();
    // `tests/supports/` says which devices have fp8, and `tests/variants/` which have block lists.
    let mut streams = common::streams();
    streams.retain(|stream| case.dtypes_on(stream.device()).is_ok());
    for (stream, verdicts) in streams.iter().zip(case.run_on_each(&streams).unwrap()) {
        let device = common::label(stream.device());
        assert!(!verdicts.is_empty(), "no dtype ran on {device}");
        let failed = verdicts.iter().filter(|verdict| !verdict.passed());
        failures.extend(failed.map(|verdict| format!("{device}: {verdict}")));
    }
    assert!(failures.is_empty(), "suspect {}:\n{}", case.catches, failures.join("\n"));
}

fn case_name(test: &str) -> String {
    test.replace('_', "-")
}

macro_rules! cases {
    ($($test:ident),* $(,)?) => {
        $(
            #[test]
            fn $test() {
                assert_holds_everywhere(&Case::named(&case_name(stringify!($test))).unwrap());
            }
        )*

        #[test]
        fn every_case_has_a_test() {
            let names: Vec<_> = Case::all().iter().map(|case| case.name).collect();
            assert_eq!(names, [$(stringify!($test)),*].map(case_name));
        }
    };
}

cases![
    random,
    causal,
    grouped_heads,
    fewer_queries,
    empty_rows,
    one_query,
    one_key,
    head_dim_1,
    head_dim_59,
    head_dim_160,
    head_dim_256,
    negative_scale,
    zero_scale,
    strided,
    broadcast_keys,
    rounding_bias,
    many_keys,
    wide_group,
    small_gradient,
    flat_softmax,
    long_tail,
    value_offset,
    key_offset,
    huge_inputs,
    tied_huge_scores,
    lowest_scores,
    padding_keys,
    nan_neighbours,
    late_jump,
    huge_gradient,
    tiny_gradient,
    uneven_heads,
    uneven_group,
    non_finite_gradient,
    nan_query,
    shared_offsets,
    attention_sink,
    peaked_rows,
    opposite_keys,
    equal_queries,
    top_left,
    window,
    narrow_window,
    packed,
    empty_sequences,
    used_lengths,
    narrow_values,
    wide_values,
    sinks,
    lse_gradient,
    softcap,
    wide_softcap,
    alibi,
    bias,
    shared_bias,
    key_bias,
    infinite_bias,
    mask,
    dropout,
    everything_packed,
    everything_padded,
    capped_key_offset,
    capped_value_offset,
    saturated_softcap,
    sink_key_offset,
    capped_sink,
    sink_value_offset,
    dlse_key_offset,
    dropout_key_offset,
    bias_value_offset,
    tiny_dropout,
    heavy_dropout,
    dlse_alone,
    dominant_sink,
    decode,
    paged_splits,
    chunked_prefill,
    fp8_cache,
    fnuz_cache,
    merged_parts,
    small_fp8_values,
    fp8_forward,
    sink_tail,
    gradient_tail,
    fp32_tail,
    carried_sums,
    carried_gradients,
    cached_tail,
    sparse_gradient_tail,
    sparse_fp32_tail,
    fp8_tail,
    late_peak,
    spread_rows,
    first_key,
    cut_steps,
    sink_alone,
    bands,
    folded_strips,
    packed_bands,
    splits,
    split_offsets,
    split_capped_offset,
    split_capped_light_keys,
    split_late_peak,
    split_bands,
    split_dbias,
    few_queries,
    mixed_batch,
    prefetched_bias,
    prefetched_mask,
    head_dim_512,
    head_dim_384,
    wide_offsets,
    wide_huge_scores,
    wide_everything,
    wide_decode,
    wide_fp8_cache,
    wide_fp8_forward,
    latent,
    latent_fp8,
    top_k,
    top_k_fp8,
    block_lists,
    scattered_blocks,
    partial_blocks,
    everything_sparse,
    hidden_tiles,
    sparse_key_offset,
];
