//! Entry points for the targets in fuzz/. Each must return, whatever its input.

use crate::bytes::{Cursor, Memory};
use crate::measure::{Meter, Survey, Tolerance};
use crate::model::Model;
use crate::pairing::Policy;
use crate::pairing::rules::Rules;
use crate::progress::Progress;
use crate::{formats, judge, pairing};

/// Larger tensors are legal, but would only slow the fuzzer down.
const MOST_BYTES_READ: u64 = 1 << 16;

/// Reads `data` as a model file, and then its tensors.
pub fn model(data: Vec<u8>) {
    let Ok(parsed) = formats::read(&Memory::blob("fuzz", data)) else { return };
    let tensors = parsed
        .model
        .tensors()
        .map(|(_, tensor)| tensor)
        .filter(|it| it.is_readable() && it.byte_len() <= MOST_BYTES_READ);
    for tensor in tensors.take(64) {
        Meter::new(Progress::default()).profiles(&[Survey { tensor, moments: true, checksum: true }]).ok();
    }
}

/// Runs the pickle machine alone.
pub fn pickle(data: Vec<u8>) {
    formats::pickle::load(&mut Cursor::new(Memory::blob("fuzz", data))).ok();
}

/// Whatever rules are read must be read again from what is written.
pub fn rules(data: Vec<u8>) {
    if let Ok(rules) = Rules::read(&*Memory::blob("fuzz", data)) {
        let written = rules.to_toml();
        let again = Rules::read(&*Memory::blob("fuzz", written.clone().into())).expect("written rules can be read");
        assert_eq!(again.to_toml(), written);
    }
}

/// Walks `data` as ONNX whatever it starts with, then checks its graph and traces it against itself.
pub fn onnx(data: Vec<u8>) {
    let Ok(parsed) = formats::onnx::read(&Memory::blob("fuzz", data), None) else { return };
    let (model, meter, rules) = (parsed.model, Meter::new(Progress::default()), Rules::default());
    model.graph.as_deref().map(judge::graph::examine);
    if model.tensors().any(|(_, tensor)| tensor.byte_len() > MOST_BYTES_READ) {
        return;
    }
    let policy = Policy {
        source_key: None,
        export_key: None,
        ignore: &[],
        allow_missing: &[],
        rules: &rules,
        tolerance: Tolerance::default(),
        same_loader: false,
        is_whole: false,
        weights_only: false,
    };
    let weights = Model::of(model.items.clone());
    for models in [[&weights, &model], [&model, &weights], [&model, &model]] {
        pairing::plan(models, &policy, &meter).ok();
    }
}
