//! What the caller tells a scan.

use std::sync::atomic::AtomicBool;

pub struct ScanRequest<'a> {
    /// Whether a source file is the user's own.
    pub is_users: &'a dyn Fn(&str) -> bool,
    /// Sorted addresses whose holders are wanted. One that is page-aligned stands for its page.
    pub asked: &'a [u64],
    pub cancelled: &'a AtomicBool,
}
