//! The library folds a grid only above two million blocks, which is too many to simulate. This
//! folds a small one.

use std::path::Path;

use flash_attn_hip_sim::{Chip, HostCode, Memory};

const UNWRITTEN: [u32; 2] = [u32::MAX; 2];

#[test]
fn blocks_count_along_the_rows_and_a_spare_one_does_nothing() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/kernels/folded.hip");
    let defines = ["-DFLASH_FAMILY_HEADER=\"arch/gfx90a.h\"".into()];
    let mut memory = Memory::default();
    let data = memory.allocate(size_of::<[[u32; 2]; 6]>()).unwrap();
    let (width, blocks) = (3u32, 5);
    let argument = [data as u64, bytemuck::cast([width, blocks])];
    // SAFETY: the kernel goes through the checked header and takes this argument, and the
    // allocation holds the six pairs that are read.
    let places: [[u32; 2]; 6] = unsafe {
        let code = HostCode::build(&source, &defines, &Chip::new("gfx90a").unwrap()).unwrap();
        let launch = code.launch("folded", [width, 2, 1], 64, 0, bytemuck::bytes_of(&argument));
        launch.unwrap().run(&memory).unwrap();
        *std::ptr::with_exposed_provenance(data)
    };
    assert_eq!(places, [[0, 0], [1, 0], [2, 0], [0, 1], [1, 1], UNWRITTEN]);
}
