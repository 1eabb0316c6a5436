//! Turns ring-buffer records into observations.

use std::mem::offset_of;

use leakwatch_common::{Event as Record, PAGE_COPIED, StackCapture, kind};

use crate::observation::{
    Activity, DeviceActivity, Event, FileId, GpuFull, Level, Lifecycle, MapPurpose, Measurement,
    PAGE_SIZE, Space,
};

fn head(bytes: &[u8]) -> Option<(Record, &[u8])> {
    let (head, rest) = bytes.split_at_checked(size_of::<Record>())?;
    Some((bytemuck::pod_read_unaligned(head), rest))
}

fn event<What>(record: &Record, what: What) -> Event<What> {
    Event {
        time: record.nanoseconds as f64 / 1e9,
        pid: record.pid,
        thread: record.thread,
        what,
    }
}

fn file(record: &Record) -> Option<FileId> {
    // Inside the kernel a device number has 20 bits of minor.
    let device = rustix::fs::makedev(record.device >> 20, record.device & 0xf_ffff);
    (record.inode != 0).then_some(FileId {
        device,
        inode: record.inode,
    })
}

pub fn lifecycle(bytes: &[u8]) -> Option<Event<Lifecycle>> {
    let (record, _) = head(bytes)?;
    let what = match record.kind {
        kind::FORK => Lifecycle::Fork {
            child: record.child,
        },
        kind::EXEC => Lifecycle::Exec,
        kind::EXIT => Lifecycle::Exit {
            wait_status: Some(record.flags as i32),
        },
        kind::OOM_KILL => Lifecycle::OomKill,
        kind::LEVEL | kind::LEVEL_AFTER_UNMAP | kind::DEVICE_FULL => {
            Lifecycle::Flight(trimmed(bytes).into())
        }
        kind::SHARED_FILE => Lifecycle::SharedMemory {
            file: file(&record),
        },
        _ => return None,
    };
    Some(event(&record, what))
}

/// A record of the flight recorder's, as yet without its stack.
pub fn flight(bytes: &[u8]) -> Option<Event<Measurement>> {
    let (record, _) = head(bytes)?;
    let Record {
        pid,
        address,
        size,
        old_size,
        weight,
        ..
    } = record;
    let range = (weight != 0).then(|| address..address.saturating_add(weight));
    let level = |filled, unmapped| {
        Measurement::Level(Level {
            pid,
            private: size,
            shared: old_size,
            filled,
            unmapped,
            stack: None,
            is_helpers: false,
        })
    };
    let what = match record.kind {
        kind::LEVEL => level(range, None),
        kind::LEVEL_AFTER_UNMAP => level(None, range),
        kind::DEVICE_FULL => Measurement::GpuFull(GpuFull {
            pid,
            device: record.device,
            asked: size,
            allocated: old_size,
            reserved: weight,
            stack: None,
        }),
        _ => return None,
    };
    Some(event(&record, what))
}

/// Returns whether the record has one.
pub fn copy_stack(bytes: &[u8], stack: &mut StackCapture) -> bool {
    let captured = &bytes[bare(bytes).len()..];
    let room = bytemuck::bytes_of_mut(stack)
        .get_mut(..captured.len())
        .filter(|_| captured.len() >= offset_of!(StackCapture, memory));
    room.map(|room| room.copy_from_slice(captured)).is_some()
}

/// Without its stack.
pub fn bare(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.len().min(size_of::<Record>())]
}

/// Without the room for stack pages that were not copied.
pub fn trimmed(bytes: &[u8]) -> &[u8] {
    let header = size_of::<Record>() + offset_of!(StackCapture, memory);
    let pages = bytes
        .get(size_of::<Record>() + offset_of!(StackCapture, pages)..)
        .and_then(<[u8]>::first_chunk);
    let length = pages.map_or(0, |pages| {
        u32::from_ne_bytes(*pages) as usize * PAGE_SIZE as usize
    });
    &bytes[..bytes.len().min(header + length)]
}

/// Whose event it is and when, with whether it is a call of a GPU's allocator.
pub fn envelope(bytes: &[u8]) -> Option<Event<bool>> {
    let (record, _) = head(bytes)?;
    Some(event(&record, record.kind == kind::DEVICE_ALLOCATE))
}

pub fn string_tick(bytes: &[u8]) -> Option<Event<()>> {
    let (record, _) = head(bytes)?;
    (record.kind == kind::STRING_TICK).then(|| event(&record, ()))
}

pub fn activity(bytes: &[u8]) -> Option<Event<Activity>> {
    let (record, _) = head(bytes)?;
    let Record {
        address,
        size,
        weight,
        ..
    } = record;
    let range = address..address.saturating_add(size);
    let what = match record.kind {
        kind::MAP => Activity::Map {
            range,
            purpose: purpose(&record),
        },
        kind::UNMAP => Activity::Unmap { range },
        kind::REMAP => Activity::Remap {
            from: record.old_address..record.old_address.saturating_add(record.old_size),
            to: range,
        },
        kind::PAGE => Activity::Page {
            range,
            rank: weight as u32,
            copied: record.flags & PAGE_COPIED != 0,
        },
        kind::FILE_PAGE => Activity::FileWrite {
            file: file(&record)?,
        },
        kind::THREAD_START => Activity::ThreadStart {
            thread: record.child,
        },
        kind::THREAD_END => Activity::ThreadEnd,
        kind::PROCESS_START => Activity::ProcessStart {
            child: record.child,
        },
        kind::ALLOCATE => Activity::Allocate {
            address,
            size,
            weight,
        },
        kind::FREE => Activity::Free { address },
        kind::DEVICE_ALLOCATE => Activity::Device(DeviceActivity::Allocate {
            space: space(&record)?,
            address,
            size,
            weight,
        }),
        kind::DEVICE_FREE => Activity::Device(DeviceActivity::Free {
            space: space(&record)?,
            address,
        }),
        kind::DEVICE_MAP => Activity::Device(DeviceActivity::Map {
            address,
            handle: record.old_address,
        }),
        kind::STORE => Activity::Store {
            word: address,
            length: size,
        },
        kind::DEVICE_UNMAP => Activity::Device(DeviceActivity::Unmap { range }),
        _ => return None,
    };
    Some(event(&record, what))
}

fn space(record: &Record) -> Option<Space> {
    [
        Space::Tensor,
        Space::Cache,
        Space::Driver,
        Space::Handle,
        Space::Pinned,
        Space::HostHandle,
    ]
    .into_iter()
    .find(|space| *space as u32 == record.flags)
}

fn purpose(record: &Record) -> MapPurpose {
    let (flags, protection) = (record.flags as i32, record.protection as i32);
    let anonymous = flags & libc::MAP_ANONYMOUS != 0;
    if flags & libc::MAP_SHARED != 0 && (anonymous || record.inode != 0) {
        MapPurpose::Shared(file(record))
    } else if !anonymous {
        if protection & libc::PROT_EXEC != 0 {
            MapPurpose::Code
        } else {
            MapPurpose::File
        }
    } else if flags & libc::MAP_STACK != 0 {
        MapPurpose::ThreadStack
    } else if protection == libc::PROT_NONE {
        MapPurpose::Reservation
    } else {
        MapPurpose::Memory
    }
}
