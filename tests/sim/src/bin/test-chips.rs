//! Prints the chips that `scripts/test` simulates: those that get every test, and then the others.

#[path = "../../../../src/gpu/table/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the library uses the rest")]
mod table;

fn main() {
    let [tested, sampled] = [false, true].map(|is_sampled| {
        let families = table::FAMILIES
            .iter()
            .chain([&table::HOPPER])
            .filter(|family| family.is_sampled == is_sampled);
        families.map(|family| family.test_chip).collect::<Vec<_>>().join(",")
    });
    println!("{tested} {sampled}");
}
