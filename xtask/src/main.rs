//! Development tasks: `cargo xtask --help`.

mod architecture;
mod demo;
mod ebpf;
mod fuzz;
mod package;
mod shell;
mod suite;
mod tools;

use anyhow::Result;
use clap::Parser;

use crate::architecture::Architecture;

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
    /// Regenerate the layouts of PyTorch's objects from each release's headers
    TorchLayouts,
    /// Test `explain` on the oldest and a middle release of PyTorch too
    TorchReleases,
    /// Run benchmarks, and print the figures of docs/performance.md
    Bench {
        /// Passed to bench/run.py: names of benchmarks
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Boot Debian's Linux 6.1 and 6.12 in QEMU, and watch the whole host there
    Vm {
        /// How many malloc windows each self-checking job goes through
        #[arg(long, default_value_t = 2)]
        windows: u32,
        /// And how many times the daemon is killed during one
        #[arg(long, default_value_t = 2)]
        kills: u32,
    },
    /// Build for arm64, and do the same on a kernel with 64 KiB pages, with PyTorch too
    Arm64,
    /// Install the .deb in a Debian guest, and have its systemd unit find a leak there
    Unit,
    /// Record the programs of tests/cases anew, for the tests that replay them
    Record {
        /// All of them if none is named
        names: Vec<String>,
    },
    /// On a host with a GPU: compare a real CUDA leak's report with nvidia-smi and PyTorch
    Gpu,
    /// Run each fuzz target
    Fuzz {
        /// For each target
        #[arg(long, default_value_t = 180)]
        seconds: u32,
    },
    /// Build the wheel, and with it the binary that the other tasks run
    Wheel,
    /// Build a wheel, a .deb and a tarball in target/package
    Package {
        /// For another processor than this host's, in target/package-ARCH
        #[arg(long, value_enum, default_value_t = Architecture::HOST)]
        arch: Architecture,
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
        Task::TorchLayouts => suite::torch_layouts(),
        Task::TorchReleases => suite::torch_releases(),
        Task::Bench { arguments } => suite::bench(&arguments),
        Task::Vm { windows, kills } => suite::vm(windows, kills),
        Task::Record { names } => suite::record(&names),
        Task::Unit => suite::unit(),
        Task::Gpu => suite::gpu(),
        Task::Fuzz { seconds } => fuzz::run_all(seconds),
        Task::Wheel => package::wheel(Architecture::HOST).map(drop),
        Task::Package { arch } => package::build(arch),
        Task::Arm64 => suite::arm64(),
    }
}
