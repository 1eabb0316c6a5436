//! `cargo xtask package`: a wheel, and a .deb and a tarball of the same files, in `target/package`.
//!
//! The files are listed in `leakwatch/Cargo.toml`, and the package's scripts lie in `deploy/debian`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::architecture::Architecture;
use crate::shell::{self, cargo, run};
use crate::tools;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const CARGO_DEB: &str = "cargo-deb@3.8.0";

/// Another processor's packages lie apart, so that the tests find only the host's.
fn out(architecture: Architecture) -> PathBuf {
    shell::target_directory().join(match architecture {
        Architecture::HOST => "package".into(),
        other => format!("package-{}", other.name()),
    })
}

/// Builds the wheel, and returns the path of its binary: the one that every package has, and that the tests run.
pub fn wheel(architecture: Architecture) -> Result<PathBuf> {
    let bin = tools::packaging_environment()?;
    let path = format!("{}:{}", bin.display(), std::env::var("PATH")?);
    let flags = "build --quiet --release --locked --zig --compatibility manylinux2014 --target";
    let mut maturin = Command::new(bin.join("maturin"));
    maturin
        .args(flags.split(' '))
        .args([&architecture.target(), "--out"])
        .arg(out(architecture))
        .env("PATH", path);
    if architecture != Architecture::HOST {
        // The sources that the kernel programs need anyway spare installing a second standard library.
        maturin
            .arg("-Zbuild-std")
            .env("RUSTC_BOOTSTRAP", "1")
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", tools::rust_sources()?);
    }
    run(&mut maturin)?;
    Ok(shell::target_directory()
        .join(architecture.target())
        .join("release/leakwatch"))
}

fn cargo_deb() -> Result<PathBuf> {
    // It runs strip and xz.
    tools::debian_packages(&["binutils", "xz-utils"])?;
    let root = tools::cache().join(CARGO_DEB);
    let program = root.join("bin/cargo-deb");
    if !program.exists() {
        // Those programs do the heavy work, so the build that compiles fastest will do.
        let mut install = cargo(
            "install --locked --debug --no-default-features --config profile.dev.debug=false",
        );
        run(install.arg(CARGO_DEB).arg("--root").arg(&root))?;
    }
    Ok(program)
}

/// The manual pages and the shell completions.
fn generate_manual(binary: &Path, folder: &Path) -> Result<()> {
    let _ = fs::remove_dir_all(folder);
    fs::create_dir_all(folder)?;
    run(Command::new(binary).arg("manual").arg(folder))?;
    run(Command::new("sh")
        .args(["-c", "gzip -9n *.1"])
        .current_dir(folder))
}

pub fn build(architecture: Architecture) -> Result<()> {
    let out = out(architecture);
    let _ = fs::remove_dir_all(&out);
    let binary = wheel(architecture)?;
    let runnable = match architecture {
        Architecture::HOST => binary.clone(),
        other => {
            let name = other.name().replace('_', "-");
            tools::debian_packages(&[&format!("binutils-{name}-linux-gnu")])?;
            wheel(Architecture::HOST)?
        }
    };
    generate_manual(&runnable, &binary.with_file_name("manual"))?;

    let deb = out.join(format!(
        "leakwatch_{VERSION}_{}.deb",
        architecture.debian_name()
    ));
    let flags = [
        "--package",
        "leakwatch",
        "--locked",
        "--no-build",
        "--strip",
        "--target",
        &architecture.target(),
        "--output",
    ];
    run(Command::new(cargo_deb()?).args(flags).arg(&deb))?;

    let name = format!("leakwatch-{VERSION}-{}-linux", architecture.name());
    let tarball = out.join(format!("{name}.tar.gz"));
    run(Command::new("dpkg-deb")
        .arg("--extract")
        .arg(&deb)
        .arg(out.join(&name)))?;
    run(Command::new("tar")
        .args(["--owner=0", "--group=0", "-czf"])
        .arg(&tarball)
        .arg(&name)
        .current_dir(&out))?;
    fs::remove_dir_all(out.join(name))?;
    println!("{}", tarball.display());
    Ok(())
}
