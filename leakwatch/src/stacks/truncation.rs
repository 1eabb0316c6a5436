//! A mapped file that survives being truncated, as `cp new.so old.so` does.
//!
//! Reading past a file's new end raises SIGBUS. The handler puts zeros there, which the parsers
//! treat as they do any damaged file. Any other SIGBUS is a fault of ours, and ends the process.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io;
use std::ops::Deref;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::Mmap;

use crate::target::page_bytes;

/// The default `vm.max_map_count` allows no more mappings than this.
const MAX_MAPPINGS: usize = 65_530;
/// The kernel maps below 2^48, so a page's number takes 36 bits of a word. The rest count up to 1 TiB.
const LENGTH_BITS: u32 = 28;
const VACANT: u64 = 0;

/// Each mapping's first page and its number of pages, in one word so that a signal handler can read
/// them without a lock.
static MAPPINGS: [AtomicU64; MAX_MAPPINGS] = [const { AtomicU64::new(VACANT) }; MAX_MAPPINGS];

#[derive(Debug)]
pub struct MappedFile {
    map: Mmap,
    slot: &'static AtomicU64,
}

impl MappedFile {
    pub fn open(file: &File) -> io::Result<Self> {
        install_handler();
        // SAFETY: the mapping is only read. If the file is rewritten in place we read nonsense,
        // which the parsers check for, as they must for any file.
        let map = unsafe { Mmap::map(file) }?;
        let pages = (map.len() as u64).div_ceil(page_bytes());
        if pages >> LENGTH_BITS != 0 {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let entry = (map.as_ptr() as u64 / page_bytes()) << LENGTH_BITS | pages;
        let claim = |slot: &&AtomicU64| {
            slot.compare_exchange(VACANT, entry, Ordering::AcqRel, Ordering::Relaxed)
                .is_ok()
        };
        let slot = MAPPINGS
            .iter()
            .find(claim)
            .ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { map, slot })
    }
}

impl Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}

impl Drop for MappedFile {
    /// This runs before `map` is unmapped, and so before its addresses can be another's.
    fn drop(&mut self) {
        self.slot.store(VACANT, Ordering::Release);
    }
}

fn is_in_mapped_file(address: u64) -> bool {
    MAPPINGS.iter().any(|slot| {
        let entry = slot.load(Ordering::Acquire);
        (address / page_bytes()).wrapping_sub(entry >> LENGTH_BITS) < entry % (1 << LENGTH_BITS)
    })
}

extern "C" fn fill_with_zeros(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: the kernel passes a valid `info`. Only a page of a `MappedFile` that has no contents is
    // replaced, so nothing that was readable is lost. These calls take no lock.
    unsafe {
        let address = (*info).si_addr() as u64;
        let page = (address & !(page_bytes() - 1)) as *mut c_void;
        let is_filled = (*info).si_code == libc::BUS_ADRERR
            && is_in_mapped_file(address)
            && libc::mmap(page, page_bytes() as usize, libc::PROT_READ, flags, -1, 0) == page;
        if !is_filled {
            libc::signal(libc::SIGBUS, libc::SIG_DFL);
            libc::raise(libc::SIGBUS);
        }
    }
}

fn install_handler() {
    static INSTALL: Once = Once::new();
    // SAFETY: an all-zero `sigaction` is valid, and the handler has the signature of SA_SIGINFO.
    INSTALL.call_once(|| unsafe {
        let handler = fill_with_zeros as *const () as usize;
        let action = libc::sigaction {
            sa_sigaction: handler,
            sa_flags: libc::SA_SIGINFO,
            ..std::mem::zeroed()
        };
        libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut());
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads a byte in a child. Returns the byte, or the signal that it died of.
    fn read_in_child(byte: &u8) -> Result<c_int, c_int> {
        let mut status = 0;
        // SAFETY: the child makes only system calls, and reads a byte that is mapped.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                // It is to leave no core file.
                libc::prctl(libc::PR_SET_DUMPABLE, 0_u64);
                libc::_exit(std::ptr::read_volatile(byte).into());
            }
            assert!(child > 0 && libc::waitpid(child, &mut status, 0) == child);
        }
        if libc::WIFEXITED(status) {
            Ok(libc::WEXITSTATUS(status))
        } else {
            Err(libc::WTERMSIG(status))
        }
    }

    #[test]
    fn a_truncated_file_reads_as_zeros_only_through_our_own_mapping() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, vec![7; 3 * page_bytes() as usize + 1]).unwrap();
        let ours = MappedFile::open(file.as_file()).unwrap();
        // SAFETY: only a child reads it, and that one is meant to die.
        let other = unsafe { Mmap::map(file.as_file()) }.unwrap();
        file.as_file().set_len(1).unwrap();
        assert_eq!(read_in_child(&ours[0]), Ok(7));
        assert_eq!(read_in_child(ours.last().unwrap()), Ok(0));
        assert_eq!(read_in_child(other.last().unwrap()), Err(libc::SIGBUS));
    }
}
