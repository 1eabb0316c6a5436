//! The command line: parses it, and sets up whatever does the work.

mod choice;
mod convert;
mod daemon;
mod explain;
mod gate;
mod inspect;
mod output;
mod replay;
mod reports;
mod run;
mod top;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use clap_complete::Shell;

use crate::{api, doctor, render};

/// Finds why a running job's memory grows, without restarting, editing or noticeably slowing it.
#[derive(Parser)]
#[command(name = "leakwatch", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Report on a running process and its descendants
    Inspect(inspect::Arguments),
    /// Say what a running process and its descendants hold now, from one look
    Explain(explain::Arguments),
    /// Start a command, and report when it ends or is killed
    Run(run::Arguments),
    /// Make a report again from a recording, without root
    Replay(replay::Arguments),
    /// Show a report or a look that was saved as JSON in another format
    Render(convert::Arguments),
    /// Write the manual pages and the shell completions into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
    /// The process that the engine starts for each investigation
    #[command(hide = true)]
    Worker,
    /// Show the daemon's jobs, fastest growing first
    Top(top::Arguments),
    /// List saved reports, or show one
    Reports(reports::Arguments),
    /// Watch the host, export Prometheus metrics and answer queries
    Daemon(daemon::Arguments),
    /// Say what works on this host, and how to mend what does not
    Doctor {
        #[command(flatten)]
        socket: Socket,
        #[command(flatten)]
        nvml: Nvml,
    },
}

#[derive(Args)]
struct Socket {
    /// The daemon's query socket
    #[arg(long = "socket", value_name = "PATH", default_value = api::DEFAULT_SOCKET)]
    path: PathBuf,
}

#[derive(Args)]
struct Nvml {
    /// NVIDIA's management library, or `none` to leave it alone [default: libnvidia-ml.so.1]
    #[arg(long = "nvml-library", value_name = "PATH")]
    library: Option<PathBuf>,
}

#[derive(Args)]
struct OwnCode {
    /// Take the code below this folder for your own, even if it is installed as a library (repeatable)
    #[arg(long = "own-code", value_name = "PATH", value_parser = |path: &str| std::path::absolute(path))]
    folders: Vec<PathBuf>,
}

const MISMATCH: &str =
    "the daemon answered something else than was asked: use the same version of leakwatch as it";

fn write_manual(folder: &std::path::Path) -> Result<()> {
    let command = <Cli as clap::CommandFactory>::command;
    clap_mangen::generate_to(command(), folder)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut command(), "leakwatch", folder)?;
    }
    Ok(())
}

pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    env_logger::Builder::from_env(
        env_logger::Env::new().filter_or("LEAKWATCH_LOG", "leakwatch=info"),
    )
    .format(|out, record| {
        writeln!(
            out,
            "leakwatch: {}",
            render::printable(&record.args().to_string())
        )
    })
    .init();
    dispatch(command).unwrap_or_else(|error| {
        eprintln!("leakwatch: {}", render::printable(&format!("{error:#}")));
        ExitCode::FAILURE
    })
}

fn dispatch(command: Command) -> Result<ExitCode> {
    match command {
        Command::Inspect(arguments) => return inspect::run(arguments),
        Command::Render(arguments) => convert::run(arguments)?,
        Command::Manual { folder } => write_manual(&folder)?,
        Command::Explain(arguments) => explain::run(arguments)?,
        Command::Run(arguments) => return run::run(arguments),
        Command::Replay(arguments) => replay::run(arguments)?,
        Command::Worker => crate::worker::main()?,
        Command::Top(arguments) => top::run(arguments)?,
        Command::Reports(arguments) => reports::run(arguments)?,
        Command::Daemon(arguments) => daemon::run(arguments)?,
        Command::Doctor { socket, nvml } => {
            output::print(&render::checks(&doctor::examine(
                &socket.path,
                nvml.library.as_deref(),
            )))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
