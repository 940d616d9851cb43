//! A model's files on this machine, since other programs cannot read our stores.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use samemodel_base::bytes::{Bytes, Folder};
use samemodel_base::fault::{Fault, Result};
use samemodel_base::progress::Progress;
use tempfile::TempDir;

use super::worker;

const SETTINGS: [&str; 6] = [".json", ".txt", ".jinja", ".model", ".tiktoken", ".py"];
/// Enough for the stages of sentence-transformers and for further chat templates.
const DEPTH: usize = 2;
const COPIED_AT_ONCE: u64 = 16 << 20;

/// A folder itself, or a temporary copy of it if it is remote.
pub struct LocalCopy {
    pub root: PathBuf,
    prefix: String,
    temporary: Option<TempDir>,
}

impl LocalCopy {
    /// A copy holds only `files`.
    pub fn of(folder: &Folder, files: impl FnOnce() -> Result<Vec<Bytes>>, progress: &Progress) -> Result<Self> {
        let prefix = folder.name();
        if !prefix.contains("://") {
            return Ok(Self { root: Path::new(".").join(&prefix), prefix, temporary: None });
        }
        let temporary = worker::scratch_folder()?;
        let copy = Self { root: temporary.path().to_owned(), prefix, temporary: Some(temporary) };
        let files = files()?;
        progress.add_work(files.iter().map(|file| file.len()).sum());
        files.iter().try_for_each(|file| write(file, &copy.path_of(file), progress))?;
        Ok(copy)
    }

    pub fn is_copy(&self) -> bool {
        self.temporary.is_some()
    }

    pub fn path_of(&self, file: &Bytes) -> PathBuf {
        if !self.is_copy() {
            return file.name().into();
        }
        let inside = file.name().strip_prefix(&self.prefix).unwrap_or(file.name());
        // The names come from a server, and none may lead out of the copy.
        let parts = inside.split(['/', '\\', ':']).filter(|part| !matches!(*part, "" | "." | ".."));
        parts.fold(self.root.clone(), |path, part| path.join(part))
    }
}

/// The files besides weights that a loader may read.
pub fn settings_in(folder: &Folder) -> Result<Vec<Bytes>> {
    let mut files = Vec::new();
    add_settings(folder, DEPTH, &mut files).map(|()| files)
}

fn add_settings(folder: &Folder, depth: usize, files: &mut Vec<Bytes>) -> Result<()> {
    for listed in folder.list()? {
        if listed.is_folder && depth > 0 {
            add_settings(&folder.subfolder(&listed.name)?, depth - 1, files)?;
        } else if !listed.is_folder && SETTINGS.iter().any(|ending| listed.name.ends_with(ending)) {
            files.push(folder.open(&listed.name)?);
        }
    }
    Ok(())
}

fn write(file: &Bytes, path: &Path, progress: &Progress) -> Result<()> {
    let failed = |error| Fault::io(&path.display().to_string(), &error);
    fs::create_dir_all(path.with_file_name("")).map_err(failed)?;
    let (mut copy, mut buffer) =
        (File::create(path).map_err(failed)?, vec![0; file.len().min(COPIED_AT_ONCE) as usize]);
    for offset in (0..file.len()).step_by(COPIED_AT_ONCE as usize) {
        progress.check_not_cancelled()?;
        let piece = &mut buffer[..(file.len() - offset).min(COPIED_AT_ONCE) as usize];
        file.read_at(offset, piece)?;
        copy.write_all(piece).map_err(failed)?;
        progress.advance(piece.len() as u64);
    }
    Ok(())
}
