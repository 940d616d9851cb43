//! Compares the files of sentence-transformers: its list of stages, and the settings of each.

use itertools::Itertools;
use samemodel_base::fault::Result;
use serde_json::{Value, json};

use super::comparison::Comparison;
use super::document::{Document, Unset};
use super::package::{Package, both};
use super::tables::LIBRARIES;
use super::value::{self, Fields};
use crate::report::Severity;

const MODULES: &str = "modules.json";
const ROUTER: &str = "router_config.json";
const TRANSFORMER: &str = "sentence_bert_config.json";
const WHOLE: &str = "config_sentence_transformers.json";
/// Each older flag, and the mode that it turns on, in the order in which the results are joined.
const POOLING_MODES: [(&str, &str); 6] = [
    ("pooling_mode_cls_token", "cls"),
    ("pooling_mode_max_tokens", "max"),
    ("pooling_mode_mean_tokens", "mean"),
    ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    ("pooling_mode_weightedmean_tokens", "weightedmean"),
    ("pooling_mode_lasttoken", "lasttoken"),
];

/// Each stage's folder and class, with those inside a Router. A class's module has moved over time.
pub fn stages(package: &Package) -> Result<Option<Vec<(String, String)>>> {
    let Some(listed) = package.json(MODULES)? else { return Ok(None) };
    let listed = listed.as_array().ok_or_else(|| package.malformed(MODULES, "it should hold a list"))?;
    let class = |name: &Value| match name.as_str().unwrap_or("nothing") {
        name if name.starts_with("sentence_transformers.") => samemodel_base::names::last_segment(name).to_owned(),
        name => name.to_owned(),
    };
    let mut stages = Vec::new();
    for module in listed {
        let path = module["path"].as_str().filter(|path| *path != ".").unwrap_or_default();
        stages.push((path.to_owned(), class(&module["type"])));
        let router = package.component(path)?.json(ROUTER)?.unwrap_or_default();
        for (name, kind) in router["types"].as_object().into_iter().flatten() {
            stages.push((format!("{path}/{name}").trim_start_matches('/').to_owned(), class(kind)));
        }
    }
    Ok(Some(stages))
}

/// The config.json of a stage that is no transformers model. Without one, a stage has its defaults.
pub fn stage_config(package: &Package, class: &str) -> Result<Document> {
    let mut fields = package.object("config.json")?.unwrap_or_default();
    value::rename(&mut fields, "word_embedding_dimension", "embedding_dimension");
    let modes = POOLING_MODES.iter().filter(|(flag, _)| fields.shift_remove(*flag) == Some(true.into()));
    match modes.map(|(_, mode)| *mode).collect_vec()[..] {
        [] => {}
        [mode] => _ = fields.entry("pooling_mode").or_insert(mode.into()),
        ref modes => _ = fields.entry("pooling_mode").or_insert(modes.into()),
    }
    let row = LIBRARIES.row(&format!("sentence_transformers.{class}"));
    let mut document = Document::new("config.json", fields, move |_, path| match path {
        ["module_input_name" | "module_output_name"] => Unset::Is("sentence_embedding".into()),
        _ => Unset::from_row(row, path),
    });
    document.takes_only_known_keys = !["Dense", "Normalize"].contains(&class);
    Ok(document)
}

pub fn compare(comparison: &mut Comparison, packages: [&Package; 2], configs: &[Option<Document>; 2]) -> Result<()> {
    let list = |stages: Vec<(String, String)>| {
        let stages =
            stages.iter().map(|(path, class)| format!("{class} in {}", if path.is_empty() { "." } else { path }));
        Document::new(MODULES, Fields::from_iter([("modules".into(), stages.collect())]), |_, _| Unset::Matters)
    };
    comparison.decisive(MODULES, &both(packages, stages)?.map(|stages| stages.map(list)));
    // Modules are kept by name, so one that repeats a name replaces another.
    let distinct_names = |package: &Package| {
        let listed = package.json(MODULES)?.unwrap_or_default();
        Ok(listed.as_array().map(|all| all.iter().filter_map(|it| it["name"].as_str()).unique().count()))
    };
    if let [Some(source), Some(export)] = both(packages, distinct_names)?
        && export < source
    {
        comparison.report(
            Severity::Error,
            [MODULES; 2],
            &["modules"],
            "the export has fewer modules with a name of their own",
        );
    }
    let router = |mut fields: Fields| {
        fields.shift_remove("types");
        Document::new(ROUTER, fields, |_, _| Unset::Unknown)
    };
    comparison.decisive(ROUTER, &both(packages, |package| Ok(package.object(ROUTER)?.map(router)))?);
    // Without its prompts this file holds only versions, so a missing file is compared key by key.
    comparison.documents(both(packages, whole)?.each_ref());
    if is_transformer_stage(packages) {
        let [source, export] = [0, 1].map(|side| transformer(packages[side], configs[side].as_ref()));
        comparison.documents([&source?, &export?]);
    }
    Ok(())
}

/// Whether either side has a transformer stage, whose maximum input length replaces the tokenizer's `model_max_length`.
pub fn is_transformer_stage(packages: [&Package; 2]) -> bool {
    packages.iter().any(|package| package.files().any(is_config))
}

/// Early releases named the file of the transformer stage after the architecture.
pub fn is_config(file: &str) -> bool {
    let architecture = file.strip_prefix("sentence_").and_then(|rest| rest.strip_suffix("_config.json"));
    architecture.is_some_and(|it| {
        ["bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"].contains(&it)
    })
}

fn whole(package: &Package) -> Result<Document> {
    let mut fields = package.object(WHOLE)?.unwrap_or_default();
    if let Some(Value::Object(prompts)) = fields.get_mut("prompts") {
        prompts.retain(|_, prompt| *prompt != "");
    }
    fields.retain(|_, value| !value::is_blank(value));
    Ok(Document::new(WHOLE, fields, |_, path| match path {
        ["model_type"] => Unset::Is("SentenceTransformer".into()),
        ["similarity_fn_name"] => Unset::Is("cosine".into()),
        _ => Unset::Matters,
    }))
}

fn transformer(package: &Package, config: Option<&Document>) -> Result<Document> {
    const KEY: &str = "max_seq_length";
    let file = package.files().filter(|file| is_config(file)).min_by_key(|file| *file != TRANSFORMER);
    let mut fields = package.object(file.unwrap_or(TRANSFORMER))?.unwrap_or_default();
    if fields.get(KEY).is_none_or(Value::is_null) {
        let of_tokenizer =
            package.json("tokenizer_config.json")?.and_then(|config| config["model_max_length"].as_u64());
        let of_model = config.and_then(|config| config.effective(&["max_position_embeddings"])?.as_u64());
        fields.insert(KEY.into(), of_tokenizer.into_iter().chain(of_model).min().into());
    }
    Ok(Document::new(TRANSFORMER, fields, |fields, path| {
        let of_text = json!({
            "module_output_name": "token_embeddings",
            "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
        });
        match path.iter().try_fold(&of_text, |value, key| value.get(key)) {
            Some(_) if fields.contains_key("modality_config") => Unset::Counts,
            Some(default) => Unset::Is(default.clone()),
            None => Unset::from_row(LIBRARIES.row("sentence_transformers.Transformer"), path),
        }
    }))
}
