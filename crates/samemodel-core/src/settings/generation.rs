//! Reads the settings of `generate`, which moved from config.json to generation_config.json.

use samemodel_base::fault::Result;
use serde_json::Value;

use super::config;
use super::document::{Document, Unset};
use super::package::Package;
use super::tables::LIBRARIES;
use super::value::Fields;

pub const FILE: &str = "generation_config.json";

/// Whether this is one of the options that config.json used to hold.
pub fn is_option(key: &str) -> bool {
    const KEYS: &str = "bad_words_ids begin_suppress_tokens diversity_penalty do_sample early_stopping \
        encoder_no_repeat_ngram_size encoder_repetition_penalty epsilon_cutoff eta_cutoff \
        exponential_decay_length_penalty forced_bos_token_id forced_decoder_ids forced_eos_token_id length_penalty \
        max_length min_length no_repeat_ngram_size num_beam_groups num_beams num_return_sequences output_scores \
        remove_invalid_values repetition_penalty return_dict_in_generate suppress_tokens temperature top_k top_p \
        typical_p";
    KEYS.split(' ').any(|known| known == key)
}

pub fn read(packages: [&Package; 2], [source, export]: &mut [Option<Document>; 2]) -> Result<[Document; 2]> {
    Ok([read_side(packages[0], source.as_mut())?, read_side(packages[1], export.as_mut())?])
}

/// The ids at which generation stops.
pub fn end_tokens(package: &Package) -> Result<Vec<u64>> {
    let ids = read_side(package, config::read(package)?.as_mut())?.effective(&["eos_token_id"]).unwrap_or_default();
    Ok(ids.as_array().map_or(std::slice::from_ref(&ids), Vec::as_slice).iter().filter_map(Value::as_u64).collect())
}

fn read_side(package: &Package, config: Option<&mut Document>) -> Result<Document> {
    Ok(document(package.object(FILE)?, config))
}

/// As in transformers, generation_config.json alone counts if it exists. Otherwise the options are moved out of
/// `config`.
pub fn document(stored: Option<Fields>, config: Option<&mut Document>) -> Document {
    let (file, mut fields, fallback) = match (stored, config) {
        (None, Some(config)) if config.fields.contains_key("model_type") => {
            let (options, rest): (Fields, Fields) =
                std::mem::take(&mut config.fields).into_iter().partition(|(key, _)| is_option(key));
            config.fields = rest;
            (config.file, options, Some(config.clone()))
        }
        (fields, _) => (FILE, fields.unwrap_or_default(), None),
    };
    fields.retain(|_, value| !value.is_null());
    config::normalise_token_ids(&mut fields);
    Document::new(file, fields, move |_, path| {
        fallback.as_ref().and_then(|config| from_config(config, path)).map_or_else(|| unset(path), Unset::Is)
    })
}

fn from_config(config: &Document, path: &[&str]) -> Option<Value> {
    let is_shared = matches!(path, [key] if key.ends_with("_token_id") || *key == "use_cache" || is_option(key));
    let places: [&[&str]; 3] = [&[], &["text_config"], &["decoder"]];
    let mut found =
        places.into_iter().filter(|_| is_shared).filter_map(|place| config.effective(&[place, path].concat()));
    found.find(|value| !value.is_null())
}

fn unset(path: &[&str]) -> Unset {
    match path {
        // Whisper's own options.
        ["forced_decoder_ids" | "lang_to_id" | "task_to_id" | "no_timestamps_token_id" | "language" | "task", ..] => {
            Unset::Matters
        }
        ["output_attentions" | "output_hidden_states"] => Unset::Is(false.into()),
        _ => Unset::from_row(LIBRARIES.row("generation"), path),
    }
}
