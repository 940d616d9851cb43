//! The steps of tokenizer.json around its vocabulary, in one spelling for every version of tokenizers.

use itertools::Itertools;
use serde_json::{Value, json};

use super::WHOLE;
use super::stored::Stored;
use crate::report::Severity;
use crate::settings::comparison::{Comparison, SIDES};
use crate::settings::document::{Document, Unset};
use crate::settings::table::TOKENIZERS;
use crate::settings::value::{self, Fields};

const STAGES: [&str; 4] = ["normalizer", "pre_tokenizer", "post_processor", "decoder"];

pub fn compare(comparison: &mut Comparison, stored: &[Stored; 2], options: &[Document; 2]) {
    let mut rest = match stored.each_ref().map(|side| side.pipeline.clone()) {
        [Some(source), Some(export)] => [source, export],
        [Some(only), None] => return against_class(comparison, &only, &options[1], 0),
        [None, Some(only)] => return against_class(comparison, &only, &options[0], 1),
        [None, None] => return,
    };
    for stage in STAGES {
        let steps = rest.each_mut().map(|fields| steps(stage, &fields.shift_remove(stage).unwrap_or_default()));
        let types = steps.each_ref().map(|steps| types(steps));
        if types[0] == types[1] {
            for (fields, steps) in rest.iter_mut().zip(steps) {
                fields.insert(
                    stage.into(),
                    types[0].iter().enumerate().map(|(n, name)| label(&types[0], n, name)).zip(steps).collect(),
                );
            }
            continue;
        }
        let [source, export] = types.each_ref().map(|types| describe(types));
        let problem = format!("the {stage} is {source} in the source and {export} in the export");
        if is_rebuilt(stage, &steps, stored, options) {
            let reason = "transformers 5 builds this stage anew from the tokenizer's class, so it treats both alike, \
                but other programs that read this file may split text differently";
            comparison.report(Severity::Warning, [WHOLE; 2], &[stage], &format!("{problem}. {reason}"));
        } else {
            comparison.report(Severity::Error, [WHOLE; 2], &[stage], &problem);
        }
    }
    comparison.documents(rest.map(document).each_ref());
}

/// A step's key: its type, and its place too where the type comes twice.
fn label(types: &[String], place: usize, name: &str) -> String {
    if types.iter().filter(|other| *other == name).nth(1).is_some() {
        format!("{name}{place}")
    } else {
        name.to_owned()
    }
}

fn describe(types: &[String]) -> String {
    if types.is_empty() { "empty".into() } else { types.iter().take(10).join(" then ") }
}

fn document(mut fields: Fields) -> Document {
    fields.retain(|key, value| key != "version" && !value.is_null());
    if let Some(Value::Object(model)) = fields.get_mut("model") {
        model.retain(|_, value| *value != "" && !value.is_null());
    }
    Document::new(WHOLE, fields, |_, path| match *path {
        ["model", "byte_fallback" | "ignore_merges" | "fuse_unk"] => Unset::Is(false.into()),
        ["model", "dropout"] => Unset::Is(0.into()),
        ["truncation", "direction"] => Unset::Is("Right".into()),
        [_, _, "use_regex" | "split"] => Unset::Is(true.into()),
        [_] => Unset::Unknown,
        _ => Unset::Matters,
    })
}

/// The steps of one stage that can change the tokens or the text, with nested sequences laid flat.
pub fn steps(stage: &str, step: &Value) -> Vec<Value> {
    let Some(mut fields) = step.as_object().cloned() else {
        return (!step.is_null()).then(|| step.clone()).into_iter().collect();
    };
    match (stage, step["type"].as_str().unwrap_or_default()) {
        (_, "Sequence") => {
            return fields
                .values()
                .filter_map(Value::as_array)
                .flatten()
                .flat_map(|inner| steps(stage, inner))
                .collect();
        }
        // It only moves the offsets that are reported with the tokens.
        ("post_processor", "ByteLevel") => return Vec::new(),
        ("post_processor", "TemplateProcessing") if adds_nothing(step) => return Vec::new(),
        // The three stages share one struct, of which each ignores some fields.
        ("decoder", "ByteLevel") => fields.retain(|key, _| key == "type"),
        (_, "ByteLevel") => fields.retain(|key, _| key != "trim_offsets"),
        (_, "Metaspace") => {
            fields.shift_remove("str_rep");
            if fields.shift_remove("add_prefix_space") == Some(false.into()) {
                fields.insert("prepend_scheme".into(), "never".into());
            }
            fields.entry("prepend_scheme").or_insert("always".into());
        }
        _ => {}
    }
    vec![fields.into()]
}

