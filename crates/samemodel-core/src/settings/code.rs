//! Finds and compares the Python files that a folder's settings name, which its loader runs.

use std::collections::BTreeSet;

use samemodel_base::fault::Result;
use serde_json::Value;

use super::comparison::Comparison;
use super::package::{Format, Package, both};
use crate::report::Severity;

const WITH_AUTO_MAP: [&str; 5] = [
    "config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
];

/// The files that the settings name, and the sibling files that these import. Some may not exist.
pub fn named(package: &Package) -> Result<BTreeSet<String>> {
    let mut classes = Vec::new();
    for file in WITH_AUTO_MAP {
        if let Some(auto_map) = package.object(file)?.and_then(|mut fields| fields.shift_remove("auto_map")) {
            push_texts(auto_map, &mut classes);
        }
    }
    // `owner/name--module.Class` is in another repository.
    let modules = classes.iter().filter(|class| !class.contains("--")).filter_map(|class| class.rsplit_once('.'));
    let mut waiting: Vec<_> = modules.map(|(module, _)| format!("{module}.py")).collect();
    // These two files name installed libraries in the same way as local code.
    let mut perhaps = Vec::new();
    for file in ["modules.json", "model_index.json"] {
        push_texts(package.json(file)?.unwrap_or_default(), &mut perhaps);
    }
    let files = perhaps.iter().filter_map(|name| Some(format!("{}.py", name.split('.').next()?)));
    waiting.extend(files.filter(|file| package.has(file)));

    let mut found = BTreeSet::new();
    while let Some(file) = waiting.pop() {
        if found.insert(file.clone()) {
            waiting.extend(package.text(&file)?.iter().flat_map(|text| text.lines().filter_map(imported_file)));
        }
    }
    Ok(found)
}

fn push_texts(value: Value, texts: &mut Vec<String>) {
    match value {
        Value::String(text) => texts.push(text),
        Value::Array(items) => items.into_iter().for_each(|item| push_texts(item, texts)),
        Value::Object(fields) => fields.into_values().for_each(|field| push_texts(field, texts)),
        _ => {}
    }
}

/// transformers copies the file of each `from .module import`, wherever that line stands.
fn imported_file(line: &str) -> Option<String> {
    match line.split_whitespace().take(4).collect::<Vec<_>>()[..] {
        ["from", ".", "import", module] => Some(format!("{}.py", module.trim_end_matches(','))),
        ["from", module, "import", ..] => {
            Some(format!("{}.py", module.strip_prefix('.').filter(|it| !it.contains('.'))?))
        }
        _ => None,
    }
}

/// With no known loader, any script that both sides have may be the model's.
pub fn compare(comparison: &mut Comparison, packages: [&Package; 2], has_known_loader: bool) -> Result<()> {
    let [mut files, of_export] = both(packages, named)?;
    files.extend(of_export);
    let shared = packages[0].files_of(Format::Code).filter(|file| !has_known_loader && packages[1].has(file));
    files.extend(shared.map(str::to_owned));
    for file in &files {
        match both(packages, |package| package.text(file))? {
            _ if comparison.ignores(&[file]) => {}
            [Some(source), Some(export)] => {
                comparison.read(file);
                let same_lines = source.lines().zip(export.lines()).take_while(|(ours, theirs)| ours == theirs).count();
                if !source.lines().eq(export.lines()) {
                    let problem = format!("the export's code is not the source's, from line {} on", same_lines + 1);
                    comparison.report(Severity::Error, [file; 2], &[file], &problem);
                }
            }
            [Some(_), None] => comparison.one_sided(file, file, true),
            [None, _] => {}
        }
    }
    Ok(())
}
