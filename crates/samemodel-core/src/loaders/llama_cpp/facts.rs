//! Represents and compares single settings under their GGUF keys, whichever format stated them.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::Value;

use super::steps::Sizes;
use crate::loaders::formula::Formula;
use crate::report::Severity;
use crate::settings::comparison::{Comparison, SIDES};
use crate::settings::value;

/// Limits the lists that a file can cause to be made.
pub const MOST_LAYERS: u64 = 1024;
/// GGUF holds real numbers as f32.
const RELATIVE_ERROR: f64 = 2.0 * f32::EPSILON as f64;

/// By key, without the architecture's name.
pub type Facts = BTreeMap<String, Fact>;

#[derive(Clone)]
pub struct Fact {
    pub file: String,
    /// The key as its own file spells it.
    pub name: String,
    /// The value, then equivalent values. Null when a loader needs one and has none.
    pub values: Vec<Value>,
    /// False for a loader's default.
    pub is_stated: bool,
    /// The value is worked out from the setting of that name, and from others.
    pub is_derived: bool,
    /// llama.cpp has this value whatever a file says.
    pub is_built_in: bool,
    /// The severity of a difference.
    pub severity: Severity,
}

impl Fact {
    pub fn new(file: &str, name: impl Into<String>, value: impl Into<Value>, is_stated: bool) -> Self {
        Self {
            file: file.to_owned(),
            name: name.into(),
            values: vec![value.into()],
            is_stated,
            is_derived: false,
            is_built_in: false,
            severity: Severity::Error,
        }
    }

    pub fn or(mut self, others: impl IntoIterator<Item = impl Into<Value>>) -> Self {
        self.values.extend(others.into_iter().map(Into::into));
        self
    }

    pub fn minor(self) -> Self {
        Self { severity: Severity::Warning, ..self }
    }

    pub fn value(&self) -> &Value {
        &self.values[0]
    }

    pub fn path(&self) -> Vec<&str> {
        self.name.split('.').collect()
    }

    pub fn describe(&self, side: usize) -> String {
        let (name, value, side) = (&self.name, value::show(self.value()), SIDES[side]);
        match self.value() {
            _ if self.is_built_in => format!("llama.cpp runs the {side} as if {name} were {value}"),
            _ if self.is_derived => format!("{name} gives {value} in the {side}"),
            _ if self.is_stated => format!("{name} is {value} in the {side}"),
            Value::Null => format!("{name} is not set in the {side}"),
            _ => format!("{name} is not set in the {side}, where it comes to {value}"),
        }
    }
}

/// A formula with `#0` gives a list, with a value for each layer.
pub fn evaluate(formula: &Formula, setting: Sizes, layers: impl FnOnce() -> Option<Value>) -> Option<Value> {
    if !formula.has_index() {
        return formula.evaluate(setting, &[]);
    }
    (0..layers()?.as_u64()?.min(MOST_LAYERS)).map(|layer| formula.evaluate(setting, &[layer])).collect()
}

/// The facts that are numbers. A list with one for each layer counts as its largest.
pub fn numbers(facts: Facts) -> BTreeMap<String, f64> {
    let number =
        |value: &Value| value.as_f64().or_else(|| value.as_array()?.iter().filter_map(Value::as_f64).reduce(f64::max));
    facts.into_iter().filter_map(|(key, fact)| Some((key, number(fact.values.last()?)?))).collect()
}

/// A single value agrees with a list that has it for each layer, and a flag with its number.
pub fn agree(one: &Value, other: &Value) -> bool {
    let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from));
    match (one, other) {
        (Value::Array(ours), Value::Array(theirs)) => {
            ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(a, b)| agree(a, b))
        }
        (Value::Array(list), single) | (single, Value::Array(list)) => {
            !list.is_empty() && list.iter().all(|item| agree(item, single))
        }
        _ => match number(one).zip(number(other)) {
            Some((a, b)) if one.is_f64() || other.is_f64() => (a - b).abs() <= RELATIVE_ERROR * a.abs(),
            Some((a, b)) if one.is_boolean() || other.is_boolean() => a == b,
            _ => value::same(one, other),
        },
    }
}

/// Compares the keys that both sides have.
pub fn compare(comparison: &mut Comparison, [source, export]: [&Facts; 2]) {
    for facts in source.iter().filter_map(|(key, ours)| Some([ours, export.get(key)?])) {
        let is_ignored = facts.map(|fact| comparison.ignores(&fact.path())).contains(&true);
        if !is_ignored && !facts[0].values.iter().cartesian_product(&facts[1].values).any(|(a, b)| agree(a, b)) {
            let problem = format!("{}, but {}", facts[0].describe(0), facts[1].describe(1));
            let severity = facts[0].severity.max(facts[1].severity);
            comparison.report(severity, facts.map(|fact| &*fact.file), &facts[0].path(), &problem);
        }
    }
}

/// Reports a setting that side `has` states and the other side lacks.
pub fn unmatched(comparison: &mut Comparison, has: usize, fact: &Fact, severity: Severity) {
    if fact.is_stated {
        let problem = format!("{}, and the {} has no such setting", fact.describe(has), SIDES[1 - has]);
        comparison.report(severity, [&*fact.file; 2], &fact.path(), &problem);
    }
}
