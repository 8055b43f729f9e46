//! Results and gradients against burn's unfused attention in float64.

mod common;

#[test]
fn every_option_agrees_with_unfused_attention() {
    for case in common::cases::all() {
        common::assert_agrees(&case, &burn::tensor::Device::flex());
    }
}
