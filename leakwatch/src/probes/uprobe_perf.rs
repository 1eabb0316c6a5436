//! One perf event for each uprobe, for kernels without `uprobe_multi`. aya attaches these too, but
//! only from the calling thread, which a kill can interrupt: see [`super::helper`].

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::programs::{ProgramFd, UProbe};
use aya_obj::generated::{bpf_attach_type, perf_event_attr};

use super::helper::Link;
use super::perf::FLAG_CLOSE_ON_EXEC;
use super::point::Point;
use crate::observation::Pid;

const EVENT_SOURCE: &str = "/sys/bus/event_source/devices/uprobe/type";

#[repr(C)]
struct LinkAttributes {
    program: u32,
    event: u32,
    attach_type: u32,
    link_flags: u32,
    cookie: u64,
}

pub struct PerfProgram {
    program: ProgramFd,
    event_source: u32,
}

impl PerfProgram {
    pub fn load(ebpf: &mut Ebpf, name: &str) -> Result<Self> {
        let source = std::fs::read_to_string(EVENT_SOURCE).with_context(|| {
            format!("cannot read {EVENT_SOURCE}: use a kernel built with CONFIG_UPROBE_EVENTS=y")
        })?;
        let program: &mut UProbe = ebpf
            .program_mut(name)
            .context("no such program")?
            .try_into()?;
        program.load()?;
        Ok(Self {
            program: program.fd()?.try_clone()?,
            event_source: source.trim().parse()?,
        })
    }

    pub(super) fn attach(
        &self,
        path: &CStr,
        point: &Point,
        pid: Pid,
        on_return: bool,
    ) -> io::Result<Link> {
        // SAFETY: it holds only integers.
        let mut event: perf_event_attr = unsafe { std::mem::zeroed() };
        (event.type_, event.size, event.config) = (
            self.event_source,
            size_of_val(&event) as u32,
            on_return.into(),
        );
        event.__bindgen_anon_3.config1 = path.as_ptr() as u64;
        event.__bindgen_anon_4.config2 = point.file_offset;
        let (any_cpu, no_group) = (usize::MAX, usize::MAX);
        let arguments = [
            &raw const event as usize,
            pid as usize,
            any_cpu,
            no_group,
            FLAG_CLOSE_ON_EXEC,
        ];
        // SAFETY: the attributes and the path outlive the call.
        let event = unsafe { Link::open(libc::SYS_perf_event_open, arguments) }?;
        let attributes = LinkAttributes {
            program: self.program.as_fd().as_raw_fd() as u32,
            event: event.as_raw_fd() as u32,
            attach_type: bpf_attach_type::BPF_PERF_EVENT as u32,
            link_flags: 0,
            cookie: point.cookie,
        };
        // SAFETY: these hold no pointer. The link keeps the event open.
        unsafe { Link::create(&attributes) }
    }
}
