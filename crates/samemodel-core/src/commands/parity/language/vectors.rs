//! Compares the pooled vectors of embedding models, and the outputs of any other model that predicts no tokens.

use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_tensor::model::{Dtype, Region, Tensor};

use super::layers::{self, Layers, WATCHED};
use super::measurement::Probe;
use super::sequences;
use super::sides::Side;
use super::stages::Stage;
use super::text::Script;
use crate::report::Distance;
use crate::runners::language::{Batch, LAYER, ModelRunner, POOLED, Reading, TOKEN_STATES};
use crate::runners::{Feed, values};

const BATCH_SIZES: [usize; 3] = [3, 2, 1];

const LONGEST: usize = 256;
/// RoBERTa counts positions from after its padding token.
const RESERVED_POSITIONS: usize = 2;
/// A text this many times as long as the first is cut off, at a place that is a setting.
const OVERLONG: usize = 12;
/// What sentence-transformers gives for the texts themselves. Only it has a way to.
const OF_TEXTS: &str = "encode";

pub struct Vectors {
    batches: Vec<Batch>,
    /// Servers normalise vectors or not as each request says.
    is_by_direction: bool,
}

impl Vectors {
    pub fn new(script: &Script, reading: &Reading, sides: &mut [Side; 2]) -> Result<Self> {
        let longest = sequences::context(sides).saturating_sub(RESERVED_POSITIONS).clamp(2, LONGEST);
        let cut = |mut ids: Vec<u32>| {
            // The last token is often a separator, which some models pool.
            ids.drain((longest - 1).min(ids.len() - 1)..ids.len() - 1);
            ids
        };
        let rows = sequences::texts(script, reading, sides)?.into_iter().zip(&script.texts);
        let mut rows = rows.filter(|(ids, _)| !ids.is_empty()).map(|(ids, text)| (cut(ids), text.clone()));
        let mut batches = Vec::new();
        for (seed, &size) in BATCH_SIZES.iter().cycle().enumerate() {
            let (rows, mut texts): (Vec<_>, Vec<_>) = rows.by_ref().take(size).unzip();
            let Some(first) = texts.first() else { break };
            texts.extend((seed == 0).then(|| first.repeat(OVERLONG)));
            let mut inputs = padded(&rows)?;
            if let Some(runner) = sides.iter_mut().find_map(|side| side.runner.as_transformers()) {
                inputs = runner.inputs(inputs, seed)?;
            }
            batches.push(Batch { inputs, rows, texts, watched: if seed == 0 { WATCHED } else { 0 } });
        }
        // The source is run first.
        sides[1].runner.unload()?;
        Ok(Self { batches, is_by_direction: sides.iter().any(|side| side.kind.serves()) })
    }

    /// The error of each row, relative to its length. What a model gives for padding is left out.
    fn errors(&self, batch: &Batch, [from, to]: [&Tensor; 2]) -> Result<Vec<f64>> {
        let (shape, is_padded) = (from.shape(), mask(batch).is_some_and(|it| from.shape().starts_with(it.shape())));
        if shape != to.shape() {
            return Ok(vec![f64::INFINITY]);
        }
        let [from, to] = [from.read_f64(&Region::whole(shape))?, to.read_f64(&Region::whole(shape))?];
        if from.iter().any(|it| it.is_nan()) {
            return Err(Fault::error(Code::NonFinite, "The source gives NaN, which proves nothing."));
        }
        let rows = if shape.first() == Some(&(batch.rows.len() as u64)) { batch.rows.len() } else { 1 };
        let width = from.len() / rows;
        let error = |row: usize| {
            let used = if is_padded { width / shape[1] as usize * batch.rows[row].len() } else { width };
            let [from, to] = [&from, &to].map(|all| &all[row * width..][..used]);
            let scale = if self.is_by_direction { layers::length(from) / layers::length(to) } else { 1.0 };
            layers::relative_error(from, &to.iter().map(|it| it * scale).collect_vec())
        };
        Ok((0..rows).map(error).collect())
    }
}

