//! The protobuf walker, the graph check and the tracing of weights.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| samemodel_core::fuzzing::onnx(data.to_vec()));
