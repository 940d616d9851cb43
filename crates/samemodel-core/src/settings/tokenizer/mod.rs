//! Compares tokenizers, stored as tokenizer.json or in the older files that it replaced.

mod built;
mod bulk;
mod ids;
mod options;
mod pieces;
mod pipeline;
mod stored;
mod trial;
mod vocabulary;

use samemodel_base::fault::Result;

pub use self::built::stages as built_stages;
pub use self::options::of_one as options_of;
pub use self::pipeline::steps;
pub use self::stored::Stored;
pub use self::vocabulary::Changes;
pub use trial::{built_in, parses};

use super::comparison::Comparison;
use super::document::Document;
use super::package::{Format, Package, both};

pub const WHOLE: &str = "tokenizer.json";
pub const CONFIG: &str = "tokenizer_config.json";
const SPECIAL: &str = "special_tokens_map.json";
const VOCABULARIES: [&str; 3] = [WHOLE, "vocab.json", "vocab.txt"];
const OTHER_FILES: [&str; 4] = [CONFIG, SPECIAL, "added_tokens.json", "merges.txt"];

pub fn owns(file: &str) -> bool {
    holds_vocabulary(file) || OTHER_FILES.contains(&file) || file.starts_with("chat_template.")
}

pub fn is_in(package: &Package) -> bool {
    package.files().any(|file| holds_vocabulary(file) || OTHER_FILES.contains(&file))
}

fn holds_vocabulary(file: &str) -> bool {
    VOCABULARIES.contains(&file) || Format::of(file) == Some(Format::BinaryTokenizer)
}

pub fn compare(comparison: &mut Comparison, packages: [&Package; 2], configs: &[Option<Document>; 2]) -> Result<()> {
    if comparison.ignores(&["tokenizer"]) {
        return Ok(());
    }
    let vocabularies = packages.map(|package| package.files().find(|file| holds_vocabulary(file)));
    match (vocabularies, packages.map(is_in)) {
        ([Some(file), None] | [None, Some(file)], _) => {
            comparison.one_sided("tokenizer", file, vocabularies[0].is_some())
        }
        (_, [in_source, in_export]) if in_source != in_export => comparison.one_sided("tokenizer", CONFIG, in_source),
        // A plain copy is the usual case, and parsing a large vocabulary costs far more than reading it.
        _ if comparison.ignores_nothing() && is_copy(packages)? && options::have_one_class(configs) => {
            pieces::compare_shared(comparison, packages)?;
        }
        _ => {
            let mut stored = both(packages, Stored::read)?;
            let mut options = options::documents(&stored, configs);
            if super::sentence::is_transformer_stage(packages) {
                options.iter_mut().for_each(|side| drop(side.fields.shift_remove("model_max_length")));
            }
            pieces::compare_shared(comparison, packages)?;
            vocabulary::compare(comparison, &stored);
            if pieces::stand_in(comparison, packages, &mut stored)? {
                pipeline::compare(comparison, &stored, &options);
            }
            options::compare(comparison, &stored, options);
        }
    }
    Ok(())
}

fn is_copy(packages: [&Package; 2]) -> Result<bool> {
    for file in VOCABULARIES.into_iter().chain(OTHER_FILES) {
        let [source, export] = both(packages, |package| package.bytes(file))?;
        if source != export {
            return Ok(false);
        }
    }
    let [source, export] = packages.map(|package| package.files_of(Format::BinaryTokenizer));
    Ok(source.eq(export))
}
