//! `cargo xtask fuzz`: each target in `fuzz/` in turn.

use std::process::Command;

use anyhow::Result;

use crate::shell::{self, as_root, cargo, run};
use crate::tools;

pub fn run_all(seconds: u32) -> Result<()> {
    let installed = tools::cache().join("cargo-fuzz");
    if !installed.join("bin/cargo-fuzz").exists() {
        run(cargo("install cargo-fuzz --locked --root").arg(&installed))?;
    }
    // The parsers are safe Rust: overflow checks find their faults, and a sanitizer would only slow them.
    let build = [
        "build",
        "--sanitizer",
        "none",
        "--release",
        "--codegen-units",
        "16",
    ];
    run(Command::new(installed.join("bin/cargo-fuzz"))
        .args(build)
        .env_remove("CARGO_TARGET_DIR"))?;
    for source in std::fs::read_dir("fuzz/fuzz_targets")?.flatten() {
        let name = source.path().file_stem().unwrap_or_default().to_owned();
        let (built, corpus) = (
            shell::workspace().join("fuzz/target"),
            shell::workspace().join("fuzz/target/corpus").join(&name),
        );
        std::fs::create_dir_all(&corpus)?;
        if name == "elf_file" {
            // Mutation alone would never arrive at a valid file.
            run(Command::new("cc")
                .args(["@binary.flags", "-o"])
                .arg(corpus.join("seed"))
                .current_dir("fuzz/seeds")
                .env("PWD", "/proc/self/cwd"))?;
        }
        let mut fuzzer = as_root(
            built
                .join(crate::architecture::Architecture::HOST.target())
                .join("release")
                .join(name),
        );
        fuzzer.args([
            format!("-max_total_time={seconds}"),
            "-timeout=10".into(),
            "-verbosity=0".into(),
            "-print_final_stats=1".into(),
        ]);
        run(fuzzer
            .arg(format!(
                "-dict={}/fuzz/words.dict",
                shell::workspace().display()
            ))
            .arg(corpus)
            .current_dir(built))?;
    }
    Ok(())
}
