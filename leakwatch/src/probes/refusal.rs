//! Why probes were not put on a process.

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(
        "the process has a seccomp filter, and on this kernel a return probe could make that kill it (fixed in Linux 6.14 and in stable updates)"
    )]
    Seccomp,
    #[error("the process uses shadow stacks, on which a return probe can be fatal")]
    ShadowStack,
    #[error("the process has ended")]
    Ended,
    #[error("the probes could not be attached: {0:#}")]
    Attach(#[from] anyhow::Error),
}
