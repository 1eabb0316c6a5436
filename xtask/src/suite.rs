//! Tests, lints and benchmarks.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::shell::{self, as_root, cargo, run};
use crate::{ebpf, tools};

/// promtool, other allocators, a static libc, and Debian's stripped static CPython.
const TEST_PACKAGES: [&str; 8] = [
    "prometheus",
    "libjemalloc2",
    "libtcmalloc-minimal4",
    "libmimalloc2.0",
    "musl-tools",
    "g++",
    "python3",
    "util-linux",
];

/// The test environment's Python, as root, told where the binary and the cache are.
fn test_python() -> Result<Command> {
    let mut python = as_root(tools::python_environment()?.join("python"));
    python.env("LEAKWATCH", shell::build_leakwatch()?).env("LEAKWATCH_CACHE", tools::cache());
    python.env("PYTHONDONTWRITEBYTECODE", "1");
    Ok(python)
}

pub fn test(pytest_arguments: &[String]) -> Result<()> {
    tools::debian_packages(&TEST_PACKAGES)?;
    tools::interpreters()?;
    if pytest_arguments.is_empty() {
        run(&mut cargo("test --release --locked --workspace"))?;
    }
    run(test_python()?.args(["-m", "pytest"]).args(pytest_arguments))
}

pub fn bench(arguments: &[String]) -> Result<()> {
    run(test_python()?.arg("tests/bench/overhead.py").args(arguments))
}

pub fn python_offsets(arguments: &[&str]) -> Result<()> {
    let interpreters = tools::interpreters()?;
    let newest = interpreters.last().map_or(Path::new("python3"), |python| python);
    run(Command::new(newest).arg("xtask/python_offsets.py").args(arguments).args(&interpreters))
}

pub fn lint() -> Result<()> {
    run(&mut cargo("fmt --all --check"))?;
    run(cargo("fmt --check").current_dir("leakwatch-ebpf"))?;
    run(&mut cargo("clippy --locked --workspace --all-targets -- --deny warnings"))?;
    ebpf::clippy()?;
    ebpf::check()?;
    python_offsets(&["--check"])?;
    let bin = tools::python_environment()?;
    run(Command::new(bin.join("ruff")).arg("check"))?;
    run(&mut Command::new(bin.join("mypy")))
}
