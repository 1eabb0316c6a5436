//! `uprobe_multi` links (Linux 6.6), whose traps are all gone 0.3 ms after they are closed.
//!
//! aya has them from 0.15, which needs Rust 1.98; it can load these programs then.

use std::collections::HashSet;
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use aya::maps::Map;

use super::helper::Link;
use crate::observation::Pid;

const BPF_PROG_LOAD: i32 = 5;
const PROGRAM_TYPE_KPROBE: u32 = 2;
const ATTACH_UPROBE_MULTI: u32 = 48;
const FLAG_RETURN: u32 = 1;

#[repr(C)]
#[derive(Default)]
struct LoadAttributes {
    program_type: u32,
    instruction_count: u32,
    instructions: u64,
    license: u64,
    log_to_flags: [u32; 6],
    name: [u8; 16],
    interface: u32,
    attach_type: u32,
}

#[repr(C)]
#[derive(Default)]
struct LinkAttributes {
    program: u32,
    target: u32,
    attach_type: u32,
    link_flags: u32,
    path: u64,
    offsets: u64,
    reference_counters: u64,
    cookies: u64,
    count: u32,
    flags: u32,
    pid: u32,
    padding: u32,
}

/// # Safety
/// The pointers in `attributes` must be valid.
unsafe fn load_program(attributes: &LoadAttributes) -> io::Result<OwnedFd> {
    // SAFETY: up to the caller.
    unsafe {
        super::perf::descriptor(libc::syscall(
            libc::SYS_bpf,
            BPF_PROG_LOAD,
            std::ptr::from_ref(attributes),
            size_of_val(attributes),
        ))
    }
}

pub struct MultiProgram(OwnedFd);

impl MultiProgram {
    /// Loads programs of our object, bound to the maps that aya made.
    pub fn load<const N: usize>(ebpf: &Ebpf, names: [&str; N]) -> Result<[Self; N]> {
        let mut object = aya_obj::Object::parse(crate::arch::PROGRAMS)?;
        let definitions = std::mem::take(&mut object.maps);
        let maps = definitions
            .iter()
            .filter_map(|(name, definition)| match ebpf.map(name)? {
                Map::Array(data)
                | Map::PerCpuArray(data)
                | Map::HashMap(data)
                | Map::RingBuf(data) => {
                    Some((name.as_str(), data.fd().as_fd().as_raw_fd(), definition))
                }
                _ => None,
            });
        let text: HashSet<_> = object
            .functions
            .keys()
            .map(|(section, _)| *section)
            .collect();
        object.relocate_maps(maps, &text)?;
        object.relocate_calls(&text)?;
        let load = |name: &str| -> Result<Self> {
            let program = object.programs.get(name).context("no such program")?;
            let instructions = &object
                .functions
                .get(&program.function_key())
                .context("no such function")?
                .instructions;
            let mut attributes = LoadAttributes {
                program_type: PROGRAM_TYPE_KPROBE,
                instruction_count: instructions.len() as u32,
                instructions: instructions.as_ptr() as u64,
                license: program.license.as_ptr() as u64,
                attach_type: ATTACH_UPROBE_MULTI,
                ..Default::default()
            };
            attributes.name[..name.len()].copy_from_slice(name.as_bytes());
            // SAFETY: the instructions and the licence outlive the call.
            Ok(Self(unsafe { load_program(&attributes) }?))
        };
        let loaded = names.into_iter().map(load).collect::<Result<Vec<_>>>()?;
        loaded.first().map(Self::check_support).transpose()?;
        loaded.try_into().ok().context("a program is missing")
    }

    /// Both attempts are bound to fail; how they fail tells what the kernel has.
    fn check_support(&self) -> Result<()> {
        let failure = |pid| {
            self.attach(c"/", &[0], &[0], pid, false)
                .err()
                .and_then(|error| error.raw_os_error())
        };
        ensure!(
            failure(0) == Some(libc::EBADF),
            "this kernel has no uprobe_multi"
        );
        // The change that made the filter cover all threads also began to reject negative pids.
        ensure!(
            failure(u32::MAX) == Some(libc::EINVAL),
            "this kernel's uprobe_multi would see only one thread"
        );
        Ok(())
    }

    pub(super) fn attach(
        &self,
        path: &CStr,
        offsets: &[u64],
        cookies: &[u64],
        pid: Pid,
        on_return: bool,
    ) -> io::Result<Link> {
        assert_eq!(offsets.len(), cookies.len());
        let attributes = LinkAttributes {
            program: self.0.as_raw_fd() as u32,
            attach_type: ATTACH_UPROBE_MULTI,
            path: path.as_ptr() as u64,
            offsets: offsets.as_ptr() as u64,
            cookies: cookies.as_ptr() as u64,
            count: offsets.len() as u32,
            flags: if on_return { FLAG_RETURN } else { 0 },
            pid,
            ..Default::default()
        };
        // SAFETY: the path and both arrays of `count` entries outlive the call.
        unsafe { Link::create(&attributes) }
    }
}
