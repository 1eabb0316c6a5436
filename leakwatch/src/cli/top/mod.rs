//! `leakwatch top`: live on a terminal, else one table.

mod screen;

use std::io::IsTerminal;
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::output::print;
use crate::api::client::Client;
use crate::api::{Answer, Query};
use crate::render;
use crate::summary::JobSummary;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// Print once in this format [default: live on a terminal, else text]
    #[arg(long, value_enum)]
    format: Option<Format>,
    #[command(flatten)]
    socket: super::Socket,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let jobs = jobs(&arguments.socket.path)?;
    let is_live = std::io::stdout().is_terminal()
        && std::io::stdin().is_terminal()
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    match arguments.format {
        None if is_live => screen::show(&arguments.socket.path, jobs),
        Some(Format::Json) => print(&render::json(&jobs)?),
        _ => print(&render::table::jobs(&jobs)),
    }
}

fn ask(socket: &Path, query: &Query) -> Result<Answer> {
    let missing = || {
        format!(
            "no daemon answers on {}: start `leakwatch daemon`, or check --socket",
            socket.display()
        )
    };
    Client::connect(socket)?
        .with_context(missing)?
        .ask(query, || true)
}

fn jobs(socket: &Path) -> Result<Vec<JobSummary>> {
    match ask(socket, &Query::Jobs)? {
        Answer::Jobs(jobs) => Ok(jobs),
        _ => bail!(super::MISMATCH),
    }
}

fn findings(socket: &Path, job: &JobSummary) -> Result<String> {
    match ask(
        socket,
        &Query::Inspect {
            pid: job.pid,
            seconds: None,
            since_unix_seconds: None,
            budget: None,
            min_growth: None,
            own_code: Vec::new(),
        },
    )? {
        Answer::Report(report) => Ok(render::text(&report, render::Style::default())),
        _ => bail!("the job has ended: see `leakwatch reports`"),
    }
}
