//! Compares JSON values, ignoring number formatting and key order.

use serde_json::Value;

pub type Fields = serde_json::Map<String, Value>;

/// The most characters of one value that a message shows.
const SHOWN: usize = 80;

pub fn same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) if a.is_f64() || b.is_f64() => a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b)),
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| same(a, b)))
        }
        _ => a == b,
    }
}

pub fn at<'a>(fields: &'a Fields, path: &[&str]) -> Option<&'a Value> {
    let (first, rest) = path.split_first()?;
    rest.iter().try_fold(fields.get(*first)?, |value, key| value.get(key))
}

/// Null, or a list or object with nothing in it.
pub fn is_blank(value: &Value) -> bool {
    value.is_null() || value.as_array().is_some_and(Vec::is_empty) || value.as_object().is_some_and(Fields::is_empty)
}

/// Gives a key its newer name. Where both are set, the newer one wins.
pub fn rename(fields: &mut Fields, old: &str, new: &str) {
    if let Some(value) = fields.shift_remove(old)
        && fields.get(new).is_none_or(is_blank)
    {
        fields.insert(new.to_owned(), value);
    }
}

/// Sorts a list whose order means nothing.
pub fn sort_set(fields: &mut Fields, key: &str) {
    if let Some(Value::Array(items)) = fields.get_mut(key) {
        items.sort_by_cached_key(|item| (item.as_i64(), item.to_string()));
        items.dedup();
    }
}

pub fn show(value: &Value) -> String {
    excerpt(&value.to_string(), 0)
}

/// Two values, each cut down to the part around their first difference.
pub fn show_both(values: [&Value; 2]) -> [String; 2] {
    let texts = values.map(Value::to_string);
    let shared = texts[0].chars().zip(texts[1].chars()).take_while(|(a, b)| a == b).count();
    let start = if shared < SHOWN * 3 / 4 { 0 } else { shared - SHOWN / 4 };
    texts.map(|text| excerpt(&text, start))
}

fn excerpt(text: &str, start: usize) -> String {
    let mut rest = text.chars().skip(start);
    let shown: String = rest.by_ref().take(SHOWN).collect();
    format!("{}{shown}{}", if start > 0 { "…" } else { "" }, if rest.next().is_some() { "…" } else { "" })
}
