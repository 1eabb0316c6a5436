//! The flags of `leakwatch daemon`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::daemon::{self, Settings};
use crate::engine::Scope;
use crate::observation::Pid;
use crate::target::cgroup;
use crate::units;

#[derive(clap::Args)]
pub struct Arguments {
    /// Watch only this process and its descendants (repeatable)
    #[arg(long = "pid", value_name = "PID")]
    pids: Vec<Pid>,
    /// Watch only this cgroup and those below it (repeatable)
    #[arg(long = "cgroup", value_name = "PATH")]
    cgroups: Vec<PathBuf>,
    /// Where to serve /metrics and /healthz
    #[arg(long = "web.listen-address", value_name = "HOST:PORT", default_value = "127.0.0.1:9847")]
    listen_address: String,
    #[command(flatten)]
    socket: super::Socket,
    /// The least that a job must gain in all to count as growing
    #[arg(long, value_name = "SIZE", default_value = "8MiB", value_parser = units::parse_size)]
    min_growth: u64,
    /// NVIDIA's management library [default: libnvidia-ml.so.1]
    #[arg(long, value_name = "PATH")]
    nvml_library: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { pids, cgroups, listen_address, socket, min_growth, nvml_library } = arguments;
    let find = |path: &PathBuf| {
        cgroup::find_folder(path)
            .with_context(|| format!("{} is not a cgroup: give a folder under /sys/fs/cgroup", path.display()))
    };
    let cgroups = cgroups.iter().map(find).collect::<Result<Vec<_>>>()?;
    let scope = if pids.is_empty() && cgroups.is_empty() { Scope::Host } else { Scope::Only { pids, cgroups } };
    daemon::run(Settings { scope, listen_address, socket: socket.path, min_growth, nvml_library })
}
