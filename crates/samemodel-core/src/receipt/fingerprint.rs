//! Computes a model's fingerprint from its names, dtypes, shapes and values, independent of file format.

use std::collections::BTreeMap;

use blake3::Hash;
use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_tensor::measure::Meter;
use samemodel_tensor::model::{Datum, Metadata, Model, Tensor, Value};

use super::transcript::Transcript;
use super::{Fingerprint, graph};

/// Hex digits of the per-tensor hash that identifies which tensor changed. No pass depends on it.
const MARK_DIGITS: usize = 16;

/// A model with its tensors hashed, from which a fingerprint is computed without more reading.
pub struct Hashed<'m> {
    /// Each with the hash of its values.
    pub tensors: BTreeMap<&'m str, (&'m Tensor, Hash)>,
    values: Option<String>,
    graph: Option<String>,
    metadata: Option<String>,
}

/// The name of `name` relative to `key`, if it is in that part of the model.
pub fn name_under<'m>(model: &Model, name: &'m str, key: &str) -> Option<&'m str> {
    match key.trim_end_matches('.') {
        _ if model.is_unnamed => Some(""),
        key if name == key => Some(names::last_segment(name)),
        key => names::below(name, key),
    }
}

impl<'m> Hashed<'m> {
    /// Reads the part of `model` under `key`, which is empty for all of it.
    pub fn read(model: &'m Model, key: &str, meter: &Meter) -> Result<Self> {
        let named = |name: &'m str| name_under(model, name, key);
        let saved = model.items.iter().filter(|item| !(model.is_live && item.incidental));
        let (names, tensors): (Vec<_>, Vec<_>) =
            saved.filter_map(|item| Some((named(&item.name)?, item.tensor()?))).unzip();
        if let Some((name, why)) = names.iter().zip(&tensors).find_map(|(name, it)| Some((name, it.why_unread()?))) {
            return Err(Fault::error(Code::Unread, format!("{name} cannot be read for a fingerprint: {why}.")));
        }
        let hashes = meter.hashes(&tensors)?;
        let mut tensors: BTreeMap<_, _> = names.into_iter().zip(tensors.into_iter().zip(hashes)).collect();
        for tie in &model.declared_ties {
            if let Some((dropped, &kept)) = named(&tie.dropped).zip(named(&tie.kept).and_then(|it| tensors.get(it))) {
                tensors.entry(dropped).or_insert(kept);
            }
        }

        // The attributes of a pickled module vary with PyTorch's version; the strings of a graph are its weights.
        let items = model.items.iter().filter(|item| !item.incidental || model.graph.is_some());
        let plain = items.filter_map(|item| match &item.value {
            Value::Plain(plain) => Some((named(&item.name)?, plain)),
            Value::Tensor(_) => None,
        });
        let plain = plain.sorted_by_key(|(name, _)| *name);
        let values = (plain.len() > 0).then(|| {
            Transcript::titled("samemodel values v1").list(plain, |out, (name, it)| out.text(name).plain(it)).finish()
        });
        let graph = model.graph.as_deref().map(|graph| graph::hash(graph, meter)).transpose()?;
        Ok(Self { tensors, values, graph, metadata: model.metadata.as_deref().map(hash_metadata) })
    }

    pub fn fingerprint(&self) -> Fingerprint {
        let blake3 = Transcript::titled("samemodel fingerprint v1")
            .list(&self.tensors, |out, (name, (tensor, values))| out.text(name).tensor(tensor, values))
            .finish();
        Fingerprint {
            version: Fingerprint::VERSION,
            tensors: self.tensors.len() as u64,
            blake3,
            values: self.values.clone(),
            graph: self.graph.clone(),
            metadata: self.metadata.clone(),
        }
    }

    pub fn marks(&self) -> BTreeMap<String, String> {
        let mark = |(tensor, values): &(&Tensor, Hash)| Transcript::default().tensor(tensor, values).finish();
        self.tensors.iter().map(|(&name, hashed)| (name.to_owned(), mark(hashed)[..MARK_DIGITS].to_owned())).collect()
    }
}

/// The settings and tokenizer of a GGUF model, however it is split.
fn hash_metadata(metadata: &Metadata) -> String {
    fn datum<'t>(out: &'t mut Transcript, value: &Datum) -> &'t mut Transcript {
        match value {
            Datum::One(plain) => out.plain(plain),
            Datum::List(items) => out.text("list").list(items.iter(), |out, item| datum(out, &item)),
        }
    }
    let keys = metadata.values.iter().filter(|(key, _)| !key.starts_with("split.")).collect_vec();
    Transcript::titled("samemodel metadata v1").list(keys, |out, (key, value)| datum(out.text(key), value)).finish()
}

#[cfg(test)]
mod tests {
    use samemodel_tensor::model::Dtype;

    /// A dtype's name is part of every fingerprint that users hold.
    #[test]
    fn every_dtype_has_its_name_in_the_specification() {
        let specification = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/receipts.md");
        let specification = std::fs::read_to_string(specification).unwrap();
        for dtype in Dtype::ALL {
            assert!(specification.contains(&format!("`{dtype}`")), "{dtype}");
        }
    }
}
