//! Finds the predictions among the files that the command wrote.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use samemodel_base::bytes::{self, Folder};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::{glob, limits, names};

use crate::report::{Finding, Report};

/// The file that `pattern` picks or, without one, the file named like `expect`, or the only one.
pub fn find(out: &Path, pattern: Option<&str>, expect: &Path, report: &mut Report) -> Result<PathBuf> {
    let files = files_in(bytes::locate_local(out)?.folder(), 0)?;
    if files.is_empty() {
        return Err(Fault::error(Code::NoOutput, "The command wrote no file. Make it save its predictions in {out}."));
    }
    let those = |test: &dyn Fn(&Path) -> bool| files.iter().filter(|file| test(Path::new(file))).collect_vec();
    let preferences = match pattern {
        Some(pattern) => vec![files.iter().filter(|file| glob::matches(pattern, file)).collect()],
        None => vec![
            those(&|file| file.file_name() == expect.file_name()),
            those(&|file| file.file_stem() == expect.file_stem() && !is_bookkeeping(file)),
            those(&|file| !is_bookkeeping(file)),
        ],
    };
    let Some(&[chosen]) = preferences.iter().find(|files| !files.is_empty()).map(Vec::as_slice) else {
        let files = names::first_few(&files);
        let message = format!("The command wrote {files}. Pick the one file of predictions with --saved GLOB.");
        return Err(Fault::error(Code::UnclearOutput, message));
    };
    let path = out.join(chosen);
    if path.canonicalize().is_ok_and(|path| expect.canonicalize().is_ok_and(|expect| expect == path)) {
        let message = format!("{chosen} is a link to the expected file. Make the command compute its answers.");
        return Err(Fault::error(Code::SameFile, message));
    }
    let others = files.iter().filter(|file| *file != chosen).collect_vec();
    if !others.is_empty() {
        let message = format!("Compared {chosen}, and not the command's other files: {}.", names::first_few(&others));
        report.findings.push(Finding::note(Code::Skipped, message));
    }
    Ok(path)
}

fn is_bookkeeping(file: &Path) -> bool {
    file.extension().is_some_and(|it| it == "log") || file.iter().any(|it| it.as_encoded_bytes().starts_with(b"."))
}

/// Relative to `folder`, with `/` between the parts.
fn files_in(folder: &Folder, depth: u64) -> Result<Vec<String>> {
    limits::FOLDER_DEPTH.check(&folder.name(), depth)?;
    let mut files = Vec::new();
    for entry in folder.list()? {
        if entry.is_folder {
            let inner = files_in(&folder.subfolder(&entry.name)?, depth + 1)?;
            files.extend(inner.iter().map(|file| format!("{}/{file}", entry.name)));
        } else {
            files.push(entry.name);
        }
    }
    Ok(files)
}
