//! leakwatch's kernel programs. Each one first checks that the current process is in scope.
#![no_std]
#![no_main]
#![expect(
    internal_features,
    reason = "the BPF target has atomic addition only as an intrinsic"
)]
#![feature(core_intrinsics)]

mod allocator;
mod device;
mod flight;
mod kernel;
mod lifecycle;
mod mappings;
mod maps;
mod output;
mod pages;
mod python;
mod watchpoint;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects this loop, so no program that could panic ever loads.
    loop {}
}
