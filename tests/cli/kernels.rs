//! `kernels`.

use std::fs;

use flash_attn_hip::code_objects;

use crate::common;
use crate::shell::Shell;

#[test]
fn it_lists_and_dumps_every_kernel() {
    let shell = Shell::new();
    if code_objects().is_empty() {
        shell.refuses("kernels --dump objects", 3, &["no GPU kernels", "FLASH_ATTN_HIP_ARCHS"]);
        return common::skip("in part: this build has no GPU kernels");
    }
    let (report, table) = (shell.json("kernels --dump new/objects"), shell.text("kernels"));
    let mut listed = report["kernels"].as_array().unwrap().iter();
    for object in code_objects() {
        for kernel in object.kernels {
            let entry = listed.next().unwrap();
            assert_eq!(entry["symbol"], kernel.symbol);
            assert_eq!(entry["vector_registers"].as_u64(), kernel.vector_registers.map(u64::from));
            assert_eq!(entry["lds_bytes"], kernel.lds_bytes);
            assert_eq!(entry["scratch_bytes"].as_u64(), kernel.scratch_bytes.map(u64::from));

            let file = entry["file"].as_str().unwrap();
            assert!(file.starts_with(object.arch), "{file}");
            assert!(fs::read(shell.path("new/objects").join(file)).unwrap() == object.bytes);
            let is_its_row =
                |row: &str| row.starts_with(object.arch) && row.contains(kernel.symbol);
            assert!(table.lines().any(is_its_row), "{table}");
        }
    }
    assert_eq!(listed.next(), None);

    fs::write(shell.path("taken"), "").unwrap();
    shell.refuses("kernels --dump taken", 3, &["cannot write taken"]);
}
