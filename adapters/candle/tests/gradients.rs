//! Results and gradients against candle's unfused attention in float64.

mod common;

#[test]
fn every_option_agrees_with_unfused_attention() -> candle_core::Result<()> {
    common::assert_every_case_agrees(&candle_core::Device::Cpu, true)
}
