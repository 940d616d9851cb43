//! The metadata of a distributed checkpoint, the joining of its chunks, and their own headers.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| samemodel_core::fuzzing::distributed(data.to_vec()));
