//! `cargo xtask package`: a wheel, and a .deb and a tarball of the same files, in `target/package`.
//!
//! The files are listed in `leakwatch/Cargo.toml`, and the package's scripts lie in `deploy/debian`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::shell::{self, cargo, run};
use crate::tools;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const CARGO_DEB: &str = "cargo-deb@3.8.0";

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn out() -> PathBuf {
    shell::target_directory().join("package")
}

/// Builds the wheel, and returns the path of its binary: the one that every package has, and that the tests run.
pub fn wheel() -> Result<PathBuf> {
    let bin = tools::packaging_environment()?;
    let path = format!("{}:{}", bin.display(), std::env::var("PATH")?);
    let flags = "build --quiet --release --locked --zig --compatibility manylinux2014 --target";
    run(Command::new(bin.join("maturin"))
        .args(flags.split(' '))
        .args([TARGET, "--out"])
        .arg(out())
        .env("PATH", path))?;
    Ok(shell::target_directory()
        .join(TARGET)
        .join("release/leakwatch"))
}

fn cargo_deb() -> Result<PathBuf> {
    // It runs dpkg-shlibdeps, strip and xz.
    tools::debian_packages(&["binutils", "dpkg-dev", "xz-utils"])?;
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
fn generate_manual(binary: &Path) -> Result<()> {
    let folder = binary.with_file_name("manual");
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder)?;
    run(Command::new(binary).arg("manual").arg(&folder))?;
    run(Command::new("sh")
        .args(["-c", "gzip -9n *.1"])
        .current_dir(folder))
}

pub fn build() -> Result<()> {
    let out = out();
    let _ = fs::remove_dir_all(&out);
    generate_manual(&wheel()?)?;

    let deb = out.join(format!("leakwatch_{VERSION}_amd64.deb"));
    let flags = [
        "--package",
        "leakwatch",
        "--locked",
        "--no-build",
        "--strip",
        "--target",
        TARGET,
        "--output",
    ];
    run(Command::new(cargo_deb()?).args(flags).arg(&deb))?;

    let name = format!("leakwatch-{VERSION}-x86_64-linux");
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
