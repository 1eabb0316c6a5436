//! The maps, and safe access to them.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, PerCpuArray, RingBuf};
use leakwatch_common::*;

const THREAD_SLOTS: u32 = 8192;

// Every hash map is preallocated. Before Linux 6.1, a tracing program that uses any other kind trips a warning in
// the verifier, which taints the kernel and panics a host with `panic_on_warn`.
#[map]
pub static WATCHED: HashMap<u32, Watched> = HashMap::with_max_entries(MAX_PROCESSES, 0);
#[map]
pub static SAMPLED: HashMap<u32, Sampling> = HashMap::with_max_entries(MAX_SAMPLED_PROCESSES, 0);
/// How the flight recorder walks a process's frames, whether or not that is sampled.
#[map]
pub static INTERPRETERS: HashMap<u32, PythonLayout> =
    HashMap::with_max_entries(MAX_SAMPLED_PROCESSES, 0);
#[map]
pub static BLOCKS: HashMap<BlockKey, u8> = HashMap::with_max_entries(MAX_TRACKED_BLOCKS, 0);
#[map]
static GPU_PROBES: HashMap<u32, GpuProbeState> = HashMap::with_max_entries(MAX_GPU_PROBES, 0);
#[map]
pub static WINDOW: Array<Window> = Array::with_max_entries(1, 0);
#[map]
static COUNTERS: PerCpuArray<Counters> = PerCpuArray::with_max_entries(1, 0);
#[map]
static FLIGHT_EVENTS: PerCpuArray<Event> = PerCpuArray::with_max_entries(3, 0);
#[map]
static THREADS: Array<Thread> = Array::with_max_entries(THREAD_SLOTS, 0);
#[map]
pub static LIFECYCLE: RingBuf = RingBuf::with_byte_size(LIFECYCLE_RING_BYTES, 0);
#[map]
pub static SAMPLES: RingBuf = RingBuf::with_byte_size(SAMPLE_RING_BYTES, 0);

/// What one probe leaves for the next on the same thread.
#[repr(C)]
pub struct Thread {
    id: u32,
    /// The window in which the allocator call below began; 0 once it has returned.
    pub call_window: u32,
    pub call_function: u64,
    /// The stack pointer once it has returned.
    pub call_frame: u64,
    pub call_return_address: u64,
    pub call_size: u64,
    /// 0 if the call is not sampled.
    pub call_weight: u64,
    /// Where posix_memalign stores its result; 0 for the other functions.
    pub call_result_slot: u64,
    /// 0 once the fault has been given its page.
    pub fault_address: u64,
    pub fault_code: u32,
    pub fault_in_user_mode: u32,
    pub driver_call: DriverCall,
}

#[repr(C)]
pub struct DriverCall {
    /// 0 once it has returned.
    pub session: u64,
    pub tag: u64,
    pub function: u64,
    pub first: u64,
    /// For a pitched allocation, the number of rows.
    pub size: u64,
    /// Where a pitched allocation stores the bytes of a row.
    pub pitch_slot: u64,
}

/// The current thread's slot. Threads rarely share one; the newcomer then takes it over.
#[inline(always)]
pub fn thread() -> Option<&'static mut Thread> {
    let id = bpf_get_current_pid_tgid() as u32;
    // SAFETY: an array's values live as long as the map, and any bit pattern is valid.
    let slot = unsafe { &mut *THREADS.get_ptr_mut(id % THREAD_SLOTS)? };
    if slot.id != id {
        slot.id = id;
        slot.call_window = 0;
        slot.fault_address = 0;
        slot.driver_call.session = 0;
    }
    Some(slot)
}

#[inline(always)]
pub fn count(update: impl FnOnce(&mut Counters)) {
    if let Some(counters) = COUNTERS.get_ptr_mut(0) {
        // SAFETY: the value is this CPU's own, and lives as long as the map.
        update(unsafe { &mut *counters });
    }
}

#[inline(always)]
pub fn watched(pid: u32) -> Option<&'static mut Watched> {
    // SAFETY: RCU keeps the value's memory valid until the program ends.
    WATCHED.get_ptr_mut(pid).map(|value| unsafe { &mut *value })
}

#[inline(always)]
pub fn sampled(pid: u32) -> Option<&'static mut Sampling> {
    // SAFETY: RCU keeps the value's memory valid until the program ends.
    SAMPLED.get_ptr_mut(pid).map(|value| unsafe { &mut *value })
}

#[inline(always)]
pub fn flight_event(sender: u32) -> Option<&'static mut Event> {
    // SAFETY: the value is this CPU's and this program's own, and lives as long as the map.
    FLIGHT_EVENTS
        .get_ptr_mut(sender)
        .map(|value| unsafe { &mut *value })
}

#[inline(always)]
pub fn interpreter(pid: u32) -> Option<&'static PythonLayout> {
    // SAFETY: RCU keeps the value's memory valid until the program ends.
    INTERPRETERS.get_ptr(pid).map(|value| unsafe { &*value })
}

#[inline(always)]
pub fn gpu_probes(pid: u32) -> Option<&'static mut GpuProbeState> {
    // SAFETY: RCU keeps the value's memory valid until the program ends.
    GPU_PROBES
        .get_ptr_mut(pid)
        .map(|value| unsafe { &mut *value })
}

/// Adds to a value that the process's other threads add to as well.
#[inline(always)]
pub fn add(total: &mut u64, amount: u64) {
    use core::intrinsics::{AtomicOrdering, atomic_xadd};
    // SAFETY: the reference is valid and aligned.
    unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(total, amount) };
}
