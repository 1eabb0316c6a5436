//! A worker process, and the socket to it. Nothing here ever waits for the worker.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::event::{PollFd, PollFlags};

use crate::framing;
use crate::observation::Pid;
use crate::worker::protocol::{Reply, Request};

/// About a hundred stacks, which a window can make between two turns of the engine's loop.
const SOCKET_BYTES: usize = 4 << 20;

/// What made a worker fail will likely do so again.
pub const PAUSE_AFTER_FAILURE: crate::observation::Seconds = 120.0;

pub struct Link {
    child: Option<Child>,
    pub pid: Pid,
    socket: UnixStream,
    outbox: VecDeque<u8>,
    inbox: Vec<u8>,
}

impl Link {
    pub fn start(recording: Option<File>) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        // Without it the worker only falls behind sooner.
        let _ = rustix::net::sockopt::set_socket_send_buffer_size_force(&socket, SOCKET_BYTES);
        // Our own file, even if an upgrade has replaced it. In a group of its own, Ctrl-C does not reach it.
        let mut command = Command::new("/proc/self/exe");
        if crate::target::ptrace_scope() == 1
            && !crate::target::is_capable(rustix::thread::CapabilitySet::SYS_PTRACE)
        {
            crate::target::lender::serve(&mut command)?;
        }
        let child = command
            .arg0("leakwatch")
            .arg("worker")
            .stdin(OwnedFd::from(theirs))
            .stdout(recording.map_or(Stdio::null(), Stdio::from))
            // One that is stuck in the kernel outlives us, and must not keep our caller's pipe open.
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        Ok(Self {
            pid: child.id(),
            child: Some(child),
            socket,
            outbox: VecDeque::new(),
            inbox: Vec::new(),
        })
    }

    pub fn backlog(&self) -> usize {
        self.outbox.len()
    }

    pub fn send(&mut self, request: &Request) {
        self.outbox.extend(
            &framing::encode(request).expect("requests hold nothing that postcard refuses"),
        );
    }

    pub fn flush(&mut self) {
        // A worker that has gone shows when its replies are read.
        while let Ok(written @ 1..) = self.socket.write(self.outbox.as_slices().0) {
            self.outbox.drain(..written);
        }
        if self.outbox.is_empty() {
            self.outbox.shrink_to(SOCKET_BYTES / 16);
        }
    }

    pub fn poll_fd(&self) -> PollFd<'_> {
        let writable = if self.outbox.is_empty() {
            PollFlags::empty()
        } else {
            PollFlags::OUT
        };
        PollFd::from_borrowed_fd(self.socket.as_fd(), PollFlags::IN | writable)
    }

    /// A worker that has gone ends with [`Reply::Failed`].
    pub fn receive(&mut self) -> Vec<Reply> {
        let is_open = self
            .socket
            .read_to_end(&mut self.inbox)
            .is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        let (mut replies, mut rest) = (Vec::new(), &self.inbox[..]);
        while let Some(reply) = framing::split_off(&mut rest).transpose() {
            let is_garbled = reply.is_err();
            replies.push(reply.unwrap_or_else(|error| {
                Reply::Failed(format!("its answer makes no sense: {error}"))
            }));
            if is_garbled {
                break;
            }
        }
        self.inbox.drain(..self.inbox.len() - rest.len());
        if !is_open {
            let status = self.child.as_mut().and_then(|child| child.try_wait().ok()?);
            let how = status
                .map(|status| format!(" ({status})"))
                .unwrap_or_default();
            replies.push(Reply::Failed(format!(
                "it crashed, ran out of memory or was killed{how}"
            )));
        }
        replies
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let Some(mut child) = self.child.take() else {
            return;
        };
        let _ = child.kill();
        // One that is stuck in the kernel dies only when its mount comes back.
        let _ = std::thread::Builder::new()
            .name("reap".into())
            .spawn(move || child.wait());
    }
}
