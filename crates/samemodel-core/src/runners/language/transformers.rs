//! A transformers, PEFT or sentence-transformers folder, run in the user's own Python.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;

use samemodel_base::fault::Result;
use samemodel_tensor::model::Tensor;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::worker::{Call, Worker};
use super::{Batch, Facts, ModelRunner, Patience, Precision, Prediction, Reading, Sequence, Stops};
use crate::runners::Feed;

/// One process for both sides, since importing PyTorch takes seconds. It starts with the first folder.
pub struct Python {
    worker: Option<Rc<RefCell<Worker>>>,
    opened: usize,
    trusts_code: bool,
    patience: Patience,
}

impl Python {
    pub fn new(trusts_code: bool, patience: &Patience) -> Self {
        Self { worker: None, opened: 0, trusts_code, patience: patience.clone() }
    }

    /// It computes in f32, unless `as_stored`.
    pub fn open(&mut self, name: &str, folder: &Path, as_stored: bool) -> Result<Transformers> {
        self.open_with(name, folder, as_stored, true)
    }

    /// For the tokenizer and settings that lie beside a model of another format.
    pub fn open_text(&mut self, name: &str, folder: &Path) -> Result<Transformers> {
        self.open_with(name, folder, false, false)
    }

    fn open_with(&mut self, name: &str, folder: &Path, as_stored: bool, has_weights: bool) -> Result<Transformers> {
        let worker = match self.worker.take() {
            Some(worker) => worker,
            None => Rc::new(Worker::start("transformers", "run_transformers.py", &self.patience)?.into()),
        };
        (self.worker, self.opened) = (Some(worker.clone()), self.opened + 1);
        let model = Transformers { worker, number: self.opened, name: name.to_owned(), facts: Facts::default() };
        let (path, trust) = (folder.to_string_lossy(), self.trusts_code);
        let options = json!({"path": path, "trusts_code": trust, "as_stored": as_stored, "has_weights": has_weights});
        Ok(Transformers { facts: model.ask("open", options)?, ..model })
    }
}

pub struct Transformers {
    worker: Rc<RefCell<Worker>>,
    number: usize,
    name: String,
    facts: Facts,
}

impl Transformers {
    /// Completes a batch of token ids, or replaces it with seeded inputs of the kind that the model reads.
    pub fn inputs(&self, text: Feed, seed: usize) -> Result<Feed> {
        self.exchange("inputs", json!({"seed": seed}), text)
    }

    /// From now on, runs with these in place of the stored tensors of the same names, and with an untied `head`.
    pub fn take_weights(&mut self, mut weights: Feed, head: Option<Tensor>) -> Result<()> {
        const HEAD: &str = "(head)";
        self.unload()?;
        let arguments = json!({"head": head.as_ref().map(|_| HEAD)});
        weights.extend(head.map(|head| (HEAD.to_owned(), head)));
        self.exchange("take_weights", arguments, weights).map(drop)
    }

    /// What the later stages of a sentence-transformers model, which has run, make of another model's token vectors.
    pub fn pool(&self, tokens: &Tensor, mask: &Tensor) -> Result<Feed> {
        let features = [("token_embeddings", tokens), ("attention_mask", mask)];
        self.exchange("pool", json!({}), features.map(|(name, it)| (name.to_owned(), it.clone())).into())
    }

    fn call<'a>(&'a self, name: &'a str, arguments: Value, tensors: Feed) -> Call<'a> {
        Call { model: (self.number, &self.name), name, arguments, tensors }
    }

    fn ask<T: DeserializeOwned>(&self, name: &str, arguments: Value) -> Result<T> {
        self.worker.borrow_mut().call(self.call(name, arguments, Feed::new()), &mut |_, _| Ok(()))
    }

    fn exchange(&self, name: &str, arguments: Value, tensors: Feed) -> Result<Feed> {
        self.worker.borrow_mut().tensors(self.call(name, arguments, tensors))
    }
}

impl ModelRunner for Transformers {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn read(&mut self, chats: &[Value], texts: &[String]) -> Result<Reading> {
        self.ask("read", json!({"chats": chats, "texts": texts}))
    }

    fn stops(&mut self, _: &BTreeSet<u32>) -> Result<Option<Stops>> {
        self.ask("stops", json!({}))
    }

    fn spell(&mut self, id: u32) -> Result<Option<String>> {
        self.ask("spell", json!({"id": id}))
    }

    fn predict(&mut self, sequence: &Sequence, each: &mut dyn FnMut(Prediction) -> Result<()>) -> Result<()> {
        self.worker.borrow_mut().predict(self.call("predict", json!(sequence), Feed::new()), each)
    }

    fn encode(&mut self, batch: &Batch) -> Result<Feed> {
        self.exchange("encode", json!({"texts": batch.texts, "watched": batch.watched}), batch.inputs.clone())
    }

    fn add_noise(&mut self, precision: Precision) -> Result<bool> {
        self.ask("round", json!(precision)).map(|()| true)
    }

    fn unload(&mut self) -> Result<()> {
        self.ask("unload", json!({}))
    }

    fn as_transformers(&mut self) -> Option<&mut Transformers> {
        Some(self)
    }
}
