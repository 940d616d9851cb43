//! Any model file: safetensors, PyTorch's zip and legacy forms, TorchScript, .pt2, .npy and .npz.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| samemodel_core::fuzzing::model(data.to_vec()));
