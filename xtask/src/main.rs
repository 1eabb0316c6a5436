//! Development tasks: `cargo xtask --help`.

mod demo;
mod ebpf;
mod shell;
mod suite;
mod tools;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
enum Task {
    /// Build leakwatch, start a program that leaks, and print its report
    Demo,
    /// Install what the tests need into a cache, then run them (as root, through sudo if need be)
    Test {
        /// Run only the end-to-end tests, passing these arguments to pytest
        #[arg(last = true)]
        pytest_arguments: Vec<String>,
    },
    /// Run rustfmt, clippy, ruff and mypy, and check that generated files are current
    Lint,
    /// Rebuild the committed object file of the kernel programs
    Ebpf {
        /// Only check that the committed object was built from today's sources
        #[arg(long)]
        check: bool,
    },
    /// Regenerate the CPython struct offsets from each version's headers
    PythonOffsets,
    /// Measure the slowdown that `leakwatch inspect` causes
    Bench {
        /// Passed to tests/bench/overhead.py
        #[arg(last = true)]
        arguments: Vec<String>,
    },
}

fn main() -> Result<()> {
    std::env::set_current_dir(shell::workspace())?;
    match Task::parse() {
        Task::Demo => demo::run(),
        Task::Test { pytest_arguments } => suite::test(&pytest_arguments),
        Task::Lint => suite::lint(),
        Task::Ebpf { check: true } => ebpf::check(),
        Task::Ebpf { check: false } => ebpf::rebuild(),
        Task::PythonOffsets => suite::python_offsets(&[]),
        Task::Bench { arguments } => suite::bench(&arguments),
    }
}
