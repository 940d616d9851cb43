//! Implements `--assert GLOB=VALUE`, which requires a value in the final checkpoint.

use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_tensor::measure::Meter;
use samemodel_tensor::model::{Dtype, Item, Number, Plain, Tensor, Value};

use super::checkpoint::Checkpoint;
use crate::report::{Finding, StateKind};
use crate::training;

pub struct Assertion<'a> {
    pattern: &'a str,
    value: &'a str,
}

impl<'a> Assertion<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let parts = text.split_once('=').filter(|(pattern, _)| !pattern.is_empty());
        let wrong =
            || Fault::error(Code::Usage, format!("--assert takes GLOB=VALUE, such as '*step=203', not '{text}'."));
        parts.map(|(pattern, value)| Self { pattern, value }).ok_or_else(wrong)
    }

    /// Every match must hold the value.
    pub fn check(&self, checkpoint: &Checkpoint) -> Result<Finding> {
        let Self { pattern, value } = self;
        let matches = checkpoint.package.model.items.iter().filter(|item| item.is_called(pattern));
        // Logs also hold earlier steps, and a trainer's arguments record the requested values, not the final state.
        let (logged, live): (Vec<_>, Vec<_>) = matches.partition(|item| {
            training::kind_of(item) == StateKind::Bookkeeping || item.name.ends_with(".best_global_step")
        });
        let mut items = if live.is_empty() { logged } else { live };
        // `*step=203` is not meant to match a flag such as `logging_first_step`.
        let is_flag = |item: &&Item| matches!(item.value, Value::Plain(Plain::Bool(_)));
        if value.parse::<f64>().is_ok() && !items.iter().all(is_flag) {
            items.retain(|item| !is_flag(item));
        }
        let mut failing = Vec::new();
        for item in &items {
            match single_value(item, &checkpoint.meter)? {
                Some(found) if self.is_met_by(&found, item) => {}
                Some(found) => failing.push(format!("{} is {found}", item.name)),
                None => failing.push(format!("{} is not a single value", item.name)),
            }
        }
        let asked = format!("--assert '{pattern}={value}'");
        let names: Vec<_> = items.iter().map(|item| item.name.as_str()).collect();
        Ok(if items.is_empty() {
            Finding::error(Code::Assert, format!("{asked} matches nothing in {}.", checkpoint.path.display()))
        } else if failing.is_empty() {
            Finding::note(Code::Assert, format!("{asked} holds for {}.", names::summary(&names)))
        } else {
            Finding::different(Code::Assert, format!("{asked} fails: {}.", names::first_few(&failing)))
        })
    }

    fn is_met_by(&self, found: &Plain, item: &Item) -> bool {
        let wanted = self.value;
        let is_f32 = item.tensor().is_some_and(|tensor| tensor.dtype == Dtype::F32);
        match found {
            Plain::None => wanted.eq_ignore_ascii_case("none") || wanted == "null",
            Plain::Bool(flag) => wanted.eq_ignore_ascii_case(&flag.to_string()),
            Plain::Number(Number::Integer(integer)) => wanted.trim_end_matches(".0").parse() == Ok(*integer),
            Plain::Number(Number::Real(real)) if is_f32 => wanted.parse() == Ok(*real as f32),
            Plain::Number(Number::Real(real)) => wanted.parse() == Ok(*real),
            Plain::Text(text) | Plain::Symbol(text) => **text == *wanted,
            Plain::Number(Number::Complex(..)) | Plain::Bytes(_) => false,
        }
    }
}

pub fn single_value(item: &Item, meter: &Meter) -> Result<Option<Plain>> {
    match &item.value {
        Value::Plain(plain) => Ok(Some(plain.clone())),
        Value::Tensor(tensor) => match tensor.with_unit_axes(&[]).filter(Tensor::is_readable) {
            Some(scalar) => Ok(meter.scalar(&scalar)?.map(Plain::Number)),
            None => Ok(None),
        },
    }
}
