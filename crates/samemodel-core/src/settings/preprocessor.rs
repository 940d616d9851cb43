//! Compares image, audio and video preprocessing settings, which transformers 5 moved into processor_config.json.

use samemodel_base::fault::Result;
use serde_json::{Value, json};

use super::comparison::Comparison;
use super::document::{Document, Unset};
use super::package::{Package, both};
use super::tables::PREPROCESSORS;
use super::value::{self, Fields};

const PROCESSOR: &str = "processor_config.json";
const CLASS: &str = "image_processor_type";

/// Each part's name, its own file, and its possible keys in processor_config.json.
const PARTS: [(&str, &str, &[&str]); 2] = [
    ("preprocessor", "preprocessor_config.json", &["image_processor", "feature_extractor", "audio_processor"]),
    ("video_processor", "video_preprocessor_config.json", &["video_processor"]),
];

pub fn compare(comparison: &mut Comparison, packages: [&Package; 2]) -> Result<()> {
    let mut processors = both(packages, |package| Ok(package.object(PROCESSOR)?.unwrap_or_default()))?;
    for (name, file, keys) in PARTS {
        let own = both(packages, |package| package.object(file))?;
        // The two files can disagree, and which of them is read depends on the version.
        if own.iter().all(Option::is_some) {
            comparison.required(name, &documents(own.clone().map(|fields| Some((file, fields?)))));
        }
        let nested = processors.each_mut().map(|processor| {
            let key = keys.iter().find(|key| processor.get(**key).is_some_and(Value::is_object))?;
            Some((PROCESSOR, processor.shift_remove(*key)?.as_object()?.clone()))
        });
        let loaded = [0, 1].map(|side| nested[side].clone().or_else(|| Some((file, own[side].clone()?))));
        comparison.required(name, &documents(loaded));
    }
    comparison
        .documents(processors.map(|fields| Document::new(PROCESSOR, fields, |_, path| unset(None, path))).each_ref());
    Ok(())
}

fn documents(mut sides: [Option<(&'static str, Fields)>; 2]) -> [Option<Document>; 2] {
    sides.iter_mut().flatten().for_each(|(_, fields)| normalise_class(fields));
    // An old file may not name its class, which the model type then implies.
    let class = sides.iter().flatten().find_map(|(_, fields)| Some(fields.get(CLASS)?.as_str()?.to_owned()));
    sides.map(|side| {
        let ((file, mut fields), class) = (side?, class.clone());
        spell_out_sizes(&mut fields, class.as_deref());
        Some(Document::new(file, fields, move |_, path| unset(class.as_deref(), path)))
    })
}

/// Image processors were once feature extractors, and have equivalent fast and Pillow variants.
fn normalise_class(fields: &mut Fields) {
    value::rename(fields, "feature_extractor_type", CLASS);
    if let Some(Value::String(class)) = fields.get_mut(CLASS) {
        *class = class.trim_end_matches("Fast").trim_end_matches("Pil").to_owned();
        let newer = class.replace("FeatureExtractor", "ImageProcessor");
        if newer != *class && PREPROCESSORS.row(&newer).is_some() {
            *class = newer;
        }
    }
}

/// A bare number is a square or a shortest edge, whichever the class has by default.
fn spell_out_sizes(fields: &mut Fields, class: Option<&str>) {
    for key in ["size", "crop_size"] {
        let is_edge = || {
            let row = class.and_then(|class| PREPROCESSORS.row(class));
            row.is_some_and(|row| value::at(&row.defaults, &[key, "shortest_edge"]).is_some())
        };
        let size = match fields.get(key).cloned() {
            Some(Value::Number(edge)) if is_edge() => match fields.shift_remove("max_size") {
                Some(longest) => json!({"shortest_edge": edge, "longest_edge": longest}),
                None => json!({"shortest_edge": edge}),
            },
            Some(Value::Number(side)) => json!({"height": side, "width": side}),
            Some(Value::Array(sides)) if sides.len() == 2 => json!({"height": sides[0], "width": sides[1]}),
            _ => continue,
        };
        fields.insert(key.to_owned(), size);
    }
}

fn unset(class: Option<&str>, path: &[&str]) -> Unset {
    if matches!(path, [CLASS | "processor_class" | "mel_filters"]) {
        return Unset::Harmless;
    }
    Unset::from_row(class.and_then(|class| PREPROCESSORS.row(class)), path).or_else(|| match path {
        ["data_format"] => Unset::Is("channels_first".into()),
        ["size" | "crop_size" | "image_mean" | "image_std" | "rescale_factor" | "sampling_rate", ..] => Unset::Matters,
        _ => Unset::Unknown,
    })
}