fn padded(rows: &[Vec<u32>]) -> Result<Feed> {
    let length = rows.iter().map(Vec::len).max().unwrap_or_default();
    let tensor = |name: &str, value: fn(u32) -> i64| {
        let all = rows.iter().flat_map(|row| row.iter().map(|&id| value(id)).pad_using(length, |_| 0)).collect_vec();
        let bytes = values::encode(&all, i64::to_le_bytes);
        Ok((name.to_owned(), values::tensor(Dtype::I64, &[rows.len() as u64, length as u64], bytes)?))
    };
    [tensor("input_ids", i64::from), tensor("attention_mask", |_| 1)].into_iter().collect()
}

fn named<'a>(feed: &'a Feed, name: &str) -> Option<&'a Tensor> {
    feed.iter().find(|it| it.0 == name).map(|it| &it.1)
}

fn mask(batch: &Batch) -> Option<&Tensor> {
    named(&batch.inputs, "attention_mask")
}

impl Probe for Vectors {
    type Outputs = Vec<Feed>;

    const STAGE: Stage = Stage::Outputs;
    const MEASURE: &str = "relative error";
    const FLAG: &str = "--rtol";
    const POWER: i32 = 1;

    fn run(
        &self,
        runner: &mut dyn ModelRunner,
        _: Option<&Vec<Feed>>,
        layers: &mut Layers,
        on_progress: &dyn Fn(usize, usize),
    ) -> Result<Vec<Feed>> {
        let run = |(done, batch)| {
            on_progress(done, self.batches.len());
            let (states, outputs): (Feed, _) =
                runner.encode(batch)?.into_iter().partition(|it| it.0.starts_with(LAYER));
            layers.extend(states.into_iter().map(|(layer, state)| ("", layer, state)));
            Ok(outputs)
        };
        self.batches.iter().enumerate().map(run).collect()
    }

    /// Names the export's outputs after the source's, and pools them where only the source does.
    fn align(&self, export: &mut Vec<Feed>, source: &Vec<Feed>, sides: &mut [Side; 2]) -> Result<()> {
        for ((export, source), batch) in export.iter_mut().zip(source).zip(&self.batches) {
            let free = source.iter().filter(|it| it.0 != OF_TEXTS && named(export, &it.0).is_none());
            let mut free = free.collect_vec();
            for (name, tensor) in export.iter_mut().filter(|it| it.0 != OF_TEXTS && named(source, &it.0).is_none()) {
                // BERT's pooler has the shape of a pooled vector, and sentence-transformers does not use it.
                let fitting = free.iter().position(|it| it.1.shape() == tensor.shape() && name != "pooler_output");
                fitting.iter().for_each(|&at| name.clone_from(&free.remove(at).0));
            }
            let tokens = named(export, TOKEN_STATES).filter(|_| free.iter().any(|it| it.0 == POOLED));
            let tokens = tokens.and_then(|it| it.cast(Dtype::F32)).zip(mask(batch));
            if let Some(((tokens, mask), runner)) = tokens.zip(sides[0].runner.as_transformers()) {
                export.extend(runner.pool(&tokens, mask)?);
            }
            // Exporters leave out the lesser outputs, but not the first.
            if source.first().is_none_or(|(main, _)| named(export, main).is_none()) {
                let [ours, theirs] = [source, &*export].map(|it| it.iter().map(|it| &it.0).join(", "));
                let message =
                    format!("The source gives {ours}, and the export {theirs}. The first has no counterpart.");
                return Err(Fault::error(Code::Misfit, message));
            }
        }
        Ok(())
    }

    fn distances(&self, from: &Vec<Feed>, to: &Vec<Feed>) -> Result<Vec<Distance>> {
        let mut distances = Vec::new();
        for (name, _) in from.iter().take(1).flatten() {
            let mut distance = Distance::new(name);
            for (batch, (from, to)) in self.batches.iter().zip(from.iter().zip(to)) {
                if let Some((from, to)) = named(from, name).zip(named(to, name)) {
                    self.errors(batch, [from, to])?.into_iter().for_each(|error| distance.add(error, None));
                }
            }
            distances.extend((distance.samples > 0).then_some(distance));
        }
        Ok(distances)
    }
}
