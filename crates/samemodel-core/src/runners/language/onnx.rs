//! An ONNX model as transformers' exporters write it, with or without a cache of keys and values.

use std::collections::BTreeSet;
use std::ops::Range;

use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_tensor::model::graph::{Dim, ValueInfo};
use samemodel_tensor::model::{Dtype, Tensor};
use serde_json::Value;

use super::{Batch, Facts, ModelRunner, Prediction, Reading, Sequence, Stops, TOKEN_STATES, Transformers};
use crate::runners::{Failure, Feed, Program, Runner, Session, values};

const CHUNK: usize = 512;
/// The last tokens are fed one at a time, as in generation.
const SINGLE_STEPS: usize = 8;
const ROWS_AT_ONCE: u64 = 32;

pub struct Onnx<'a> {
    engine: &'a dyn Runner,
    program: &'a Program,
    session: Option<Box<dyn Session + 'a>>,
    /// The tokenizer and settings beside it.
    text: Option<Transformers>,
    facts: Facts,
}

impl<'a> Onnx<'a> {
    pub fn new(engine: &'a dyn Runner, program: &'a Program, text: Option<Transformers>) -> Self {
        let facts = Facts { label: engine.label().to_owned(), ..Facts::default() };
        Self { engine, program, session: None, text, facts }
    }

    fn run(&mut self, feed: &Feed) -> Result<Feed> {
        let names = self.program.output_names();
        let session = self.session.take().map_or_else(|| self.engine.load(self.program, &names), Ok)?;
        match self.session.insert(session).run(feed) {
            Ok(tensors) => Ok(names.into_iter().map(str::to_owned).zip(tensors).collect()),
            Err(Failure::Other(fault)) => Err(fault),
            Err(Failure::Model(words)) => {
                let shapes = feed.iter().take(4).map(|(name, it)| format!("{name} {:?}", it.shape())).join(", ");
                Err(Fault::error(Code::RunFails, format!("{} fails on {shapes}: {words}", self.program.name())))
            }
        }
    }

    /// Each input of the cache, with the output that gives its next value.
    fn cache(&self) -> Vec<(&'a ValueInfo, &'a str)> {
        let inputs = self.program.graph.required_inputs().filter(|it| is_cache(&it.name));
        let outputs = self.program.output_names().into_iter().filter(|name| is_cache(name)).collect_vec();
        let place = |name: &str| name.trim_start_matches(|it: char| !it.is_ascii_digit()).to_owned();
        let next = |(at, input): (usize, &'a ValueInfo)| {
            let named = outputs.iter().filter(|name| place(name) == place(&input.name)).exactly_one();
            Some((input, *named.ok().or(outputs.get(at))?))
        };
        inputs.enumerate().filter_map(next).collect()
    }

    /// The inputs for the tokens at `places` of each of `rows` rows: those of `given`, and those that follow from them.
    fn feed(&self, given: &Feed, rows: u64, places: Range<u64>) -> Result<Feed> {
        let length = places.end - places.start;
        let make = |input: &ValueInfo| {
            let dtype = input.declared_dtype()?;
            let positions = || (0..rows).flat_map(|_| places.clone());
            match (given.iter().find(|(name, _)| *name == input.name), &*input.name) {
                (Some((_, tensor)), _) => tensor.cast(dtype).map(Ok).or_else(|| recast(tensor, dtype)),
                (_, "attention_mask") => integers(dtype, &[rows, places.end], (0..rows * places.end).map(|_| 1)),
                (_, "token_type_ids") => Some(Ok(Tensor::zeros(dtype, [rows, length][..].into()))),
                (_, "position_ids") => integers(dtype, &[rows, length], positions()),
                (_, "cache_position") => integers(dtype, &[length], places.clone()),
                (_, "use_cache_branch") => integers(dtype, &[1], [u64::from(places.start > 0)]),
                (_, name) if is_cache(name) && places.start == 0 => empty_cache(input, rows).map(Ok),
                _ => None,
            }
        };
        let inputs = self.program.graph.required_inputs().map(|input| match make(input) {
            Some(tensor) => Ok((input.name.clone(), tensor?)),
            None => Err(self.program.misfit(format_args!("No value is known for the input {}", input.name))),
        });
        inputs.collect()
    }
}

fn is_cache(name: &str) -> bool {
    name.starts_with("past") || name.starts_with("present")
}

