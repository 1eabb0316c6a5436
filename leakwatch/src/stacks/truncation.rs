//! Survives a mapped binary being truncated, as `cp new.so old.so` does.
//!
//! Reading past a file's new end raises SIGBUS. The handler puts zeros there, which the parsers
//! treat as they do any damaged file.

use std::ffi::{c_int, c_void};
use std::sync::Once;

use crate::observation::PAGE_SIZE;

extern "C" fn fill_with_zeros(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: the kernel passes a valid `info`. This code is raised only by a page of a mapped file
    // that has no contents, so nothing that was readable is replaced. Both calls are signal-safe.
    unsafe {
        let page = ((*info).si_addr() as u64 & !(PAGE_SIZE - 1)) as *mut c_void;
        if (*info).si_code != libc::BUS_ADRERR
            || libc::mmap(page, PAGE_SIZE as usize, libc::PROT_READ, flags, -1, 0) != page
        {
            libc::signal(libc::SIGBUS, libc::SIG_DFL);
        }
    }
}

pub fn guard() {
    static INSTALL: Once = Once::new();
    // SAFETY: an all-zero `sigaction` is valid, and the handler has the signature of SA_SIGINFO.
    INSTALL.call_once(|| unsafe {
        let handler = fill_with_zeros as *const () as usize;
        let action = libc::sigaction { sa_sigaction: handler, sa_flags: libc::SA_SIGINFO, ..std::mem::zeroed() };
        libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut());
    });
}

#[cfg(test)]
mod tests {
    use crate::stacks::Binary;

    #[test]
    fn a_binary_that_is_truncated_under_us_reads_as_damaged() {
        let copy = tempfile::NamedTempFile::new().unwrap();
        std::fs::copy("/proc/self/exe", &copy).unwrap();
        let binary = Binary::open(copy.reopen().unwrap(), "copy").unwrap();
        assert!(binary.text().is_some());
        copy.as_file().set_len(0).unwrap();
        assert!(binary.text().is_none());
    }
}
