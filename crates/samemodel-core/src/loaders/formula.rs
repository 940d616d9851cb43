//! Evaluates the class tables' formulas over a config. They are in postfix notation, separated by spaces.
//!
//! `$key` is a setting, `#0` the index in the outermost list of modules, `'text` a string, and `?` not known.

use serde::Deserialize;
use serde_json::Value;

use crate::settings::{Config, same_value};

#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub struct Formula(String);

/// The context in which a formula is evaluated.
#[derive(Clone)]
pub struct Context<'a> {
    pub config: &'a Config,
    /// The path of the nested config that `$key` is in, with its dot.
    pub place: String,
    pub indexes: Vec<u64>,
}

impl Formula {
    pub fn holds(&self, context: &Context) -> Option<bool> {
        self.value(context).as_ref().map(is_true)
    }

    pub fn size(&self, context: &Context) -> Option<u64> {
        self.value(context)?.as_u64()
    }

    /// The settings that the formula reads.
    pub fn keys<'a>(&'a self, context: &'a Context) -> impl Iterator<Item = String> {
        self.settings().map(|key| format!("{}{key}", context.place))
    }

    pub fn has_index(&self) -> bool {
        self.0.contains('#')
    }

    pub fn settings(&self) -> impl Iterator<Item = &str> {
        self.0.split(' ').filter_map(|word| word.strip_prefix('$'))
    }

    fn value(&self, context: &Context) -> Option<Value> {
        self.evaluate(&|key| context.config.value(&format!("{}{key}", context.place)), &context.indexes)
    }

    pub fn evaluate(&self, setting: &dyn Fn(&str) -> Option<Value>, indexes: &[u64]) -> Option<Value> {
        let mut stack: Vec<Option<Value>> = Vec::new();
        for word in self.0.split(' ') {
            let value = match (word.split_at_checked(1)?, word) {
                (("$", key), _) => setting(key),
                (("#", depth), _) => indexes.get(depth.parse::<usize>().ok()?).map(|&index| index.into()),
                (("'", text), _) => Some(text.into()),
                (_, "?") => None,
                (_, "int" | "ceil" | "len" | "not" | "bool") => stack.pop()?.and_then(|operand| unary(word, &operand)),
                (_, "else") => {
                    let fallback = stack.pop()?;
                    stack.pop()?.or(fallback)
                }
                (_, "if") => {
                    let (otherwise, then) = (stack.pop()?, stack.pop()?);
                    stack.pop()?.and_then(|condition| if is_true(&condition) { then } else { otherwise })
                }
                (_, constant) if let Ok(constant) = constant.parse() => Some(constant),
                _ => {
                    let (right, left) = (stack.pop()?, stack.pop()?);
                    let is_refuted = word == "and" && [&left, &right].contains(&&Some(false.into()));
                    if is_refuted { Some(false.into()) } else { left.zip(right).and_then(|(a, b)| binary(word, a, b)) }
                }
            };
            stack.push(value);
        }
        stack.pop()?
    }
}

/// Python's truthiness.
fn is_true(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
    }
}

/// Integers stay integers, and must be exactly representable as an f64.
fn number(value: f64) -> Option<Value> {
    (value.abs() < 9e15).then(|| if value.fract() == 0.0 { (value as i64).into() } else { value.into() })
}

fn unary(operator: &str, operand: &Value) -> Option<Value> {
    match operator {
        "int" => number(operand.as_f64()?.trunc()),
        "ceil" => number(operand.as_f64()?.ceil()),
        "len" => Some(operand.as_array().map(Vec::len).or(operand.as_object().map(|it| it.len()))?.into()),
        _ => Some((is_true(operand) == (operator == "bool")).into()),
    }
}

fn binary(operator: &str, left: Value, right: Value) -> Option<Value> {
    let numbers = || left.as_f64().zip(right.as_f64());
    let arithmetic = |compute: fn(f64, f64) -> f64| numbers().and_then(|(left, right)| number(compute(left, right)));
    match operator {
        "+" => arithmetic(|left, right| left + right),
        "-" => arithmetic(|left, right| left - right),
        "*" => arithmetic(|left, right| left * right),
        "/" => arithmetic(|left, right| left / right),
        "//" => arithmetic(|left, right| (left / right).floor()),
        "%" => arithmetic(|left, right| left - right * (left / right).floor()),
        "**" => arithmetic(f64::powf),
        "max" => arithmetic(f64::max),
        "min" => arithmetic(f64::min),
        "<" => numbers().map(|(left, right)| (left < right).into()),
        "==" => Some(same_value(&left, &right).into()),
        "and" => Some((is_true(&left) && is_true(&right)).into()),
        // Either of two tests may be the real condition, so the result is known only if they agree.
        "agree" => (left == right).then_some(left),
        "in" => Some(right.as_array()?.iter().any(|item| same_value(item, &left)).into()),
        "at" => {
            let (items, index) = (left.as_array()?, right.as_i64()?);
            items.get(usize::try_from(if index < 0 { index + items.len() as i64 } else { index }).ok()?).cloned()
        }
        _ => None,
    }
}
