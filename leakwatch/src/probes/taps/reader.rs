//! One perf event on one thread, and the thread of ours that reads it.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use leakwatch_common::{STACK_BYTES, StackCapture};
use perf_event::data::Record;
use perf_event::{Builder, Clock, SampleFlag, Sampler};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::{News, Sample, Tapped, frames};
use crate::observation::{Activity, Counters, Event, FileId, PAGE_SIZE, Pid, Seconds};
use crate::probes::is_disabled;
use crate::{arch, clock};

/// Room for three samples. It counts as locked memory, of which a user often has 8 MiB.
const RING_BYTES: usize = 128 << 10;
/// From linux/perf_event.h.
const SWITCH: u32 = 14;
/// The thread has lost its CPU, though it could have gone on.
const PREEMPTED: u16 = 1 << 13 | 1 << 14;
/// What the kernel may take from a sample to the switch, with the copy of the stack and an interrupt in a VM.
const LONGEST_SWITCH: Seconds = 100e-6;
/// The sample, the interrupt and two switches, which the reader's own clock does not show.
const UNSEEN_STALL: Seconds = 15e-6;
/// The innermost calls, which any further step of the interpreter overwrites.
const COMPARED_BYTES: usize = 512;
/// Also how soon a reader notices that it is no longer wanted.
const NAP: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 50_000_000,
};

pub(super) struct Hit {
    pub time: Seconds,
    pub address: u64,
    pub page_bytes: u64,
    pub stack: Box<StackCapture>,
}

enum Entry {
    Hit(Hit),
    Preempted(Seconds),
    Other,
}

/// What is done with an event's hits.
pub(super) trait Listener: Send + 'static {
    /// Also called, with no hits, after each nap.
    fn listen(&mut self, reader: &mut Reader, hits: Vec<Hit>) -> io::Result<()>;
}

/// The event is closed soon after this is dropped.
pub struct Tap(Arc<AtomicBool>);

impl Drop for Tap {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Tap {
    pub fn has_ended(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// The listener's first call must switch the event on.
    pub(super) fn open(
        mut event: Builder,
        tapped: &Arc<Tapped>,
        thread: Pid,
        mut listener: impl Listener,
    ) -> io::Result<Self> {
        if is_disabled("perf-events") {
            return Err(io::Error::from_raw_os_error(libc::EPERM));
        }
        let fields = SampleFlag::TIME
            | SampleFlag::ADDR
            | SampleFlag::CPU
            | SampleFlag::REGS_USER
            | SampleFlag::STACK_USER
            | SampleFlag::DATA_PAGE_SIZE;
        event
            .observe_pid(thread as i32)
            .any_cpu()
            .sample(fields)
            .sample_period(1)
            .sample_regs_user(arch::PERF_POINTERS)
            .sample_stack_user(STACK_BYTES as u32);
        let counter = event
            .clockid(Clock::MONOTONIC)
            .context_switch(true)
            .sample_id_all(true)
            .wakeup_events(1)
            .remove_on_exec(true)
            .build()?;
        // Read through the process's own folder, so a thread id that has passed to another is dropped at once.
        let cpu = tapped
            .process
            .thread_stat(thread)
            .ok_or(io::Error::from_raw_os_error(libc::ESRCH))?
            .cpu;
        let sampler = counter
            .sampled(RING_BYTES)
            .map_err(|_| io::Error::from_raw_os_error(libc::ENOMEM))?;
        let is_dropped = Arc::new(AtomicBool::new(false));
        let tap = Self(is_dropped.clone());
        let mut reader = Reader {
            sampler,
            tapped: tapped.clone(),
            thread,
            cpu,
            pinned: None,
            unread: Vec::new(),
            preempted_at: None,
            stall: 0.0,
            ran: 0.0,
        };
        let read = move || {
            ask_for_short_turns();
            while !is_dropped.load(Ordering::Relaxed) && reader.step(&mut listener).is_ok() {}
        };
        std::thread::Builder::new()
            .name("tap".into())
            .stack_size(256 << 10)
            .spawn(read)?;
        Ok(tap)
    }
}

pub(super) struct Reader {
    pub sampler: Sampler,
    pub tapped: Arc<Tapped>,
    /// What the last hits cost the thread.
    pub stall: Seconds,
    thread: Pid,
    cpu: u32,
    pinned: Option<u32>,
    unread: Vec<Entry>,
    /// When the thread lost its CPU, if that is all that has happened since its last hit.
    preempted_at: Option<Seconds>,
    ran: Seconds,
}

impl Reader {
    fn step(&mut self, listener: &mut impl Listener) -> io::Result<()> {
        self.fetch();
        let entries = std::mem::take(&mut self.unread);
        self.preempted_at = match entries[..] {
            [.., Entry::Hit(_), Entry::Preempted(time)] => Some(time),
            _ => None,
        };
        let hits = entries.into_iter().filter_map(|entry| {
            if let Entry::Hit(hit) = entry {
                Some(hit)
            } else {
                None
            }
        });
        let hits: Vec<_> = hits.collect();
        let count = hits.len();
        listener.listen(self, hits)?;
        if self.pinned.replace(self.cpu) != Some(self.cpu) && (self.cpu as usize) < CpuSet::MAX_CPU
        {
            let mut cpus = CpuSet::new();
            cpus.set(self.cpu as usize);
            // Where that CPU is not ours to use, the samples have no frames.
            let _ = sched_setaffinity(None, &cpus);
        }
        let ran = clock::thread_time();
        let took = ran - std::mem::replace(&mut self.ran, ran);
        if count > 0 {
            self.stall = took + count as f64 * UNSEEN_STALL;
            let _ = self.tapped.news.try_send(News::Stall(self.stall));
        }
        self.wait()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the sampler keeps it open.
        unsafe { BorrowedFd::borrow_raw(self.sampler.as_raw_fd()) }
    }

