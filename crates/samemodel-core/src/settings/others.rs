//! Compares the settings files of unknown libraries, Mistral's tokenizer and Whisper's spelling table.

use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_base::glob;

use super::comparison::Comparison;
use super::document::{Document, Unset};
use super::package::{Format, Package, both};
use super::value::Fields;
use crate::report::Severity;

const TEKKEN: &str = "tekken.json";
/// Where authors keep settings beside config.json.
const AUTHORS_FILES: [&str; 6] =
    ["*config*.json", "params.json", "*config*.yaml", "*config*.yml", "hyperparams.yaml", "*.toml"];

pub fn compare(comparison: &mut Comparison, packages: [&Package; 2], has_known_loader: bool) -> Result<()> {
    let tekken = |fields| Document::new(TEKKEN, fields, |_, _| Unset::Matters);
    comparison.decisive(TEKKEN, &both(packages, |package| Ok(package.object(TEKKEN)?.map(tekken)))?);
    spellings(comparison, packages)?;
    if has_known_loader { Ok(()) } else { authors_files(comparison, packages) }
}

/// Whisper's table of English spellings, which is used only on request and which transformers 5 does not save.
fn spellings(comparison: &mut Comparison, packages: [&Package; 2]) -> Result<()> {
    const FILE: &str = "normalizer.json";
    match both(packages, |package| package.json(FILE))? {
        [Some(source), Some(export)] => {
            let document =
                |table| Document::new(FILE, Fields::from_iter([("spellings".into(), table)]), |_, _| Unset::Matters);
            comparison.documents([source, export].map(document).each_ref());
        }
        [Some(_), None] => {
            let problem = "the export lacks this table, which only the scoring of transcripts needs";
            comparison.report(Severity::Warning, [FILE; 2], &[FILE], problem);
        }
        [None, _] => {}
    }
    Ok(())
}

fn authors_files(comparison: &mut Comparison, packages: [&Package; 2]) -> Result<()> {
    let is_setting = |file: &&str| Format::of(file).is_none() && AUTHORS_FILES.iter().any(|it| glob::matches(it, file));
    for file in packages[0].files().filter(is_setting) {
        let content = |package: &Package| match file.ends_with(".json") {
            true => package.json(file),
            false => Ok(package.text(file)?.map(|text| text.lines().join("\n").into())),
        };
        if let [Some(source), Some(export)] = both(packages, content)? {
            comparison.read(file);
            comparison.contents(file, [source, export]);
        } else {
            comparison.one_sided(file, file, true);
        }
    }
    Ok(())
}
