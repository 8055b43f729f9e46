//! Each check on a kernel fires on a broken one, and stays quiet on its repaired twin.

use std::path::Path;

use flash_attn_hip_sim::{Chip, Fault, HostCode, Kind, Memory};

/// The 128 dwords of fresh memory after the kernel has run.
fn run(arch: &str, symbol: &str, broken: bool) -> Result<[u32; 128], Fault> {
    let (family, file, lds_bytes) = match arch {
        "sm_90" => ("sm90", "broken_wgmma.hip", 4096),
        "gfx1101" => ("gfx11", "broken.hip", 2048),
        _ => (arch, "broken.hip", 2048),
    };
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/kernels").join(file);
    let defines = [format!("-DFLASH_FAMILY_HEADER=\"arch/{family}.h\"")];
    let mut memory = Memory::default();
    let data = memory.allocate(512).unwrap();
    let argument = [data as u64, broken.into()];
    // SAFETY: the kernels go through the checked header and take this argument, and the
    // allocation holds the 128 dwords that are read.
    unsafe {
        let code = HostCode::build(&source, &defines, &Chip::new(arch).unwrap())?;
        code.launch(symbol, [1; 3], 128, lds_bytes, bytemuck::bytes_of(&argument))?.run(&memory)?;
        Ok(*std::ptr::with_exposed_provenance(data))
    }
}

macro_rules! caught {
    ($($kernel:ident on $arch:literal => $kind:ident,)*) => {$(
        #[test]
        fn $kernel() {
            run($arch, stringify!($kernel), false).unwrap();
            let fault = run($arch, stringify!($kernel), true).unwrap_err();
            assert_eq!(fault.kind, Kind::$kind, "{fault}");
            assert!(fault.message.starts_with(stringify!($kernel)), "{fault}");
        }
    )*};
}

caught! {
    read_past_allocation on "gfx90a" => OutOfBounds,
    buffer_past_allocation on "gfx90a" => OutOfBounds,
    misaligned_buffer on "gfx90a" => Misaligned,
    write_past_lds on "gfx90a" => OutOfBounds,
    read_before_barrier on "gfx90a" => LdsRace,
    trust_the_wave on "gfx90a" => LdsRace,
    overwrite_before_barrier on "gfx90a" => LdsRace,
    wave_skips_barrier on "gfx90a" => DivergentBarrier,
    lane_skips_barrier on "gfx90a" => DivergentBarrier,
    different_barriers on "gfx90a" => DivergentBarrier,
    read_before_wait on "gfx950" => MissingWait,
    wait_without_barrier on "gfx950" => LdsRace,
    end_before_wait on "gfx950" => MissingWait,
    varying_scalar on "gfx90a" => DivergentWave,
    varying_quad on "gfx90a" => DivergentWave,
    partial_matrix_product on "gfx90a" => DivergentWave,
    unrepeated_operand on "gfx1101" => DivergentWave,
    product_of_unpublished_lds on "sm_90" => MissingWait,
    wave_skips_a_shared_product on "sm_90" => DivergentWave,
}

#[test]
fn a_barrier_passes_values_between_waves() {
    let values = run("gfx90a", "read_before_barrier", false).unwrap();
    assert_eq!(values, std::array::from_fn(|thread| thread as u32 ^ 64));
}

#[test]
fn fresh_memory_and_lds_hold_nan_in_every_dtype() {
    for kernel in ["wave_skips_barrier", "read_fresh_lds"] {
        for bits in run("gfx90a", kernel, false).unwrap() {
            assert!(f32::from_bits(bits).is_nan());
            assert!(half::f16::from_bits(bits as u16).is_nan());
            assert!(half::bf16::from_bits(bits as u16).is_nan());
        }
    }
}

#[test]
fn only_gfx90a_flushes_subnormals() {
    let product = |arch| f32::from_bits(run(arch, "multiply_subnormals", false).unwrap()[0]);
    assert_eq!(product("gfx90a"), 0.0);
    assert_eq!(product("gfx950"), 16.0 * 2f32.powi(-48));
    assert_eq!(product("gfx1101"), 16.0 * 2f32.powi(-48));
}
