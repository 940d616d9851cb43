//! Entry points for the targets in fuzz/. Each must return, whatever its input.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use samemodel_base::bytes::{Bytes, Cursor, Folder, Listed, Memory, Store};
use samemodel_base::fault::{Fault, Result};
use samemodel_base::progress::Progress;
use samemodel_formats as formats;
use samemodel_formats::{FolderFormat, distributed};
use samemodel_tensor::measure::{Meter, Survey, Tolerance};
use samemodel_tensor::model::Model;

use crate::judge;
use crate::loaders::llama_cpp;
use crate::pairing::rules::Rules;
use crate::pairing::{self, Policy};

/// Larger tensors are legal, but would only slow the fuzzer down.
const MOST_BYTES_READ: u64 = 1 << 16;

/// Reads `data` as a model file, and then its tensors.
pub fn model(data: Vec<u8>) {
    let Ok(parsed) = formats::read(&Memory::blob("fuzz", data)) else { return };
    read_tensors(&parsed.model);
}

/// Reads `data` as the metadata of a distributed checkpoint. What follows its first 8 KiB is each rank's file.
pub fn distributed(data: Vec<u8>) {
    let rank = Memory::blob("rank", data.get(8 << 10..).unwrap_or_default().to_vec());
    let Ok(table) = distributed::read_metadata(&Memory::blob("fuzz", data)) else { return };
    let files = table.files().map(|name| (name, rank.clone())).collect();
    if let Ok(parsed) = distributed::join("fuzz", vec![table], files, |_| false) {
        read_tensors(&parsed.model);
    }
}

/// Reads `data` as a folder, in which each file starts with a line `=== PATH`: as a checkpoint, or else file by file.
pub fn folder(data: Vec<u8>) {
    let starts = (0..data.len()).filter(|&at| data[at..].starts_with(b"\n=== ")).chain([data.len()]);
    let file = |(start, end): (usize, usize)| {
        let mut parts = data.get(start + 5..end)?.splitn(2, |&byte| byte == b'\n');
        let path = String::from_utf8_lossy(parts.next()?).into_owned();
        Some((path.clone(), Memory::blob(&path, parts.next()?.to_vec())))
    };
    let files = Arc::new(Files(starts.tuple_windows().filter_map(file).collect()));
    let folder = Folder::root(files.clone());
    let listing =
        folder.list().unwrap_or_default().into_iter().map(|it| if it.is_folder { it.name + "/" } else { it.name });
    let parsed =
        match listing.filter_map(|name| Some((FolderFormat::of(&name)?, name))).min_by_key(|((_, role), _)| *role) {
            Some(((format, _), name)) => vec![(format.read)(&folder, &[name], |_| false)],
            None => files.0.values().map(formats::read).collect(),
        };
    parsed.iter().flatten().for_each(|parsed| read_tensors(&parsed.model));
}

struct Files(BTreeMap<String, Bytes>);

impl Store for Files {
    fn list(&self, path: &str) -> Result<Vec<Listed>> {
        let below = self.0.keys().filter_map(|file| {
            if path.is_empty() { Some(&**file) } else { file.strip_prefix(path)?.strip_prefix('/') }
        });
        let listed = |rest: &str| Listed {
            name: rest.split('/').next().unwrap_or_default().to_owned(),
            is_folder: rest.contains('/'),
        };
        Ok(below.map(listed).dedup().collect())
    }

    fn open(&self, path: &str) -> Result<Bytes> {
        self.0.get(path).cloned().ok_or_else(|| Fault::io(path, &std::io::ErrorKind::NotFound.into()))
    }

    fn describe(&self, path: &str) -> String {
        path.to_owned()
    }
}

fn read_tensors(model: &Model) {
    let tensors =
        model.tensors().map(|(_, tensor)| tensor).filter(|it| it.is_readable() && it.byte_len() <= MOST_BYTES_READ);
    for tensor in tensors.take(64) {
        Meter::new(Progress::default()).profiles(&[Survey { tensor, moments: true, checksum: true }]).ok();
    }
}

/// Runs the pickle machine alone.
pub fn pickle(data: Vec<u8>) {
    formats::pickle::load(&mut Cursor::new(Memory::blob("fuzz", data))).ok();
}

/// Checks that any rules that parse survive a round trip through the writer.
pub fn rules(data: Vec<u8>) {
    if let Ok(rules) = Rules::read(&*Memory::blob("fuzz", data)) {
        let written = rules.to_toml();
        let again = Rules::read(&*Memory::blob("fuzz", written.clone().into())).expect("written rules can be read");
        assert_eq!(again.to_toml(), written);
    }
}

/// Reads `data` as GGUF whatever it starts with, checks its metadata, and pairs it with its own tensors under Hugging
/// Face's names. Also reads it as a SentencePiece model.
pub fn gguf(data: Vec<u8>) {
    let file = Memory::blob("fuzz", data);
    formats::sentencepiece::read(&file).ok();
    let Ok(model) = formats::gguf::read(&file) else { return };
    let Some(metadata) = model.metadata.as_deref() else { return };
    llama_cpp::check(&model);
    llama_cpp::compare_files([metadata; 2], &[]);
    let mut renamed = Model::of(model.items.clone());
    for (theirs, ours) in llama_cpp::Architecture::of(metadata, None).into_iter().flat_map(|it| it.names) {
        let [theirs, ours] = [theirs, ours].map(|module| module.replace("{n}", "0").replace("{e}", "0") + ".");
        for item in renamed.items.iter_mut().filter(|item| item.name.starts_with(&ours)) {
            item.name.replace_range(..ours.len(), &theirs);
        }
    }
    pair_both_ways(&renamed, &model);
}

/// Walks `data` as ONNX whatever it starts with, then checks its graph and traces it against itself.
pub fn onnx(data: Vec<u8>) {
    let Ok(parsed) = formats::onnx::read(&Memory::blob("fuzz", data), None) else { return };
    parsed.model.graph.as_deref().map(judge::graph::examine);
    pair_both_ways(&Model::of(parsed.model.items.clone()), &parsed.model);
}

fn pair_both_ways(weights: &Model, model: &Model) {
    let (meter, rules) = (Meter::new(Progress::default()), Rules::default());
    if model.tensors().any(|(_, tensor)| tensor.byte_len() > MOST_BYTES_READ) {
        return;
    }
    let policy = Policy {
        loaders: Default::default(),
        source_key: None,
        export_key: None,
        ignore: &[],
        allow_missing: &[],
        rules: &rules,
        tolerance: Tolerance::default(),
        same_loader: false,
        is_whole: false,
        weights_only: false,
        outputs_agree: false,
    };
    for models in [[weights, model], [model, weights], [model, model]] {
        if let Ok(plan) = pairing::plan(models, &policy, &meter) {
            judge::judge(&plan.pairs, models[0], policy.tolerance, &meter).ok();
        }
    }
}
