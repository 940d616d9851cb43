//! Rules files and their patterns.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| samemodel_core::fuzzing::rules(data.to_vec()));
