//! The pickle machine alone.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| samemodel_core::fuzzing::pickle(data.to_vec()));
