//! Notices when a command alters a file or folder that it should only read.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::progress::Progress;
use samemodel_base::{limits, names};

const HASHED_AT_ONCE: u64 = 16 << 20;

pub struct Watch {
    role: &'static str,
    root: PathBuf,
    /// Left out, since it may lie inside `root`.
    work_folder: PathBuf,
    files: BTreeMap<PathBuf, (Stamp, blake3::Hash)>,
}

/// Equal while a file is untouched. A file that was touched may still hold the same bytes.
type Stamp = (u64, Option<std::time::SystemTime>, [i64; 2]);

fn stamp(metadata: &Metadata) -> Stamp {
    // A program can reset mtime, but not ctime.
    #[cfg(unix)]
    let changed =
        [std::os::unix::fs::MetadataExt::ctime(metadata), std::os::unix::fs::MetadataExt::ctime_nsec(metadata)];
    #[cfg(not(unix))]
    let changed = [0; 2];
    (metadata.len(), metadata.modified().ok(), changed)
}

impl Watch {
    pub fn begin(role: &'static str, root: &Path, work_folder: &Path, progress: &Progress) -> Result<Self> {
        fs::metadata(root).map_err(|error| failed(root, &error))?;
        let mut watch = Self { role, root: root.into(), work_folder: work_folder.into(), files: BTreeMap::new() };
        let hashed = |(path, stamp): (PathBuf, Stamp)| hash(&path, progress).map(|hash| (path, (stamp, hash)));
        watch.files = watch.stamps()?.into_par_iter().map(hashed).collect::<Result<_>>()?;
        Ok(watch)
    }

    pub fn confirm_unchanged(&self, run: &str, progress: &Progress) -> Result<()> {
        let now = self.stamps()?;
        let mut altered = Vec::new();
        for (path, (stamp, content)) in &self.files {
            match now.get(path) {
                None => altered.push(format!("removed {}", path.display())),
                Some(now) if now != stamp && hash(path, progress)? != *content => {
                    altered.push(format!("changed {}", path.display()));
                }
                Some(_) => {}
            }
        }
        let added = now.keys().filter(|path| !self.files.contains_key(*path));
        altered.extend(added.map(|path| format!("added {}", path.display())));
        if altered.is_empty() {
            return Ok(());
        }
        let message = format!(
            "The command altered the {} in the {run} run: it {}. Restore it, and make the command write only to \
             {{out}}.",
            self.role,
            names::first_few(&altered)
        );
        Err(Fault::error(Code::InputAltered, message))
    }

    fn stamps(&self) -> Result<BTreeMap<PathBuf, Stamp>> {
        let (mut stamps, mut pending) = (BTreeMap::new(), vec![(self.root.clone(), 0)]);
        while let Some((path, depth)) = pending.pop() {
            let Ok(metadata) = fs::metadata(&path) else { continue };
            // Python writes its cache beside any code that it imports from the model's folder.
            let is_left_out = || path.ends_with("__pycache__") || path.file_name() == self.work_folder.file_name();
            if metadata.is_file() {
                stamps.insert(path, stamp(&metadata));
            } else if metadata.is_dir() && !is_left_out() {
                limits::FOLDER_DEPTH.check(&self.root.display().to_string(), depth)?;
                for entry in fs::read_dir(&path).map_err(|error| failed(&path, &error))? {
                    pending.push((entry.map_err(|error| failed(&path, &error))?.path(), depth + 1));
                }
            }
        }
        Ok(stamps)
    }
}

fn hash(path: &Path, progress: &Progress) -> Result<blake3::Hash> {
    let (file, mut hasher) = (File::open(path).map_err(|error| failed(path, &error))?, blake3::Hasher::new());
    loop {
        progress.check_not_cancelled()?;
        let before = hasher.count();
        hasher.update_reader((&file).take(HASHED_AT_ONCE)).map_err(|error| failed(path, &error))?;
        if hasher.count() == before {
            return Ok(hasher.finalize());
        }
    }
}

fn failed(path: &Path, error: &io::Error) -> Fault {
    Fault::io(&path.display().to_string(), error)
}
