//! Brings each known cause of lost accuracy back, in a copy of the kernels that only the simulator
//! sees, and expects the case that guards against it to fail.

mod common;

use std::fs;
use std::path::Path;
use std::process::Command;

/// In `hip/`: a file, a text that it holds once, and what replaces the text.
type Edit = (&'static str, &'static str, &'static str);

fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &to.join(entry.file_name()));
        } else {
            fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
        }
    }
}

/// Expects the command to print `complaint` and exit with 1.
fn assert_caught(arguments: &str, complaint: &str, edits: &[Edit]) {
    assert_caught_on("gfx90a", arguments, complaint, edits);
}

fn assert_caught_on(arch: &str, arguments: &str, complaint: &str, edits: &[Edit]) {
    let Some(gpu) = common::simulated(arch) else { return };
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("hip");
    copy_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("hip"), &source);
    for (file, text, replacement) in edits {
        let original = fs::read_to_string(source.join(file)).unwrap();
        assert_eq!(original.matches(text).count(), 1, "{file} must hold {text:?} once");
        fs::write(source.join(file), original.replace(text, replacement)).unwrap();
    }
    let output = Command::new(env!("CARGO_BIN_EXE_flash-attn-hip"))
        .args(arguments.split(' '))
        .args(["--device", &gpu.id().to_string()])
        .env("FLASH_SIM_SOURCE", &source)
        .output()
        .unwrap();
    let [report, errors] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    // A mutant that does not build, or that the simulator stops, would prove nothing of the case.
    assert!(!errors.contains("simulator fault"), "{errors}");
    assert!(report.contains(complaint) || errors.contains(complaint), "{report}{errors}");
    assert_eq!(output.status.code(), Some(1));
}

macro_rules! mutations {
    ($($name:ident fails $case:literal: $edits:expr;)*) => {$(
        #[test]
        fn $name() {
            assert_caught(concat!("check --only ", $case), concat!("FAIL ", $case), &$edits);
        }
    )*};
}

const NO_DQ_CORRECTION: Edit = ("backward/delta.h", "own + shared", "own");
const NO_DELTA_CORRECTION: Edit = ("backward/dkv.h", " - correction[i]", "");
const REFERENCE_ONLY_RISES: Edit = ("scores/softmax.h", "{13, 2.75f, 12}", "{13, 2.75f}");
const NO_DOUT_SCALE: Edit =
    ("backward/fp16_scaling.h", "clamp(15 - exponent_of(bound), 0, 10)", "0");
/// The fixed scale undoes the scales of P and of a small dO.
const NO_DS_SCALE: [Edit; 2] = [
    ("backward/fp16_scaling.h", "power_of_two(kFirstExponent)", "power_of_two(-25)"),
    ("backward/fp16_scaling.h", "kLargestFp16 = 65504", "kLargestFp16 = kInfinity"),
];

