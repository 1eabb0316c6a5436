//! Tests, lints and benchmarks.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::architecture::Architecture;
use crate::shell::{as_root, cargo, run};
use crate::{ebpf, package, tools};

const TEST_PACKAGES: [&str; 13] = [
    "chromium",
    "g++",
    "golang-go",
    "libjemalloc2",
    "libmimalloc2.0",
    "libtcmalloc-minimal4",
    "musl-tools",
    "openssl",
    "prometheus",
    "python3",
    "systemd",
    "tmux",
    "util-linux",
];
const VM_PACKAGES: [&str; 6] = [
    "busybox-static",
    "cpio",
    "g++",
    "golang-go",
    "python3",
    "qemu-system-x86",
];

const ARM64_PACKAGES: [&str; 10] = [
    "bc",
    "bison",
    "cpio",
    "dwarves",
    "flex",
    "g++-aarch64-linux-gnu",
    "golang-go",
    "libelf-dev",
    "mmdebstrap",
    "qemu-system-arm",
];

/// The test environment's Python, as root, told where the binary and the cache are.
fn test_python() -> Result<Command> {
    let mut python = as_root(tools::python_environment()?.join("python"));
    python
        .env("LEAKWATCH", package::wheel(Architecture::HOST)?)
        .env("LEAKWATCH_CACHE", tools::cache());
    python.env("PYTHONDONTWRITEBYTECODE", "1");
    Ok(python)
}

pub fn test(pytest_arguments: &[String]) -> Result<()> {
    tools::debian_packages(&TEST_PACKAGES)?;
    tools::interpreters()?;
    tools::helm()?;
    if pytest_arguments.is_empty() {
        run(&mut cargo("test --locked --lib"))?;
    }
    package::build(Architecture::HOST)?;
    let pytest = |arguments: &[&str]| run(test_python()?.args(["-m", "pytest"]).args(arguments));
    if !pytest_arguments.is_empty() {
        return pytest(
            &pytest_arguments
                .iter()
                .map(String::as_str)
                .collect::<Vec<_>>(),
        );
    }
    // Tests that keep a CPU busy would starve the paced programs of the others.
    pytest(&["-m", "not busy"]).and(pytest(&["-m", "busy", "--numprocesses", "2"]))
}

pub fn vm(windows: u32, kills: u32) -> Result<()> {
    tools::debian_packages(&VM_PACKAGES)?;
    tools::guest_kernels()?;
    let tests = [
        "-m",
        "pytest",
        "--numprocesses",
        "2",
        "--dist",
        "loadgroup",
        "-rP",
        "-m",
        "not arm64",
        "tests/vm/test_kernels.py",
    ];
    run(test_python()?
        .env("LEAKWATCH_WINDOWS", windows.to_string())
        .env("LEAKWATCH_KILLS", kills.to_string())
        .args(tests))
}

pub fn unit() -> Result<()> {
    tools::debian_packages(&[&VM_PACKAGES[..], &["mmdebstrap"]].concat())?;
    tools::guest_kernels()?;
    package::build(Architecture::HOST)?;
    run(test_python()?.args([
        "-m",
        "pytest",
        "--numprocesses",
        "0",
        "-rP",
        "tests/vm/unit",
    ]))
}

pub fn arm64() -> Result<()> {
    tools::debian_packages(&ARM64_PACKAGES)?;
    python_offsets(&["--check", "--cross-compiler", "aarch64-linux-gnu-gcc"])?;
    let kernel = tools::cache().join("kernel-6.12-arm64-64k");
    if !kernel.exists() {
        run(Command::new("tests/vm/arm64/build_kernel.sh").arg(kernel))?;
    }
    package::build(Architecture::Aarch64)?;
    run(test_python()?
        .envs([("LEAKWATCH_WINDOWS", "2"), ("LEAKWATCH_KILLS", "2")])
        .args("-m pytest --numprocesses 2 --dist loadgroup -rP -m arm64 tests/vm/arm64 tests/vm/test_kernels.py".split(' ')))
}

pub fn record(names: &[String]) -> Result<()> {
    run(test_python()?.arg("tests/recordings/record.py").args(names))
}

pub fn gpu() -> Result<()> {
    run(test_python()?.args(["-m", "pytest", "--numprocesses", "0", "-rP", "tests/gpu"]))
}

pub fn bench(arguments: &[String]) -> Result<()> {
    tools::debian_packages(&["heaptrack"])?;
    run(test_python()?.arg("bench/run.py").args(arguments))
}

pub fn python_offsets(arguments: &[&str]) -> Result<()> {
    let interpreters = tools::interpreters()?;
    let newest = interpreters
        .last()
        .map_or(Path::new("python3"), |python| python);
    run(Command::new(newest)
        .arg("xtask/python_offsets.py")
        .args(arguments)
        .args(&interpreters))
}

pub fn torch_layouts() -> Result<()> {
    tools::debian_packages(&["g++"])?;
    run(Command::new(tools::python_environment()?.join("python")).arg("xtask/torch_layouts.py"))
}

pub fn torch_releases() -> Result<()> {
    for python in tools::older_torches()? {
        let tests = ["-m", "pytest", "tests/test_explain.py", "-m", "torch"];
        run(test_python()?
            .env("LEAKWATCH_TORCH_PYTHON", python)
            .args(tests))?;
    }
    Ok(())
}

pub fn lint() -> Result<()> {
    run(&mut cargo("fmt --all --check"))?;
    ["leakwatch-ebpf", "fuzz"]
        .into_iter()
        .try_for_each(|folder| run(cargo("fmt --check").current_dir(folder)))?;
    run(&mut cargo(
        "clippy --locked --workspace --all-targets -- --deny warnings",
    ))?;
    ebpf::clippy()?;
    ebpf::check()?;
    python_offsets(&["--check"])?;
    let bin = tools::python_environment()?;
    run(Command::new(bin.join("python")).arg("xtask/import_circles.py"))?;
    run(Command::new(bin.join("ruff")).arg("check"))?;
    run(&mut Command::new(bin.join("mypy")))
}
