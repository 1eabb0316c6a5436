//! Finds why a running job's memory grows.

fn main() -> std::process::ExitCode {
    leakwatch::cli::main()
}
