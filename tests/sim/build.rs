//! Records the target, which `cc` needs when it compiles a kernel at its first launch.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-env=TARGET={}", std::env::var("TARGET").expect("Cargo sets TARGET"));
}
