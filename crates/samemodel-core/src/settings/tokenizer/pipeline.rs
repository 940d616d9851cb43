//! Normalises and compares the pipeline stages of tokenizer.json across versions of tokenizers.

use itertools::Itertools;
use samemodel_base::fault::Code;
use serde_json::{Value, json};

use super::stored::Stored;
use super::{WHOLE, built, trial};
use crate::report::Severity;
use crate::settings::comparison::Comparison;
use crate::settings::document::{Document, Unset};
use crate::settings::value::{self, Fields};

pub const STAGES: [&str; 4] = ["normalizer", "pre_tokenizer", "post_processor", "decoder"];

/// Many programs use tokenizer.json unchanged, while transformers lets the class build the stages. Both are compared.
pub fn compare(comparison: &mut Comparison, stored: &[Stored; 2], options: &[Document; 2]) {
    let files = stored.each_ref().map(|side| if side.pipeline.is_some() { WHOLE } else { super::CONFIG });
    let classes = options.each_ref().map(|side| side.effective(&["tokenizer_class"]));
    let built = [0, 1].map(|side| built::stages(&stored[side], &options[side]));
    let as_stored = [0, 1].map(|side| stored[side].pipeline.clone().or_else(|| built[side].clone()));
    match (&as_stored, files) {
        ([Some(source), Some(export)], [WHOLE, WHOLE]) => comparison.documents([source, export].map(rest).each_ref()),
        // The stages then depend only on the options, which are compared separately.
        _ if files[0] == files[1] && classes[0] == classes[1] => return,
        ([Some(_), Some(_)], _) => {}
        _ => {
            return comparison.unproved(
                files,
                &["tokenizer"],
                "it is not known which stages the tokenizer's class builds",
            );
        }
    }
    if stages_agree(comparison, stored, as_stored, files) && (classes[0] != classes[1] || files[0] != files[1]) {
        stages_agree(comparison, stored, built, [super::CONFIG; 2]);
    }
}

/// Stages that are written differently are compared by running them.
fn stages_agree(
    comparison: &mut Comparison,
    stored: &[Stored; 2],
    stages: [Option<Fields>; 2],
    files: [&str; 2],
) -> bool {
    let [Some(source), Some(mut export)] = stages else {
        comparison.unproved(files, &["tokenizer_class"], "it is not known which stages the tokenizer's class builds");
        return false;
    };
    let mut changed = Vec::new();
    for stage in STAGES {
        let [ours, theirs] = [&source, &export].map(|side| steps(stage, side.get(stage).unwrap_or(&Value::Null)));
        if comparison.ignores(&[stage]) {
            export.insert(stage.to_owned(), source.get(stage).cloned().unwrap_or_default());
        } else if !value::same(&json!(ours), &json!(theirs)) {
            let [ours, theirs] = match [&ours, &theirs].map(|steps| describe(steps)) {
                [same, other] if same == other => value::show_both([&json!(ours), &json!(theirs)]),
                described => described,
            };
            changed.push((stage, format!("the {stage} is {ours} in the source and {theirs} in the export")));
        }
    }
    // A class also chooses the model's options, and a SentencePiece model has no merges to be compared.
    if changed.is_empty() && files == [WHOLE; 2] {
        return true;
    }
    let key = changed.first().map_or("tokenizer", |(stage, _)| stage);
    let how =
        if changed.is_empty() { "the tokenizers differ".to_owned() } else { changed.iter().map(|it| &it.1).join("; ") };
    match trial::first_difference(stored, [&source, &export]) {
        Ok(None) if changed.is_empty() => return true,
        Ok(None) => {
            let stages = changed.iter().map(|(stage, _)| stage).join(" and ");
            comparison.note(
                Code::Respelled,
                format!("The tokenizer's {stages} is only respelled: both sides treat every test text alike."),
            );
            return true;
        }
        Ok(Some(example)) => comparison.report(Severity::Error, files, &[key], &format!("{how}. {example}")),
        Err(why) => comparison.unproved(files, &[key], &format!("{how}, and the tokenizer cannot be run, since {why}")),
    }
    false
}

fn describe(steps: &[Value]) -> String {
    let mut types = steps.iter().take(10).map(|step| step["type"].as_str().unwrap_or("untyped"));
    if steps.is_empty() { "empty".into() } else { types.join(" then ") }
}

/// The model's options, the truncation and the padding.
fn rest(whole: &Fields) -> Document {
    let mut fields = whole.clone();
    fields.retain(|key, value| key != "version" && !value.is_null() && !STAGES.contains(&key.as_str()));
    if let Some(Value::Object(model)) = fields.get_mut("model") {
        model.retain(|_, value| *value != "" && !value.is_null());
    }
    // Padding to the longest of a batch leaves each text's ids as they are. Its side is compared as `padding_side`.
    fields
        .retain(|key, it| key != "padding" || it["strategy"] != "BatchLongest" || !it["pad_to_multiple_of"].is_null());
    Document::new(WHOLE, fields, |_, path| match *path {
        ["model", "byte_fallback" | "ignore_merges" | "fuse_unk"] => Unset::Is(false.into()),
        ["model", "dropout"] => Unset::Is(0.into()),
        ["truncation", "direction"] => Unset::Is("Right".into()),
        ["truncation", "stride" | "strategy"] | ["padding", "direction" | "pad_id" | "pad_type_id" | "pad_token"] => {
            Unset::Harmless
        }
        _ => Unset::Matters,
    })
}

/// The steps of one stage that can change the tokens or the text, with nested sequences flattened.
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
        (_, "ByteLevel") => {
            fields.shift_remove("trim_offsets");
            fields.entry("use_regex").or_insert(true.into());
        }
        (_, "Metaspace") => {
            fields.shift_remove("str_rep");
            if fields.shift_remove("add_prefix_space") == Some(false.into()) {
                fields.insert("prepend_scheme".into(), "never".into());
            }
            fields.entry("prepend_scheme").or_insert("always".into());
            fields.entry("split").or_insert(true.into());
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
