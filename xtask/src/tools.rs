//! Installs what the tests and the probe build need. All but Debian's packages go into a cache.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::shell::{self, as_root, cargo, output, run};

pub const PYTHON_VERSIONS: [&str; 10] = [
    "3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.13t", "3.14", "3.14t", "3.15",
];
const LLVM_BIN: &str = "/usr/lib/llvm-22/bin";

pub fn cache() -> PathBuf {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    variable("LEAKWATCH_CACHE").unwrap_or_else(|| {
        let home_cache = variable("HOME").unwrap_or_default().join(".cache");
        variable("XDG_CACHE_HOME")
            .unwrap_or(home_cache)
            .join("leakwatch")
    })
}

pub fn debian_packages(names: &[&str]) -> Result<()> {
    let installed = |name: &&str| {
        output(Command::new("dpkg-query").args([
            "--show",
            "--showformat=${db:Status-Status}",
            name,
        ]))
        .is_some_and(|status| status == "installed")
    };
    // Two tasks may run at once, and apt does not wait for itself.
    fs::create_dir_all(cache())?;
    let turn = fs::File::create(cache().join("apt.lock"))?;
    turn.lock()?;
    if names.iter().all(installed) {
        return Ok(());
    }
    run(as_root("apt-get").arg("update"))
        .with_context(|| format!("these Debian packages are needed: {}", names.join(" ")))?;
    let install = ["install", "--yes", "--no-install-recommends"];
    run(as_root("apt-get")
        .env("DEBIAN_FRONTEND", "noninteractive")
        .args(install)
        .args(names))
}

/// The `bin` folder of an environment with the packages of `tests/requirements.txt`.
pub fn python_environment() -> Result<PathBuf> {
    environment("torch", "tests/requirements.txt")
}

/// The same for maturin and Zig, which links against an old glibc.
pub fn packaging_environment() -> Result<PathBuf> {
    environment("packaging", "xtask/requirements.txt")
}

fn environment(name: &str, requirements: &str) -> Result<PathBuf> {
    let environment = cache().join(name);
    let (wanted, stamp) = (
        shell::workspace().join(requirements),
        environment.join("requirements.txt"),
    );
    if fs::read(&stamp).ok() != Some(fs::read(&wanted)?) {
        debian_packages(&["python3-venv"])?;
        run(Command::new("python3")
            .args(["-m", "venv"])
            .arg(&environment))?;
        run(Command::new(environment.join("bin/pip"))
            .args(["install", "--quiet", "--requirement"])
            .arg(&wanted))?;
        fs::copy(wanted, stamp)?;
    }
    Ok(environment.join("bin"))
}

fn conda_package(prefix: &Path, arguments: &[&str]) -> Result<()> {
    let manager = ["micromamba", "mamba", "conda"]
        .into_iter()
        .find(|name| output(Command::new(name).arg("--version")).is_some())
        .context("micromamba, mamba or conda is needed to fetch from conda-forge: install one and put it on PATH")?;
    let create = [
        "create",
        "--yes",
        "--quiet",
        "--channel",
        "conda-forge",
        "--prefix",
    ];
    run(Command::new(manager)
        .args(create)
        .arg(prefix)
        .args(arguments))
}

pub fn helm() -> Result<()> {
    let prefix = cache().join("helm");
    if prefix.join("bin/helm").exists() {
        Ok(())
    } else {
        conda_package(&prefix, &["kubernetes-helm"])
    }
}

/// One real interpreter of each supported version.
pub fn interpreters() -> Result<Vec<PathBuf>> {
    let install = |version: &&str| {
        let prefix = cache().join(format!("python-{version}"));
        let python = prefix.join("bin/python");
        if !python.exists() {
            let name = if version.ends_with('t') {
                "python-freethreading"
            } else {
                "python"
            };
            conda_package(
                &prefix,
                &[&format!("{name}={}", version.trim_end_matches('t'))],
            )?;
        }
        Ok(python)
    };
    PYTHON_VERSIONS.iter().map(install).collect()
}

/// The interpreters of environments with older releases of PyTorch, about 5 GB each.
pub fn older_torches() -> Result<Vec<PathBuf>> {
    interpreters()?;
    let install = |(torch, python, numpy): (&str, &str, &str)| {
        let environment = cache().join(format!("torch-{torch}"));
        run(
            Command::new(cache().join(format!("python-{python}/bin/python")))
                .args(["-m", "venv"])
                .arg(&environment),
        )?;
        run(Command::new(environment.join("bin/pip")).args([
            "install",
            "--quiet",
            &format!("torch=={torch}.0"),
            numpy,
        ]))?;
        Ok(environment.join("bin/python"))
    };
    [("2.1", "3.8", "numpy<2"), ("2.8", "3.13", "numpy")]
        .into_iter()
        .map(install)
        .collect()
}

/// Unpacks Debian's newest build of each guest kernel as `kernel-VERSION` in the cache.
pub fn guest_kernels() -> Result<()> {
    let missing: Vec<_> = ["6.1", "6.12"]
        .into_iter()
        .filter(|version| !cache().join(format!("kernel-{version}")).exists())
        .collect();
    if !missing.is_empty() {
        run(as_root("apt-get").arg("update"))?;
    }
    for version in missing {
        let fetch = r#"set -e; mkdir -p "$2.parts"; cd "$2.parts"
            apt-get download "$(apt-cache search --names-only "^linux-image-$1\.[^a-z]*(deb.*)?-cloud-amd64$" | cut -d' ' -f1 | sort -V | tail -1)"
            dpkg-deb --fsys-tarfile *.deb | tar -x ./boot; mv boot/vmlinuz-* "$2"; rm -r "$2.parts""#;
        let fetched = run(Command::new("sh")
            .args(["-c", fetch, "-", version])
            .arg(cache().join(format!("kernel-{version}"))));
        fetched.with_context(|| {
            format!("Linux {version} comes from Debian 12's packages, with its security updates")
        })?;
    }
    Ok(())
}

/// PATH with bpf-linker and its LLVM on it.
pub fn path_with_bpf_linker() -> Result<String> {
    let root = cache().join("bpf-linker");
    let path = format!(
        "{}:{LLVM_BIN}:{}",
        root.join("bin").display(),
        env::var("PATH")?
    );
    debian_packages(&["llvm-22-dev"])?;
    if !root.join("bin/bpf-linker").exists() {
        let install =
            "install bpf-linker@0.13.0 --locked --no-default-features --features llvm-22 --root";
        run(cargo(install).arg(&root).env("PATH", &path))?;
    }
    Ok(path)
}

/// The sources of `core`, which must be compiled for the BPF target.
pub fn rust_sources() -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let sysroot =
        output(Command::new("rustc").args(["--print", "sysroot"])).context("cannot run rustc")?;
    let version = output(Command::new("rustc").arg("--version")).context("cannot run rustc")?;
    let version = version
        .split(' ')
        .nth(1)
        .context("rustc printed no version")?;
    let prefix = cache().join(format!("rust-src-{version}"));
    let candidates = [Path::new(&sysroot).join(LIBRARY), prefix.join(LIBRARY)];
    if !candidates.iter().any(|folder| folder.exists())
        && output(Command::new("rustup").args(["component", "add", "rust-src"])).is_none()
    {
        conda_package(&prefix, &["--no-deps", &format!("rust-src={version}")])?;
    }
    let found = candidates.into_iter().find(|folder| folder.exists());
    ensure!(
        found.is_some(),
        "the Rust sources are missing: run `rustup component add rust-src`"
    );
    Ok(found.unwrap_or_default())
}