fn adds_nothing(template: &Value) -> bool {
    let (first, second) =
        (json!({"Sequence": {"id": "A", "type_id": 0}}), json!({"Sequence": {"id": "B", "type_id": 1}}));
    template["single"] == json!([first]) && template["pair"] == json!([first, second])
}

fn types(steps: &[Value]) -> Vec<String> {
    steps.iter().map(|step| step["type"].as_str().unwrap_or("untyped").to_owned()).collect()
}

/// Whether these are the steps that the class builds by itself, or `None` if it builds none.
fn is_usual(stage: &str, steps: &[Value], options: &Document) -> Option<bool> {
    let class = options.effective(&["tokenizer_class"])?;
    let built = TOKENIZERS.row(class.as_str()?)?.steps.get(stage)?;
    // A class takes this one over from the vocabulary's own file.
    Some(types(steps).iter().filter(|name| *name != "Precompiled").eq(built))
}

/// Whether the difference is just what loading and saving with transformers 5 does to an older file.
fn is_rebuilt(stage: &str, steps: &[Vec<Value>; 2], stored: &[Stored; 2], options: &[Document; 2]) -> bool {
    let newer = match stored.each_ref().map(|side| side.config.contains_key("backend")) {
        [true, false] => 0,
        [false, true] => 1,
        _ => return false,
    };
    let is_kept = |old: &Value| match steps[newer].iter().find(|new| new["type"] == old["type"]) {
        Some(new) => {
            old.as_object().into_iter().flatten().all(|(key, old)| new.get(key).is_none_or(|new| value::same(old, new)))
        }
        None => old["type"] != "Precompiled",
    };
    is_usual(stage, &steps[newer], &options[newer]) == Some(true) && steps[1 - newer].iter().all(is_kept)
}

/// With tokenizer.json on the side `has` alone, the other side's steps are those that its class builds from `options`.
fn against_class(comparison: &mut Comparison, pipeline: &Fields, options: &Document, has: usize) {
    let (has, lacks) = (SIDES[has], SIDES[1 - has]);
    for stage in ["normalizer", "pre_tokenizer", "decoder"] {
        let steps = steps(stage, pipeline.get(stage).unwrap_or(&Value::Null));
        if !steps.is_empty() && is_usual(stage, &steps, options) != Some(true) {
            let steps = describe(&types(&steps));
            let problem =
                format!("the {stage} is {steps} in the {has}, and the {lacks} has no such file to confirm it");
            comparison.report(Severity::Warning, [WHOLE; 2], &[stage], &problem);
        }
        let shared = [
            ("lowercase", "do_lower_case"),
            ("strip_accents", "strip_accents"),
            ("handle_chinese_chars", "tokenize_chinese_chars"),
            ("add_prefix_space", "add_prefix_space"),
        ];
        for (step, (key, option)) in steps.iter().cartesian_product(shared) {
            if let (Some(stated), Some(implied)) = (step.get(key), options.effective(&[option]))
                && *stated != implied
                && !implied.is_null()
            {
                let problem = format!(
                    "the {stage}'s {key} is {} in the {has}, but {option} is {} in the {lacks}",
                    value::show(stated),
                    value::show(&implied)
                );
                comparison.report(Severity::Error, [WHOLE; 2], &[stage, key], &problem);
            }
        }
    }
}
