//! `leakwatch explain`: through the daemon if one answers, else with a worker of its own.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use rustix::event::Timespec;

use super::output::Output;
use crate::api::client::Client;
use crate::api::{Answer, Query};
use crate::engine::Look;
use crate::gpu::GpuMonitor;
use crate::observation::{Gap, GapCode, Joiner, Pid, ROOT};
use crate::report::Holdings;
use crate::target::{Process, discovery};
use crate::worker::protocol::LookRequest;

#[derive(clap::Args)]
#[command(mut_arg("full", |flag| flag.help("In text, show every owner")), mut_arg("peak", |flag| flag.hide(true)))]
pub struct Arguments {
    #[command(flatten)]
    choice: super::choice::Choice,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    own_code: super::OwnCode,
    #[command(flatten)]
    socket: super::Socket,
    #[command(flatten)]
    nvml: super::Nvml,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments {
        choice,
        output,
        own_code,
        socket,
        nvml,
    } = arguments;
    output.refuse_stacks();
    output.check()?;
    let pid = choice.pid()?;
    let query = Query::Explain {
        pid,
        own_code: own_code.folders.clone(),
    };
    let answer = Client::connect(&socket.path)?.map(|client| client.ask(&query, || true));
    let holdings = match answer.transpose()? {
        Some(Answer::Holdings(holdings)) => *holdings,
        Some(Answer::OutOfScope) | None => by_itself(pid, own_code.folders, nvml.library)?,
        Some(_) => bail!(super::MISMATCH),
    };
    output.write_holdings(&holdings)
}

fn by_itself(pid: Pid, own_code: Vec<PathBuf>, nvml_library: Option<PathBuf>) -> Result<Holdings> {
    let (root, _) = Process::open(pid)?;
    root.memory().with_context(crate::target::memory_remedy)?;
    let describe = |pid| {
        let (process, stat) = Process::open(pid).ok()?;
        Some(Joiner {
            pid,
            start_ticks: stat.start_ticks,
            name: stat.name,
            parent: stat.parent,
            is_fork: stat.is_fork,
            owner: process.owner(),
            ..Joiner::default()
        })
    };
    let members: Vec<_> = discovery::with_descendants(&[pid])
        .into_iter()
        .filter_map(describe)
        .collect();
    let nvml = GpuMonitor::start(nvml_library)?.first_answer();
    let mut gpu_bytes = BTreeMap::new();
    for (pid, bytes) in nvml
        .iter()
        .flat_map(|reading| &reading.devices)
        .flat_map(|device| &device.processes)
        .flatten()
    {
        if let Some(bytes) = bytes.filter(|_| members.iter().any(|member| member.pid == *pid)) {
            *gpu_bytes.entry(*pid).or_default() += bytes;
        }
    }
    let failed = |cause| anyhow!("the look at process {pid} failed: {cause}");
    let mut look = Look::start(LookRequest {
        viewer: ROOT,
        members,
        own_code,
        gpu_bytes,
    })
    .map_err(failed)?;
    let mut holdings = loop {
        if let Some(outcome) = look.outcome() {
            break outcome.map_err(failed)?;
        }
        // A signal only ends the wait early.
        let _ = rustix::event::poll(
            &mut [look.poll_fd()],
            Some(&Timespec {
                tv_sec: 1,
                tv_nsec: 0,
            }),
        );
    };
    if holdings.gpu.is_some_and(|gpu| gpu.used_bytes.is_none()) {
        let cause = nvml.map_or_else(
            |cause| cause.to_string(),
            |_| "it does not list the job".into(),
        );
        let message = format!(
            "NVML gives no figure ({cause}), so what the GPU has beside the tensors is unknown."
        );
        holdings
            .gaps
            .push(Gap::new(GapCode::NvmlUnavailable, message));
    }
    Ok(holdings)
}
