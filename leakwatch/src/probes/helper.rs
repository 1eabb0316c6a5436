//! Adds and removes traps from a short-lived process that a kill of ours does not reach.
//!
//! The kernel patches a target's code through `get_user_pages`, which gives up when its caller has
//! a fatal signal pending. A thread that is killed inside such a call, or whose process exits
//! meanwhile, therefore leaves traps that nothing owns, and the job pays for them until it ends.

use std::ffi::{c_int, c_long, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};

/// A descriptor whose closing removes traps.
pub(super) struct Link(RawFd);

impl Link {
    /// # Safety
    /// The system call must return a new descriptor, and the pointers among `arguments` must be valid.
    pub unsafe fn open(number: c_long, arguments: [usize; 5]) -> io::Result<Self> {
        // SAFETY: up to the caller.
        unsafe { in_helper(number, arguments) }.map(|descriptor| Self(descriptor as RawFd))
    }

    /// # Safety
    /// `attributes` must begin like the kernel's for `BPF_LINK_CREATE`, and its pointers must be valid.
    pub unsafe fn create<T>(attributes: &T) -> io::Result<Self> {
        const BPF_LINK_CREATE: usize = 28;
        let arguments = [
            BPF_LINK_CREATE,
            std::ptr::from_ref(attributes) as usize,
            size_of::<T>(),
            0,
            0,
        ];
        // SAFETY: up to the caller.
        unsafe { Self::open(libc::SYS_bpf, arguments) }
    }
}

impl AsRawFd for Link {
    fn as_raw_fd(&self) -> RawFd {
        self.0
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours, and is not used again.
        let _ = unsafe { in_helper(libc::SYS_close, [self.0 as usize, 0, 0, 0, 0]) };
    }
}

struct Call {
    number: c_long,
    arguments: [usize; 5],
    result: Result<c_long, c_int>,
}

impl Call {
    /// Takes no lock and allocates nothing: the threads that hold the locks may be dead.
    unsafe fn make(&mut self) {
        let [a, b, c, d, e] = self.arguments;
        // SAFETY: up to whoever chose the call.
        self.result = match unsafe { libc::syscall(self.number, a, b, c, d, e) } {
            -1 => Err(io::Error::last_os_error()
                .raw_os_error()
                .unwrap_or(libc::EIO)),
            value => Ok(value),
        };
    }
}

extern "C" fn helper(call: *mut c_void) -> c_int {
    // SAFETY: the thread that owns the call sleeps until we exit, or has died and left its stack mapped.
    unsafe {
        // A shell kills a whole process group.
        libc::setpgid(0, 0);
        (*call.cast::<Call>()).make();
    }
    0
}

/// The helper shares our memory and descriptors, so it costs no more than a thread. If we die, it is
/// their last holder, and closes the remaining links as it exits.
unsafe fn in_helper(number: c_long, arguments: [usize; 5]) -> io::Result<c_long> {
    let mut call = Call {
        number,
        arguments,
        result: Err(libc::EINTR),
    };
    let mut stack = MaybeUninit::<[u128; 1024]>::uninit();
    let (mut all, mut earlier) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: with CLONE_VFORK the stack and the call outlive the helper, and no handler runs on that stack.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), earlier.as_mut_ptr());
        let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_VFORK;
        match libc::clone(
            helper,
            stack.as_mut_ptr().add(1).cast(),
            flags,
            (&raw mut call).cast(),
        ) {
            // Out of pids: a window must close all the same.
            -1 => call.make(),
            pid => _ = libc::waitpid(pid, std::ptr::null_mut(), libc::__WCLONE),
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, earlier.as_ptr(), std::ptr::null_mut());
    }
    call.result.map_err(io::Error::from_raw_os_error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_process_makes_the_call_on_our_descriptors() {
        // SAFETY: neither call takes a pointer.
        let (pid, event) = unsafe {
            (
                in_helper(libc::SYS_getpid, [0; 5]),
                Link::open(libc::SYS_eventfd2, [0; 5]),
            )
        };
        assert_ne!(pid.unwrap(), c_long::from(std::process::id()));
        let event = event.unwrap();
        let target = std::fs::read_link(format!("/proc/self/fd/{}", event.as_raw_fd())).unwrap();
        assert_eq!(target.to_str(), Some("anon_inode:[eventfd]"));
        // SAFETY: as above.
        let failure = unsafe { in_helper(libc::SYS_dup, [usize::MAX; 5]) };
        assert_eq!(failure.unwrap_err().raw_os_error(), Some(libc::EBADF));
    }
}