    fn wait(&self) -> io::Result<()> {
        if self
            .unread
            .iter()
            .any(|entry| matches!(entry, Entry::Hit(_)))
        {
            return Ok(());
        }
        let mut waits = [PollFd::from_borrowed_fd(self.descriptor(), PollFlags::IN)];
        // A signal only ends the nap early.
        let _ = rustix::event::poll(&mut waits, Some(&NAP));
        match waits[0].revents().contains(PollFlags::HUP) {
            true => Err(io::Error::from_raw_os_error(libc::ESRCH)),
            false => Ok(()),
        }
    }

    fn fetch(&mut self) {
        while let Some(record) = self.sampler.next_record() {
            let entry = match record.parse_record() {
                Ok(Record::Sample(sample)) => {
                    self.cpu = sample.cpu().unwrap_or(self.cpu);
                    hit(&sample).map(Entry::Hit)
                }
                Ok(Record::Lost(_)) => {
                    let _ = self.tapped.news.send(News::Lost);
                    None
                }
                // A tmpfs has no device of its own.
                Ok(Record::Mmap2(mapping))
                    if mapping.flags & libc::MAP_SHARED as u32 != 0 && mapping.maj() == Some(0) =>
                {
                    let file = mapping
                        .min()
                        .zip(mapping.ino())
                        .map(|(minor, inode)| FileId {
                            device: rustix::fs::makedev(0, minor),
                            inode,
                        });
                    file.and_then(|file| {
                        self.tapped
                            .news
                            .try_send(News::SharedFile(self.tapped.process.pid(), file))
                            .ok()
                    });
                    None
                }
                // Its body begins with the time.
                _ if (record.ty(), record.misc() & PREEMPTED) == (SWITCH, PREEMPTED) => record
                    .to_contiguous()
                    .first_chunk()
                    .map(|time| Entry::Preempted(u64::from_ne_bytes(*time) as f64 / 1e9)),
                _ => None,
            };
            self.unread.push(entry.unwrap_or(Entry::Other));
        }
    }

    pub fn discard(&mut self) {
        self.fetch();
        self.unread.clear();
    }

    /// Adds Python's frames to the last hit's stack, and returns whether the thread stood still from the hit until now.
    pub fn complete(&mut self, hit: &mut Hit) -> bool {
        if self
            .preempted_at
            .is_none_or(|time| time - hit.time > LONGEST_SWITCH)
        {
            return false;
        }
        let (stack, memory) = (&mut hit.stack, &self.tapped.memory);
        let start = (stack.stack_pointer % PAGE_SIZE) as usize;
        let copy = &stack.memory[start
            ..(start + COMPARED_BYTES)
                .min(stack.pages as usize * PAGE_SIZE as usize)
                .max(start)];
        let mut live = vec![0; copy.len()];
        if memory.read(stack.stack_pointer, &mut live).is_none() || live != copy {
            return false;
        }
        let python = self.tapped.python();
        frames::walk(&python, memory, self.thread, stack);
        self.fetch();
        self.unread.is_empty()
    }

    pub fn send(
        &self,
        time: Seconds,
        what: Activity,
        stack: Option<Box<StackCapture>>,
        counters: Option<Counters>,
    ) {
        let event = Event {
            time,
            pid: self.tapped.process.pid(),
            thread: self.thread,
            what,
        };
        // Waiting for a worker that is behind only makes the ring overflow, which costs the job nothing.
        let _ = self.tapped.news.send(News::Sample(Sample {
            event,
            stack,
            counters,
        }));
    }
}

fn hit(sample: &perf_event::data::Sample) -> Option<Hit> {
    let mut stack: Box<StackCapture> = Box::new(bytemuck::Zeroable::zeroed());
    arch::set_pointers(&mut stack, &sample.regs_user()?.regs)?;
    let (start, copy) = (
        (stack.stack_pointer % PAGE_SIZE) as usize,
        sample.stack_user()?,
    );
    let end = (start + copy.len()).min(STACK_BYTES);
    stack.memory[start..end].copy_from_slice(&copy[..end - start]);
    stack.pages = (end / PAGE_SIZE as usize) as u32;
    Some(Hit {
        time: sample.time()? as f64 / 1e9,
        address: sample.addr()?,
        page_bytes: sample.data_page_size()?.max(PAGE_SIZE),
        stack,
    })
}

/// From Linux 6.12, a thread with a shorter slice takes the CPU from a running one when it wakes. Its share stays the same.
fn ask_for_short_turns() {
    // SAFETY: the attributes are integers, and outlive the call.
    unsafe {
        let attributes = libc::sched_attr {
            size: size_of::<libc::sched_attr>() as u32,
            sched_nice: rustix::process::getpriority_process(None).unwrap_or(0),
            sched_runtime: 100_000,
            ..std::mem::zeroed()
        };
        libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
    }
}
