//! Reads the offsets of kernel structures from the running kernel's BTF.

use std::os::unix::fs::MetadataExt;

use btf_rs::{Btf, Struct, Type};
use leakwatch_common::KernelLayout;

use super::ProbeError;
use crate::arch::THREAD_POINTER_FIELD;

pub const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";

/// Also returns whether the OOM killer's tracepoint passes a task, not only a pid as the host numbers it.
pub fn read() -> Result<(KernelLayout, bool), ProbeError> {
    let no_btf = |cause: &dyn std::fmt::Display| ProbeError::NoBtf {
        cause: cause.to_string(),
    };
    let bytes = std::fs::read(BTF_PATH).map_err(|error| no_btf(&error))?;
    let btf = Btf::from_bytes(&bytes).map_err(|error| no_btf(&error))?;
    let offset = |name: &str, path: &[&str]| {
        let mut candidates = btf.resolve_types_by_name(name).into_iter().flatten();
        let found =
            candidates.find_map(|candidate| offset_in(&btf, &as_struct(&btf, candidate)?, path));
        found.ok_or_else(|| ProbeError::MissingField(format!("{name}.{}", path.join("."))))
    };
    // Since Linux 6.2 each count is a `percpu_counter`, of which four lie in a row.
    let (within_count, memory_count_stride) = match offset("mm_rss_stat", &["count"]) {
        Ok(within) => (within, size_of::<i64>() as u32),
        Err(_) => (
            offset("percpu_counter", &["count"])?,
            offset("percpu_counter", &["counters"])? + size_of::<u64>() as u32,
        ),
    };
    let layout = KernelLayout {
        pid_namespace: nested_pid_namespace().unwrap_or(0),
        page_seed: fastrand::u32(..),
        page_order: (crate::target::page_bytes() / leakwatch_common::arch::PAGE_SIZE).ilog2(),
        task_pid: offset("task_struct", &["pid"])?,
        task_tgid: offset("task_struct", &["tgid"])?,
        task_group_leader: offset("task_struct", &["group_leader"])?,
        task_thread_pid: offset("task_struct", &["thread_pid"])?,
        task_signal: offset("task_struct", &["signal"])?,
        task_exit_code: offset("task_struct", &["exit_code"])?,
        task_files: offset("task_struct", &["files"])?,
        task_thread_pointer: offset("task_struct", THREAD_POINTER_FIELD)?,
        task_memory: offset("task_struct", &["mm"])?,
        memory_counts: offset("mm_struct", &["rss_stat"])? + within_count,
        memory_count_stride,
        signal_live: offset("signal_struct", &["live"])?,
        pid_level: offset("pid", &["level"])?,
        pid_numbers: offset("pid", &["numbers"])?,
        namespace_inode: offset("pid_namespace", &["ns", "inum"])?,
        files_table: offset("files_struct", &["fdt"])?,
        table_descriptors: offset("fdtable", &["fd"])?,
        file_inode: offset("file", &["f_inode"])?,
        inode_number: offset("inode", &["i_ino"])?,
        inode_mode: offset("inode", &["i_mode"])?,
        inode_superblock: offset("inode", &["i_sb"])?,
        superblock_magic: offset("super_block", &["s_magic"])?,
        superblock_device: offset("super_block", &["s_dev"])?,
    };
    Ok((
        layout,
        offset("trace_event_raw_mark_victim", &["total_vm"]).is_ok(),
    ))
}

pub fn nested_pid_namespace() -> Option<u32> {
    const HOST_NAMESPACE: u64 = 0xEFFF_FFFC;
    let inode = std::fs::metadata("/proc/self/ns/pid").ok()?.ino();
    (inode != HOST_NAMESPACE).then_some(inode as u32)
}

/// Looks through typedefs and qualifiers.
fn as_struct(btf: &Btf, candidate: Type) -> Option<Struct> {
    match candidate {
        Type::Struct(found) | Type::Union(found) => Some(found),
        Type::Ptr(_) | Type::Array(_) => None,
        other => as_struct(btf, btf.resolve_chained_type(other.as_btf_type()?).ok()?),
    }
}

fn offset_in(btf: &Btf, parent: &Struct, path: &[&str]) -> Option<u32> {
    parent.members.iter().find_map(|member| {
        let name = btf.resolve_name(member).unwrap_or_default();
        // The fields of an anonymous struct or union belong to its parent.
        let rest = if name.is_empty() {
            path
        } else {
            path.strip_prefix(&[&*name])?
        };
        let inner = match rest {
            [] => 0,
            _ => offset_in(
                btf,
                &as_struct(btf, btf.resolve_chained_type(member).ok()?)?,
                rest,
            )?,
        };
        Some(member.bit_offset() / 8 + inner)
    })
}
