//! `leakwatch reports`: through the daemon if one answers, else from its database.

use std::path::PathBuf;

use anyhow::{Result, bail};

use super::output::{Format, Output};
use crate::api::client::Client;
use crate::api::{Answer, Query};
use crate::observation::ROOT;
use crate::render;
use crate::store::{DEFAULT_STATE_DIR, Database};

#[derive(clap::Args)]
pub struct Arguments {
    /// A report's number, or a job's id for its newest [default: list them]
    id: Option<String>,
    /// Read this daemon's folder directly [default: /var/lib/leakwatch, if no daemon answers]
    #[arg(long, value_name = "PATH")]
    state_dir: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    socket: super::Socket,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments {
        id,
        state_dir,
        output,
        socket,
    } = arguments;
    output.check()?;
    let client = if state_dir.is_none() {
        Client::connect(&socket.path)?
    } else {
        None
    };
    let answer = match client {
        Some(client) => client.ask(&Query::Saved { id }, || true)?,
        None => {
            let folder = state_dir.unwrap_or(DEFAULT_STATE_DIR.into());
            let Some(database) = Database::open_existing(&folder)? else {
                bail!(
                    "no daemon answers on {}, and none has saved anything in {}: check --socket and --state-dir",
                    socket.path.display(),
                    folder.display()
                );
            };
            Answer::saved(&database, ROOT, id.as_deref())?
        }
    };
    match (answer, output.format) {
        (Answer::Report(report), _) => output.write(&report),
        (Answer::Saved(list), Format::Text) => {
            output.write_bytes(render::table::saved_reports(&list).as_bytes())
        }
        (Answer::Saved(list), Format::Json) => output.write_bytes(render::json(&list)?.as_bytes()),
        (Answer::Saved(_), _) => {
            bail!("the list is text or json: give a report's number for this format")
        }
        (Answer::Error(message), _) => bail!(message),
        _ => bail!(super::MISMATCH),
    }
}
