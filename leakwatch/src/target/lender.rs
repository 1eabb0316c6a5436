//! Under Yama's `ptrace_scope` 1, only a job's ancestors may open its memory. `run` is one and its worker is not, so
//! `run` opens the file for it.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Mutex;

use rustix::fs::{Mode, OFlags};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

/// The number of the worker's socket to its lender.
const VARIABLE: &str = "LEAKWATCH_LENDER";

/// Serves the worker until it has ended and `command` is dropped.
pub fn serve(command: &mut Command) -> io::Result<()> {
    let (ours, theirs) = net::socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?;
    command.env(VARIABLE, theirs.as_raw_fd().to_string());
    // SAFETY: between fork and exec the closure only makes a system call.
    unsafe {
        command.pre_exec(move || {
            Ok(rustix::io::fcntl_setfd(
                &theirs,
                rustix::io::FdFlags::empty(),
            )?)
        })
    };
    let lend = move || {
        while let Some(folder) = receive(ours.as_fd()) {
            let memory = rustix::fs::openat(
                folder,
                "mem",
                OFlags::RDONLY | OFlags::CLOEXEC,
                Mode::empty(),
            );
            send(ours.as_fd(), memory.as_ref().ok().map(AsFd::as_fd));
        }
    };
    std::thread::Builder::new()
        .name("lender".into())
        .spawn(lend)
        .map(drop)
}

/// The memory of the process whose /proc folder this is, if we have a lender that may open it.
pub(super) fn borrow_memory(folder: BorrowedFd) -> Option<File> {
    static TURN: Mutex<()> = Mutex::new(());
    let number = std::env::var(VARIABLE).ok()?.parse::<u16>().ok()?;
    // SAFETY: it was inherited, and is never closed.
    let socket = unsafe { BorrowedFd::borrow_raw(number.into()) };
    let _turn = TURN.lock().ok()?;
    send(socket, Some(folder))
        .then(|| receive(socket))?
        .map(File::from)
}

fn send(socket: BorrowedFd, descriptor: Option<BorrowedFd>) -> bool {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    net::sendmsg(
        socket,
        &[IoSlice::new(&[0])],
        &mut control,
        SendFlags::NOSIGNAL,
    )
    .is_ok()
}

fn receive(socket: BorrowedFd) -> Option<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::io::retry_on_intr(|| {
        net::recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    })
    .ok()?;
    control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    })
}
