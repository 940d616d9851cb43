//! The GGUF and SentencePiece readers, the metadata checks and the layouts of the architectures.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| samemodel_core::fuzzing::gguf(data.to_vec()));
