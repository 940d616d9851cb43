//! The readers of ZeRO, Megatron, Meta's ranks, Orbax and NeMo, which go by the names of files.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| samemodel_core::fuzzing::folder(data.to_vec()));
