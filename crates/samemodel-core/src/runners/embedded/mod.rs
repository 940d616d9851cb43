//! The engine that is always there: rten, kept to what it computes as ONNX Runtime does.

mod fidelity;
mod watch;

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use foldhash::HashMap;
use itertools::Itertools;
use rten::{ModelOptions, Value};
use rten_tensor::prelude::*;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_tensor::model::graph::ValueInfo;
use samemodel_tensor::model::{Dtype, Tensor};

use super::{Failure, Feed, INSTALL_ADVICE, Program, Runner, Session, values};
use watch::Watch;

/// rten's errors have no kinds to tell a model's fault from its own limits. These words are only ever the model's.
const FAULTS_OF_A_MODEL: [&str; 10] = [
    "Cannot broadcast inputs",
    "Cannot broadcast input with target shape",
    "Cannot broadcast shapes",
    "Columns of first matrix does not match rows of second matrix",
    "Dimensions must be the same except for concat axis",
    "does not match kernel input channels",
    "Input length does not match target shape",
    "Can only remove dimensions of size 1",
    "Split sizes do not sum to dimension size",
    "is out of range",
];

pub struct Embedded;

fn limit(program: &Program, why: impl Display) -> Fault {
    let message = format!("The embedded engine cannot run {} faithfully: {why}. {INSTALL_ADVICE}", program.name());
    Fault::error(Code::EngineLimit, message)
}

/// rten may panic on a graph that it did not foresee.
fn contained<T>(work: impl FnOnce() -> T) -> std::result::Result<T, &'static str> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| "it panicked")
}

impl Runner for Embedded {
    fn label(&self) -> &str {
        "rten 0.28.0"
    }

    fn load<'a>(&self, program: &'a Program, wanted: &[&'a str]) -> Result<Box<dyn Session + 'a>> {
        if let Some(why) = fidelity::obstacle(&program.graph)? {
            return Err(limit(program, why));
        }
        let mut options = ModelOptions::with_all_ops();
        // Fusing would drop the values between nodes.
        options.enable_optimization(false);
        for (name, bytes) in program.read_side_files()? {
            options.external_data(name, bytes);
        }
        let bytes = program.read()?;
        let model = contained(|| options.load(bytes)).map_err(|why| limit(program, why))?;
        let model = model.map_err(|why| limit(program, why))?;
        let watch = Watch::over(&program.graph);
        Ok(Box::new(Loaded { model, program, wanted: wanted.to_vec(), watch }))
    }
}

struct Loaded<'a> {
    model: rten::Model,
    program: &'a Program,
    wanted: Vec<&'a str>,
    watch: Watch<'a>,
}

impl Session for Loaded<'_> {
    fn run(&mut self, feed: &Feed) -> std::result::Result<Vec<Tensor>, Failure> {
        let id = |name: &str| self.model.node_id(name).map_err(|why| limit(self.program, why));
        let inputs = feed.iter().map(|(name, tensor)| Ok((id(name)?, self.to_engine(name, tensor)?.into())));
        let inputs = inputs.collect::<Result<_>>()?;
        let names = self.wanted.iter().copied().chain(self.watch.values()).unique().collect_vec();
        let ids = names.iter().map(|name| id(name)).collect::<Result<Vec<_>>>()?;
        let outputs = contained(|| self.model.run(inputs, &ids, None)).map_err(|why| limit(self.program, why))?;
        let outputs = outputs.map_err(|error| match error.to_string() {
            words if FAULTS_OF_A_MODEL.iter().any(|fault| words.contains(fault)) => Failure::Model(words),
            words => limit(self.program, words).into(),
        })?;
        let outputs: HashMap<_, _> = names.into_iter().zip(outputs).collect();
        if let Some(why) = self.watch.obstacle(&outputs) {
            return Err(limit(self.program, why).into());
        }
        let declared = |name| self.program.output(name).and_then(ValueInfo::declared_dtype);
        Ok(self.wanted.iter().map(|name| from_engine(&outputs[name], declared(name))).collect::<Result<_>>()?)
    }
}

impl Loaded<'_> {
    fn to_engine(&self, name: &str, tensor: &Tensor) -> Result<Value> {
        fn value<T>(tensor: &Tensor, elements: Vec<T>) -> rten_tensor::Tensor<T> {
            let shape = tensor.shape().iter().map(|&size| size as usize).collect_vec();
            rten_tensor::Tensor::from_data(&shape[..], elements)
        }
        let bytes = values::bytes(name, tensor)?;
        Ok(match tensor.dtype {
            Dtype::F32 => value(tensor, values::decode(&bytes, f32::from_le_bytes)).into(),
            Dtype::I32 => value(tensor, values::decode(&bytes, i32::from_le_bytes)).into(),
            Dtype::I8 => value(tensor, values::decode(&bytes, i8::from_le_bytes)).into(),
            Dtype::U8 => value(tensor, bytes).into(),
            Dtype::Bool => value(tensor, values::decode(&bytes, |[byte]| i32::from(byte != 0))).into(),
            Dtype::I64 => {
                let narrowed = values::decode(&bytes, i64::from_le_bytes).into_iter().map(i32::try_from).try_collect();
                let why = |_| limit(self.program, format_args!("the integers of {name} need more than 32 bits"));
                value::<i32>(tensor, narrowed.map_err(why)?).into()
            }
            other => return Err(limit(self.program, format_args!("{name} is {other}"))),
        })
    }
}

/// rten holds booleans and both widths of integer as i32.
fn from_engine(value: &Value, declared: Option<Dtype>) -> Result<Tensor> {
    let (dtype, bytes) = match (value, declared) {
        (Value::FloatTensor(it), _) => (Dtype::F32, values::encode(&it.to_slice(), f32::to_le_bytes)),
        (Value::Int32Tensor(it), Some(Dtype::Bool)) => (Dtype::Bool, it.iter().map(|&it| u8::from(it != 0)).collect()),
        (Value::Int32Tensor(it), Some(Dtype::I32)) => (Dtype::I32, values::encode(&it.to_slice(), i32::to_le_bytes)),
        (Value::Int32Tensor(it), _) => (Dtype::I64, values::encode(&it.to_slice(), |it| i64::from(it).to_le_bytes())),
        (Value::Int8Tensor(it), _) => (Dtype::I8, values::encode(&it.to_slice(), i8::to_le_bytes)),
        (Value::UInt8Tensor(it), _) => (Dtype::U8, it.to_vec()),
        _ => return Ok(Tensor::unread("it is a sequence")),
    };
    values::tensor(dtype, &value.shape().iter().map(|&size| size as u64).collect_vec(), bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_label_names_the_version_that_is_required() {
        let version = Embedded.label().trim_start_matches("rten ");
        assert!(include_str!("../../../../../Cargo.toml").contains(&format!("rten = {{ version = \"={version}\"")));
    }

    #[test]
    fn a_panic_is_contained() {
        assert_eq!(contained(|| rten_tensor::Tensor::from_data(&[2], vec![1])).err(), Some("it panicked"));
    }
}