mutations! {
    truncation fails "rounding-bias": [("arch/packing/pairs.h", " + 0x7fff + (bits >> 16 & 1)", "")];
    dq_summed_in_16_bits fails "many-keys": [(
        "backward/dq.h",
        "sums[row].ds += ds_sums[row];",
        "sums[row].ds += ds_sums[row]; dq_sum.assign(rounded<C>(dq_sum));",
    )];
    dk_summed_in_16_bits fails "wide-group": [(
        "backward/dkv.h",
        "const auto addend = numbers.addend();",
        "const auto addend = numbers.addend(); dk_sum.assign(rounded<C>(dk_sum));",
    )];
    subnormal_dout_flushed fails "small-gradient": [NO_DOUT_SCALE];
    subnormal_ds_flushed fails "small-gradient": NO_DS_SCALE;
    subnormal_forward_weights_flushed fails "long-tail": [("scores/softmax.h", "{13, 2.75f, 12}", "{0, 2.75f, 12}")];
    reference_that_only_rises fails "sink-tail": [REFERENCE_ONLY_RISES];
    reference_that_only_rises_in_decoding fails "cached-tail": [REFERENCE_ONLY_RISES];
    ds_scale_that_only_shrinks fails "gradient-tail": [("backward/fp16_scaling.h", "kLowest = 1", "kLowest = 0")];
    plain_sum_of_the_weights fails "fp32-tail": [("tile/long_sum.h", "remainder_ -= sum - bulk_", "remainder_ = 0")];
    plain_sum_of_the_values fails "fp32-tail": [("tile/long_sum.h", "return 128", "return 1 << 28")];
    subnormal_backward_weights_flushed fails "flat-softmax": [("scores/softmax.h", "? 15 : 0", "? 0 : 0")];
    one_lift_for_every_gradient fails "huge-gradient": [(NO_DOUT_SCALE.0, NO_DOUT_SCALE.1, "10")];
    scale_from_one_head_of_a_group fails "uneven-group":
        [("backward/query_stream.h", "member <= last_head_", "member <= head")];
    delta_from_the_rounded_output fails "value-offset": [NO_DQ_CORRECTION, NO_DELTA_CORRECTION];
    delta_from_the_rounded_output_in_dk_alone fails "value-offset": [NO_DELTA_CORRECTION];
    rounded_ds_rows_not_summing_to_zero fails "key-offset":
        [("backward/dq.h", "+= rounded_ds_sums[row]", "+= ds_sums[row]")];
    scaling_fused_with_the_subtraction fails "huge-inputs":
        [("scores/softmax.h", "kLargestAddend = 128", "kLargestAddend = 1e30f")];
    huge_scores_not_subtracted_in_dk_and_dv fails "huge-inputs":
        [("backward/dkv.h", "numbers.has_offsets()", "false")];
    one_log_sum_exp_as_the_state fails "tied-huge-scores": [
        ("forward.h", "(kRowMax, state.row_max", "(kRowMax, state.row_max + log2(state.row_sum) / p.logit_scale_log2"),
        ("forward.h", "(kRowSum, state.row_sum)", "(kRowSum, 1)"),
    ];
    finite_stand_in_for_minus_infinity fails "lowest-scores": [("block/mask.h", "Step step, float hidden = -kInfinity", "Step step, float hidden = -1e30f")];
    padding_keys_unmasked_in_the_backward_pass fails "padding-keys":
        [("backward/dq.h", "mask.apply(weights, step);", "")];
    loads_past_the_end_of_a_row fails "nan-neighbours":
        [("arch/lds/staged_tile.h", "first_column() < head_dim", "first_column() <= head_dim")];
    rescaling_between_parts_of_a_product fails "late-jump": [(
        "scores/softmax.h",
        "if (vote_any(is_out_of_range)) move_references(out);",
        "const Row before = rows_[0]; move_references(out);
         if (max_across_row(before.row_sum) > 0) FLASH_FOR(i, scores.kValues / 2)
           scores.set(0, i, scores(0, i) + (rows_[0].reference - before.reference));",
    )];
    overflow_hidden_from_loss_scaling fails "non-finite-gradient": [(
        "block/owned_rows.h",
        "store_chunks(matrix,",
        "auto finite = matrix;
         finite.assign([&](int r, int i) { return fabs(matrix(r, i)) < kInfinity ? matrix(r, i) : 0; });
         store_chunks(finite,",
    )];
    capped_rounding_left_in_dq fails "capped-key-offset":
        [("backward/delta.h", "mass > 0 ? rounding / mass : 0", "0 * mass * rounding")];
    sink_left_out_of_the_capped_mass fails "capped-sink": [("backward/delta.h", " + sink_weight)", ")")];
    correction_taken_after_the_cap fails "capped-value-offset":
        [("backward/delta.h", "shared = correction;", "shared = rounded;")];
    mean_key_without_the_cap fails "capped-value-offset":
        [("backward/dq.h", "cap.multiply(weights);", "")];
    rows_with_a_sink_made_to_sum_to_zero fails "sink-key-offset":
        [("backward/delta.h", "shared = rounded + sink_ds", "shared = rounded")];
    delta_from_the_rounded_output_in_dbias fails "bias-value-offset":
        [("backward/dbias.h", " - corrections[row]", "")];
    tanh_that_cancels_near_zero fails "wide-softcap":
        [("scores/logits.h", "kTanhSeriesEnd = 0.625f", "kTanhSeriesEnd = 0")];
    slope_that_cancels fails "saturated-softcap":
        [("scores/logits.h", "is_far ? far.slope :", "is_far ? 1 - far.value * far.value :")];
    capped_weights_that_underflow fails "saturated-softcap":
        [("backward/dq.h", "capped_weight_scale.fit(", "if (false) capped_weight_scale.fit("),
         ("backward/dq.h", "capped_weight_scale.inverse(row)", "1")];
    dropout_bits_not_transposed fails "dropout":
        [("scores/keep_mask.h", "transposed(own, owned) : own", "own : own")];
    unused_slots_read fails "decode": [("decode/cache_stream.h", "max(wanted_.end, first) -", "max(wanted_.end + 1 & ~1, first) -")];
    left_padding_read fails "decode": [("decode/cache_stream.h", "n == 0 ? max(wanted_.begin", "false ? max(wanted_.begin")];
    unused_slots_read_by_four_waves fails "decode": [("decode/cache_stream.h", "wanted_.end - 1)", "(wanted_.end - 1) | 1)")];
    a_sink_in_every_split fails "paged-splits": [("decode/kernel.h", " || work.split > 0", "")];
    one_encoding_of_fp8_for_both fails "fnuz-cache": [("decode/fp8_widener.h", "15 - fp8_bias(format) - kLog2Scale", "8 - kLog2Scale")];
    subnormal_fp8_flushed fails "small-fp8-values": [("decode/fp8_widener.h", "kFlushesSubnormals ? 8 : 0", "kFlushesSubnormals ? 0 : 0")];
    residual_left_out_of_delta fails "value-offset": [("block/residual.h", "bulk + rest", "bulk")];
    precise_output_from_the_unrounded_sum fails "late-peak": [("forward.h", "softmax.rounding_gap(row)", "0.0f")];
    no_reference_key fails "key-offset": [("backward/dq_from_ds.h", "-excess *", "0 *")];
    reference_key_that_ignores_the_sink fails "sink-key-offset": [("backward/prepare.h", "sink_weight * delta +", "")];
    reference_key_that_ignores_the_lse fails "dlse-key-offset": [("backward/prepare.h", " + (1 - sink_weight) * query.ds_dlse", "")];
    first_key_from_the_rounded_ds fails "first-key": [("backward/first_key.h", "sequence.keys.length == 0", "true")];
    saturated_first_key_from_delta fails "sink-tail": [("backward/prepare.h", "> kSaturated", "> 2")];
    negative_mass_of_keys fails "sink-alone": [("backward/prepare.h", "max(1 - sink_weight, 0.0f)", "1 - sink_weight")];
    no_remainder_along_the_edge fails "cut-steps": [("backward/dkv.h", "C::kWorksOnBand && mask.cuts(step)", "false")];
    stored_ds_without_its_scales fails "random": [("backward/ds_stream.h", " * descales[i]", "")];
    sums_not_carried_between_bands fails "bands": [("backward/band_writer.h", "work, has_earlier_band_)", "work, false)")];
    folded_strips_that_overlap fails "folded-strips": [("backward/band.h", "shelf_patches_ - 1 - index", "shelf_patches_ - 2 - index")];
    a_sink_in_every_forward_split fails "splits": [("forward.h", "done.split == 0 ?", "true ?")];
    a_sink_in_every_split_of_dq fails "splits": [("backward/delta.h", " && work.split == 0", "")];
    dq_of_splits_left_uncorrected fails "split-offsets": [("utility/sum_splits.hip", "-dq_correction,", "0,")];
    capped_rounding_of_splits_left_uncorrected fails "split-capped-offset":
        [("utility/sum_splits.hip", "-rounding / mass", "0")];
    capped_rounding_spread_within_each_split fails "split-capped-light-keys": [(
        "backward/delta.h",
        "terms.store(kCappedRounding, rounding);",
        "terms.store(kCappedRounding, 0); own = mass > 0 ? rounding / mass : 0;",
    )];
    rounding_gap_lost_between_splits fails "split-late-peak": [("utility/merge_splits.hip", "weight * gap", "0 * gap")];
    bias_prefetched_for_the_same_step fails "prefetched-bias": [("scores/prefetch.h", "has_next ?", "false ?")];
    bulk_that_is_not_rescaled fails "carried-sums": [("scores/softmax.h", "bulk_units_.scale(row, factor)", "bulk_units_.scale(row, 1)")];
    score_parts_added_in_another_order fails "wide-huge-scores":
        [("tile/config.h", "Arch::policy(Pass::kDq, kDim, kGeneral).team : kTeam", "kTeam : kTeam")];
    delta_of_one_member fails "wide-offsets": [("backward/prepare.h", "lds.team.sum(", "(")];
    gaps_in_a_list_left_visible fails "top-k": [("decode/latent_stream.h", "exists ? 0.0f : missing", "0 * (missing < 0)")];
    one_scale_for_a_whole_token fails "latent-fp8": [("decode/latent_stream.h", " + column / kScaleGroup * 4", "")];
    values_of_the_tile_before_a_jump fails "scattered-blocks":
        [("block/stream.h", "C::kIsPipelined && C::kFollowsRoute ?", "C::kIsPipelined && C::kFollowsRoute && remaining.is_empty() ?")];
    one_route_for_a_whole_group fails "scattered-blocks": [("block/route.h", "routes.index(0, head, 0)", "routes.index(0, 0 * head, 0)")];
    a_square_surveyed_by_its_first_row fails "infinite-bias": [("block/survey.h", "query <= last_query", "query <= rows.queries.begin")];
    ds_scale_that_grows_by_position fails "sparse-gradient-tail": [("block/pipeline.h", "= stream.route.rows_seen();", "= step.first;")];
    carries_by_position fails "sparse-fp32-tail":
        [("block/carry_schedule.h", "&& stream.route.rows_seen() % kTerms == 0", "&& is_due")];
    unused_rows_left_unwritten fails "used-lengths": [("forward.h", "unused.clear(p.out);", "")];
}

#[test]
fn bench_notices_a_fault_in_one_head() {
    let in_first_head = (
        "backward/dkv.h",
        "dv.scale_row(row, descale)",
        "dv.scale_row(row, descale * (work.head == 0 ? 2 : 1))",
    );
    assert_caught(
        "bench --seq 16 --head-dim 32 --dtype bf16 --no-baseline --pass backward",
        "unequal results: bf16 backward",
        &[in_first_head],
    );
}

/// It takes a matrix unit that drifts to give delta an error worth magnifying.
#[test]
fn reference_key_without_the_sample() {
    let edit = ("backward/dq_from_ds.h", "reference.sample(rounded_ds, step, stream.k);", "");
    assert_caught_on("sm_80", "check --only spread-rows", "FAIL spread-rows", &[edit]);
}
