//! JSON as Python writes it and editors save it.

use jiter::JsonValue;
use samemodel_base::bytes::Blob;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use serde_json::Value;

pub fn read(blob: &dyn Blob) -> Result<Value> {
    parse(blob.name(), &blob.read_text()?)
}

/// `NaN`, `Infinity` and integers past 64 bits have no `Value` of their own, and become strings.
pub fn parse(file: &str, text: &str) -> Result<Value> {
    // A value takes far more memory than text, and every one but the outermost follows one of these.
    if text.len() as u64 > limits::JSON_VALUES.most {
        limits::JSON_VALUES
            .check(file, text.bytes().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count() as u64)?;
    }
    match JsonValue::parse(text.as_bytes(), true) {
        Ok(value) => Ok(convert(&value)),
        Err(error) => {
            let cause = error.description(text.as_bytes());
            Err(Fault::broken(
                Code::BadJson,
                format!("{file} is not valid JSON: {cause}. Correct it or save it again."),
            ))
        }
    }
}

fn convert(value: &JsonValue) -> Value {
    match value {
        JsonValue::Null => Value::Null,
        JsonValue::Bool(flag) => (*flag).into(),
        JsonValue::Int(number) => (*number).into(),
        JsonValue::BigInt(number) => u64::try_from(number).map_or_else(|_| number.to_string().into(), Value::from),
        JsonValue::Float(number) if number.is_nan() => "NaN".into(),
        JsonValue::Float(f64::INFINITY) => "Infinity".into(),
        JsonValue::Float(f64::NEG_INFINITY) => "-Infinity".into(),
        JsonValue::Float(number) => (*number).into(),
        JsonValue::Str(text) => text.as_ref().into(),
        JsonValue::Array(items) => items.iter().map(convert).collect(),
        JsonValue::Object(fields) => fields.iter().map(|(key, value)| (key.as_ref(), convert(value))).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use samemodel_base::bytes::Memory;

    #[test]
    fn reads_a_bom_crlf_and_pythons_non_finite_numbers() {
        let blob = Memory::blob("x", "\u{feff}{\r\n\"a\": NaN, \"b\": [-Infinity, 1e-5]}".into());
        assert_eq!(read(&*blob).unwrap(), serde_json::json!({"a": "NaN", "b": ["-Infinity", 1e-5]}));
    }

    #[test]
    fn a_mistake_gets_its_line() {
        let message = parse("config.json", "{\n\"a\": 1,\n}").unwrap_err().message;
        assert!(message.contains("config.json") && message.contains("line 3"), "{message}");
    }
}