/// The past is the last free axis, and the batch is any other.
fn empty_cache(input: &ValueInfo, rows: u64) -> Option<Tensor> {
    let dims = input.declared_shape()?;
    let past = dims.iter().rposition(|dim| !matches!(dim, Dim::Fixed(_)))?;
    let size = |(at, dim): (usize, &Dim)| match dim {
        Dim::Fixed(size) => *size,
        _ if at == past => 0,
        _ => rows,
    };
    Some(Tensor::zeros(input.declared_dtype()?, dims.iter().enumerate().map(size).collect()))
}

fn integers(dtype: Dtype, shape: &[u64], numbers: impl IntoIterator<Item = u64>) -> Option<Result<Tensor>> {
    let bytes = numbers.into_iter().flat_map(|it| it.to_le_bytes().into_iter().take(dtype.width()));
    dtype.float().is_none().then(|| values::tensor(dtype, shape, bytes.collect()))
}

fn recast(tensor: &Tensor, dtype: Dtype) -> Option<Result<Tensor>> {
    let bytes = values::bytes("an input", tensor).ok().filter(|_| tensor.dtype == Dtype::I64)?;
    integers(dtype, tensor.shape(), values::decode(&bytes, u64::from_le_bytes))
}

impl ModelRunner for Onnx<'_> {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn read(&mut self, chats: &[Value], texts: &[String]) -> Result<Reading> {
        self.text.as_mut().map_or(Ok(Reading::default()), |it| it.read(chats, texts))
    }

    fn stops(&mut self, candidates: &BTreeSet<u32>) -> Result<Option<Stops>> {
        self.text.as_mut().map_or(Ok(None), |it| it.stops(candidates))
    }

    fn spell(&mut self, id: u32) -> Result<Option<String>> {
        self.text.as_mut().map_or(Ok(None), |it| it.spell(id))
    }

    fn predict(&mut self, sequence: &Sequence, each: &mut dyn FnMut(Prediction) -> Result<()>) -> Result<()> {
        let (Sequence { ids, start, .. }, cache) = (sequence, self.cache());
        let prompt = ids.len().saturating_sub(SINGLE_STEPS).max(1);
        let cuts = (0..prompt).step_by(CHUNK).chain(prompt..ids.len()).filter(|&it| it == 0 || !cache.is_empty());
        let mut past = Feed::new();
        for (first, end) in cuts.chain([ids.len()]).tuple_windows() {
            let length = (end - first) as u64;
            let bytes = values::encode(&ids[first..end], |id| u64::from(id).to_le_bytes());
            past.push(("input_ids".to_owned(), values::tensor(Dtype::I64, &[1, length], bytes)?));
            let outputs = self.run(&self.feed(&past, 1, first as u64..end as u64)?)?;
            let named = |name: &str| outputs.iter().find(|it| it.0 == name).map(|it| it.1.clone());
            let logits = outputs.iter().find_or_first(|it| it.0 == "logits").and_then(|(_, it)| match it.shape() {
                &[1, rows, width] if rows == length => it.reshaped(&[rows, width]),
                _ => None,
            });
            let logits = logits.ok_or_else(|| self.program.misfit("No output holds the logits of every position"))?;
            for row in (start.saturating_sub(first) as u64..length).step_by(ROWS_AT_ONCE as usize) {
                each(Prediction::Logits(logits.slice(0, row, ROWS_AT_ONCE.min(length - row))))?;
            }
            past = cache.iter().filter_map(|(input, output)| Some((input.name.clone(), named(output)?))).collect();
        }
        Ok(())
    }

    fn encode(&mut self, batch: &Batch) -> Result<Feed> {
        let mut given = batch.inputs.clone();
        // An exporter names a lone input as it likes.
        if let (Ok(input), [(name, _)]) = (self.program.graph.required_inputs().exactly_one(), &mut given[..]) {
            name.clone_from(&input.name);
        }
        let length = batch.rows.iter().map(Vec::len).max().unwrap_or_default() as u64;
        let outputs = self.run(&self.feed(&given, batch.rows.len() as u64, 0..length)?)?;
        let renamed = |(name, tensor): (String, _)| match &*name {
            "token_embeddings" => (TOKEN_STATES.to_owned(), tensor),
            _ => (name, tensor),
        };
        Ok(outputs.into_iter().filter(|(name, _)| !is_cache(name)).map(renamed).collect())
    }

    fn unload(&mut self) -> Result<()> {
        self.session = None;
        Ok(())
    }
}
