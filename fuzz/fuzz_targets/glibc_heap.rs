#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| leakwatch::fuzzing::glibc_heap(bytes));
