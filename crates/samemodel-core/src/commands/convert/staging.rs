//! The hidden folder in which the output is written and compared, before it gets its name.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use samemodel_base::bytes::folder_of;
use samemodel_base::fault::{Code, Fault, Result};
use tempfile::{TempDir, TempPath};

pub struct Staging<'a> {
    pub out: &'a Path,
    /// Removed when it is dropped. Only a kill leaves it behind.
    folder: TempDir,
}

impl<'a> Staging<'a> {
    pub fn beside<'i>(out: &'a Path, inputs: impl Iterator<Item = &'i Path>) -> Result<Self> {
        if out.symlink_metadata().is_ok() {
            return Err(refusal(out, "it exists, and convert replaces nothing"));
        }
        let parent =
            folder_of(out).canonicalize().map_err(|_| refusal(out, "it is not in a folder of this machine"))?;
        if inputs.filter_map(|input| input.canonicalize().ok()).any(|input| parent.starts_with(input)) {
            return Err(refusal(out, "it lies inside an input, which convert never changes"));
        }
        let folder = tempfile::Builder::new().prefix(".samemodel-partial-").tempdir_in(parent);
        Ok(Self { out, folder: folder.map_err(|error| refusal(out, error.kind()))? })
    }

    pub fn path(&self) -> PathBuf {
        self.folder.path().join(self.out.file_name().unwrap_or("out".as_ref()))
    }

    pub fn failure(&self, error: &std::io::Error) -> Fault {
        refusal(self.out, error.kind())
    }

    /// Fails if something has taken the name meanwhile. A folder can replace only an empty one.
    pub fn publish(&self) -> Result<()> {
        let moved = match self.path() {
            folder if folder.is_dir() => fs::rename(folder, self.out),
            file => TempPath::try_from_path(file).and_then(|file| Ok(file.persist_noclobber(self.out)?)),
        };
        moved.map_err(|error| self.failure(&error))
    }
}

fn refusal(out: &Path, why: impl Display) -> Fault {
    Fault::error(Code::Output, format!("{} cannot be written: {why}. Choose another path.", out.display()))
}
