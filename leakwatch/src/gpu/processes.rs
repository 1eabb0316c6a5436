//! The processes on a device, whichever calls the driver has and whatever size it gives their entries.
//!
//! Drivers 535.43 to 535.86 write entries of 32 bytes through the `_v3` calls, and some wrote 16,
//! where the header says 24. nvml-wrapper trusts the header, so the calls are made here.

use std::collections::BTreeMap;

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::{nvmlDevice_t, nvmlReturn_t};

use crate::observation::Pid;

/// More than fit on a device: the context of each takes hundreds of MiB.
const MAX_PROCESSES: usize = 1024;
/// Every version of an entry begins with these two words: the pid, and the bytes that it uses.
const COMMON_WORDS: usize = 2;
const LARGEST_KNOWN_WORDS: usize = 4;
/// Fills the buffer beforehand, to show how much the driver wrote. It is no pid and no size.
const UNWRITTEN: u64 = 0xa5a5_a5a5_a5a5_a5a5;
/// `NVML_VALUE_NOT_AVAILABLE`.
const UNAVAILABLE: u64 = u64::MAX;

type Listing = Vec<(Pid, Option<u64>)>;
type Call<Entry> = unsafe extern "C" fn(nvmlDevice_t, *mut u32, *mut Entry) -> nvmlReturn_t;

/// With the bytes that each uses, where the driver says.
pub fn on(device: &Device) -> Result<BTreeMap<Pid, Option<u64>>, NvmlError> {
    let library = device.nvml().lib();
    macro_rules! first_that_answers {
        ($($call:ident),*) => {
            Err(NvmlError::FunctionNotFound)$(.or_else(|_| list(device, nvml_sym(library.$call.as_ref())?)))*
        };
    }
    let compute = first_that_answers!(
        nvmlDeviceGetComputeRunningProcesses_v2,
        nvmlDeviceGetComputeRunningProcesses_v3,
        nvmlDeviceGetComputeRunningProcesses
    );
    let graphics = first_that_answers!(
        nvmlDeviceGetGraphicsRunningProcesses_v2,
        nvmlDeviceGetGraphicsRunningProcesses_v3,
        nvmlDeviceGetGraphicsRunningProcesses
    );
    let mps = first_that_answers!(
        nvmlDeviceGetMPSComputeRunningProcesses_v2,
        nvmlDeviceGetMPSComputeRunningProcesses_v3,
        nvmlDeviceGetMPSComputeRunningProcesses
    );
    // A process in several lists has the same total in each, where it has one.
    let mut processes: BTreeMap<Pid, Option<u64>> = BTreeMap::new();
    for (pid, bytes) in [
        compute?,
        graphics.unwrap_or_default(),
        mps.unwrap_or_default(),
    ]
    .concat()
    {
        processes
            .entry(pid)
            .and_modify(|known| *known = bytes.max(*known))
            .or_insert(bytes);
    }
    Ok(processes)
}

fn list<Entry>(device: &Device, call: &Call<Entry>) -> Result<Listing, NvmlError> {
    let mut words = vec![UNWRITTEN; 2 * LARGEST_KNOWN_WORDS * MAX_PROCESSES];
    let mut count = MAX_PROCESSES as u32;
    // SAFETY: the handle is valid. The buffer is aligned for any entry, and has room for `count`
    // entries of twice the largest size that a driver is known to write.
    nvml_try(unsafe { call(device.handle(), &mut count, words.as_mut_ptr().cast()) })?;
    Ok(decode(
        &words,
        (count as usize).min(MAX_PROCESSES),
        size_of::<Entry>() / size_of::<u64>(),
    ))
}

fn decode(words: &[u64], count: usize, declared_words: usize) -> Listing {
    let written = words
        .iter()
        .rposition(|word| *word != UNWRITTEN)
        .map_or(0, |last| last + 1);
    // A driver that clears the whole buffer shows nothing of its entries' size.
    let measured = Some(written.div_ceil(count.max(1)))
        .filter(|n| (COMMON_WORDS..=LARGEST_KNOWN_WORDS).contains(n));
    let entries = words
        .chunks_exact(measured.unwrap_or(declared_words))
        .take(count);
    entries
        .map(|entry| {
            (
                entry[0] as Pid,
                Some(entry[1]).filter(|bytes| *bytes != UNAVAILABLE),
            )
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_of_each_known_size_are_read() {
        for (entry_words, background) in [(2, UNWRITTEN), (3, UNWRITTEN), (4, UNWRITTEN), (3, 0)] {
            for count in 0..5 {
                let expected: Listing = (1..=count)
                    .map(|pid| (pid, (pid != 2).then_some(pid.into())))
                    .collect();
                let mut words = vec![background; 64];
                for (entry, (pid, bytes)) in words.chunks_mut(entry_words).zip(&expected) {
                    entry.fill(0);
                    // The padding behind the pid is left as it was.
                    entry[0] = background << 32 | u64::from(*pid);
                    entry[1] = bytes.unwrap_or(UNAVAILABLE);
                }
                assert_eq!(
                    decode(&words, count as usize, 3),
                    expected,
                    "{entry_words} words"
                );
            }
        }
    }
}
