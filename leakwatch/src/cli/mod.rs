//! The command line: parses it, and sets up whatever does the work.

mod daemon;
mod inspect;
mod output;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use crate::{api, doctor, render};

/// Finds why a running job's memory grows, without restarting, editing or noticeably slowing it.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Report on a running process and its descendants
    Inspect(inspect::Arguments),
    /// Watch the host, export Prometheus metrics and answer queries
    Daemon(daemon::Arguments),
    /// Say what works on this host, and how to mend what does not
    Doctor {
        #[command(flatten)]
        socket: Socket,
        /// NVIDIA's management library [default: libnvidia-ml.so.1]
        #[arg(long, value_name = "PATH")]
        nvml_library: Option<PathBuf>,
    },
}

#[derive(Args)]
struct Socket {
    /// The daemon's query socket
    #[arg(long = "socket", value_name = "PATH", default_value = api::DEFAULT_SOCKET)]
    path: PathBuf,
}

pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    env_logger::Builder::from_env(env_logger::Env::new().filter_or("LEAKWATCH_LOG", "leakwatch=info"))
        .format(|out, record| writeln!(out, "leakwatch: {}", render::printable(&record.args().to_string())))
        .init();
    dispatch(command).unwrap_or_else(|error| {
        eprintln!("leakwatch: {}", render::printable(&format!("{error:#}")));
        ExitCode::FAILURE
    })
}

fn dispatch(command: Command) -> Result<ExitCode> {
    match command {
        Command::Inspect(arguments) => inspect::run(arguments)?,
        Command::Daemon(arguments) => daemon::run(arguments)?,
        Command::Doctor { socket, nvml_library } => {
            output::print(&render::checks(&doctor::examine(&socket.path, nvml_library.as_deref())))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
