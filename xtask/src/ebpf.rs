//! Builds the kernel programs. Their object is committed so that `cargo install` needs only stable Rust.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use crate::architecture::Architecture;
use crate::shell::{self, cargo, run};
use crate::tools;

/// Builds differ by the paths in their debug info, so staleness is judged by a digest of the inputs.
const DIGEST: &str = "leakwatch/src/probes/leakwatch.bpf.sha256";

fn object(architecture: Architecture) -> PathBuf {
    format!(
        "leakwatch/src/probes/leakwatch.{}.bpf.o",
        architecture.name()
    )
    .into()
}

fn bpf_cargo(subcommand: &str, architecture: Architecture) -> Result<Command> {
    let sources = tools::rust_sources()?;
    let cargo_home =
        std::env::var("CARGO_HOME").or(std::env::var("HOME").map(|home| home + "/.cargo"))?;
    let mut flags = vec![
        format!(r#"--cfg=bpf_target_arch="{}""#, architecture.name()),
        "-Clink-arg=--btf".to_owned(),
    ];
    // BTF carries source paths, which must not be this machine's.
    let mut private = vec![shell::workspace().to_owned(), sources.clone()];
    private.extend(
        fs::read_dir(cargo_home + "/registry/src")?
            .flatten()
            .map(|registry| registry.path()),
    );
    flags.extend(
        private
            .iter()
            .map(|path| format!("--remap-path-prefix={}=.", path.display())),
    );
    let mut command = cargo(subcommand);
    command
        .args([
            "--release",
            "--locked",
            "--target",
            "bpfel-unknown-none",
            "-Zbuild-std=core",
            "--target-dir",
        ])
        .arg(shell::target_directory().join("ebpf"))
        .current_dir("leakwatch-ebpf")
        .env("PATH", tools::path_with_bpf_linker()?)
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", sources)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    Ok(command)
}

pub fn rebuild() -> Result<()> {
    let built = shell::target_directory().join("ebpf/bpfel-unknown-none/release/leakwatch-ebpf");
    let path = tools::path_with_bpf_linker()?;
    for architecture in Architecture::ALL {
        run(&mut bpf_cargo("build", architecture)?)?;
        run(Command::new("llvm-objcopy")
            .env("PATH", &path)
            .arg("--strip-debug")
            .arg(&built)
            .arg(object(architecture)))?;
    }
    Ok(fs::write(DIGEST, digest()?)?)
}

pub fn check() -> Result<()> {
    ensure!(
        fs::read_to_string(DIGEST)? == digest()?,
        "the kernel programs' objects are stale: run `cargo xtask ebpf` and commit them"
    );
    Ok(())
}

pub fn clippy() -> Result<()> {
    Architecture::ALL.into_iter().try_for_each(|architecture| {
        run(bpf_cargo("clippy", architecture)?.args(["--", "--deny", "warnings"]))
    })
}

fn digest() -> Result<String> {
    let mut inputs = ["leakwatch-ebpf/Cargo.toml", "leakwatch-ebpf/Cargo.lock"]
        .map(PathBuf::from)
        .to_vec();
    inputs.extend(Architecture::ALL.map(object));
    for folder in [
        "leakwatch-ebpf/src",
        "leakwatch-common/src",
        "leakwatch-common/src/arch",
    ] {
        inputs.extend(
            fs::read_dir(folder)?
                .flatten()
                .map(|entry| entry.path())
                .filter(|path| path.is_file()),
        );
    }
    inputs.sort();
    let mut hasher = Sha256::new();
    for input in inputs {
        hasher.update(fs::read(input)?);
    }
    Ok(hasher
        .finalize()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect::<String>()
        + "\n")
}
