//! Errors for settings that cannot start, and warnings for those that run but were hardly meant.

use std::net::UdpSocket;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use glob::Pattern;

use super::values::Duration;
use crate::observation::{MIB, Seconds};
use crate::units;

const MINUTE: Seconds = 60.0;
const HOUR: Seconds = 60.0 * MINUTE;
const DAY: Seconds = 24.0 * HOUR;

pub fn listen_address(address: &str) -> Result<()> {
    let wrong = |cause: &str| {
        anyhow!(
            "cannot listen on '{address}': {cause}. Write web.listen-address as HOST:PORT, like 127.0.0.1:9847"
        )
    };
    if address.contains('/') {
        return Err(wrong("it is a URL or a path"));
    }
    let (host, port) = address
        .rsplit_once(':')
        .ok_or_else(|| wrong("it lacks a host or a port"))?;
    port.parse::<u16>()
        .map_err(|_| wrong("a port is a number up to 65535"))?;
    if !host.is_empty() {
        // Any free port shows whether the address is this host's, even while a daemon holds the real one.
        UdpSocket::bind(format!("{host}:0"))
            .map_err(|error| wrong(&format!("{host} is not an address of this host ({error})")))?;
    }
    Ok(())
}

pub fn socket(path: &Path) -> Result<()> {
    let shown = path.display();
    ensure!(
        path.file_name().is_some(),
        "'{shown}' names no file: choose another --socket"
    );
    std::os::unix::net::SocketAddr::from_pathname(path)
        .with_context(|| format!("cannot listen on {shown}: choose a shorter --socket"))?;
    let is_taken = path
        .symlink_metadata()
        .is_ok_and(|found| !found.file_type().is_socket());
    ensure!(
        !is_taken,
        "{shown} exists and is not a socket: choose another --socket"
    );
    Ok(())
}

pub fn retention(written: Duration) -> Option<String> {
    let least = if written.is_bare { DAY } else { HOUR };
    (written.seconds < least).then(|| {
        format!(
            "retention is {}, so a job's report is deleted that soon after its end: for days, write it like \"30d\"",
            units::duration(written.seconds)
        )
    })
}

pub fn suspect_after(written: Duration) -> Option<String> {
    (written.is_bare && written.seconds < 5.0 * MINUTE).then(|| {
        format!(
            "suspect-after is {}, so a job's start-up can pass for a leak: add the unit, like \"30m\" or \"30s\"",
            units::duration(written.seconds)
        )
    })
}

pub fn max_state_size(bytes: u64) -> Option<String> {
    (bytes < MIB).then(|| {
        format!(
            "max-state-size is {}, so saved reports are deleted to make room: write it like \"256MiB\"",
            units::bytes(bytes as f64)
        )
    })
}

pub fn min_growth(bytes: u64) -> Option<String> {
    /// glibc's heap grows by at least this much at a time (`M_TOP_PAD`).
    const HEAP_STEP: u64 = 128 << 10;
    (bytes < HEAP_STEP).then(|| {
        format!(
            "min-growth is {}, so nearly every job counts as growing: write it like \"8MiB\"",
            units::bytes(bytes as f64)
        )
    })
}

pub fn state_dir(path: &Path) -> Option<String> {
    let file = path
        .ancestors()
        .find(|part| part.exists())
        .filter(|part| !part.is_dir())?;
    Some(format!(
        "{} is not a folder, so no report can be saved: choose another state-dir",
        file.display()
    ))
}

pub fn nvml_library(path: &Path) -> Option<String> {
    // The loader searches for a name without a slash.
    (path.components().count() > 1 && !path.is_file()).then(|| {
        format!(
            "there is no file {}, so there are no GPU figures until there is: check nvml-library",
            path.display()
        )
    })
}

pub fn home_folder(key: &str, path: &Path) -> Option<String> {
    path.starts_with("~").then(|| {
        format!(
            "{key} is {}, but ~ is not expanded: write the whole path",
            path.display()
        )
    })
}

pub fn cgroup_rule(pattern: &Pattern) -> Option<String> {
    let text = pattern.as_str();
    (text.starts_with("/sys/fs/cgroup") || !text.starts_with(['/', '*', '?', '['])).then(|| {
        format!("the rule cgroup = \"{text}\" matches no process: write the path as /proc/PID/cgroup shows it")
    })
}
