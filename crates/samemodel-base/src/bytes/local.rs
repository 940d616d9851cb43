//! Files on this machine, by positioned reads: unlike a memory map, they cannot raise SIGBUS.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

use rawzip::ReaderAt;

use super::{Blob, Bytes, Folder, Listed, Place, Provenance, Store, Version};
use crate::fault::{Code, Fault, Result};

pub fn locate(path: &Path) -> Result<Place> {
    let folder = |path: &Path| Folder::root(Arc::new(Disk(path.to_owned())));
    if path.is_dir() {
        return Ok(Place::Folder(folder(path)));
    }
    Ok(Place::File(open(path)?, folder(path.parent().unwrap_or(Path::new("")))))
}

/// The folder of a file, as a path that can be opened.
pub fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn open(path: &Path) -> Result<Bytes> {
    open_as(path, path.display().to_string(), None)
}

/// Opens a copy of a file that the user knows by another name.
pub fn open_as(path: &Path, name: String, provenance: Option<Provenance>) -> Result<Bytes> {
    let failed = |error| Fault::io(&name, &error);
    // Asked before opening, because opening a pipe blocks.
    if !fs::metadata(path).map_err(failed)?.is_file() {
        return Err(Fault::unsupported(&name, "not a regular file. Save its content to a file first."));
    }
    let file = File::open(path).map_err(failed)?;
    let stamp = Stamp::of(&file).map_err(failed)?;
    let held = Held::if_there_is_room(file);
    Ok(Arc::new(LocalFile { name, path: path.to_owned(), held, stamp, provenance }))
}

/// A file that stays open. A checkpoint may have more than a process can hold, and the others are opened for each read.
struct Held(rawzip::FileReader);

static HELD: AtomicU64 = AtomicU64::new(0);

impl Held {
    fn if_there_is_room(file: File) -> Option<Self> {
        #[cfg(unix)]
        let most = rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX) / 2;
        #[cfg(not(unix))]
        let most = u64::MAX;
        HELD.fetch_update(Relaxed, Relaxed, |held| (held < most).then_some(held + 1)).ok().map(|_| Self(file.into()))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        HELD.fetch_sub(1, Relaxed);
    }
}

struct Disk(PathBuf);

impl Disk {
    fn resolve(&self, path: &str) -> PathBuf {
        match (self.0.as_os_str().is_empty(), path.is_empty()) {
            (true, true) => ".".into(),
            (false, true) => self.0.clone(),
            (_, false) => self.0.join(path),
        }
    }
}

impl Store for Disk {
    fn list(&self, path: &str) -> Result<Vec<Listed>> {
        let listed = |entry: fs::DirEntry| Listed {
            name: entry.file_name().to_string_lossy().into_owned(),
            is_folder: entry.path().is_dir(),
        };
        fs::read_dir(self.resolve(path))
            .and_then(|entries| entries.map(|entry| entry.map(listed)).collect())
            .map_err(|error| Fault::io(&self.describe(path), &error))
    }

    fn open(&self, path: &str) -> Result<Bytes> {
        open(&self.resolve(path))
    }

    fn describe(&self, path: &str) -> String {
        self.resolve(path).display().to_string()
    }
}

#[derive(PartialEq)]
struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
}

impl Stamp {
    fn of(file: &File) -> io::Result<Self> {
        file.metadata().map(|metadata| Self { len: metadata.len(), modified: metadata.modified().ok() })
    }
}

#[cfg(unix)]
fn inode(metadata: &fs::Metadata) -> String {
    use std::os::unix::fs::MetadataExt;
    format!("{}.{}", metadata.ctime(), metadata.ctime_nsec())
}

#[cfg(not(unix))]
fn inode(metadata: &fs::Metadata) -> String {
    format!("{:?}", metadata.created().ok())
}

/// Without the device, which differs from mount to mount.
#[cfg(unix)]
fn number(metadata: &fs::Metadata) -> Option<String> {
    Some(format!("{} {}", std::os::unix::fs::MetadataExt::ino(metadata), inode(metadata)))
}

#[cfg(not(unix))]
fn number(_: &fs::Metadata) -> Option<String> {
    None
}

struct LocalFile {
    name: String,
    path: PathBuf,
    held: Option<Held>,
    stamp: Stamp,
    provenance: Option<Provenance>,
}

impl LocalFile {
    fn reopen(&self) -> Result<File> {
        match File::open(&self.path).and_then(|file| Ok((Stamp::of(&file)?, file))) {
            Ok((now, file)) if now == self.stamp => Ok(file),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(Fault::io(&self.name, &error)),
            _ => Err(self.changed("changed")),
        }
    }

    fn changed(&self, how: &str) -> Fault {
        let message = format!("{} {how} while it was read. Wait until it is fully written, then run again.", self.name);
        Fault::error(Code::Changed, message)
    }
}

impl Blob for LocalFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn len(&self) -> u64 {
        self.stamp.len
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        (self as &dyn Blob).check_range(offset, buffer.len() as u64)?;
        let read = match &self.held {
            Some(Held(reader)) => reader.read_exact_at(buffer, offset),
            None => rawzip::FileReader::from(self.reopen()?).read_exact_at(buffer, offset),
        };
        read.map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => self.changed("shrank"),
            _ => Fault::io(&self.name, &error),
        })
    }

    fn provenance(&self) -> Option<Provenance> {
        self.provenance.clone()
    }

    fn version(&self) -> Result<Option<Version>> {
        // The date of a cached copy is only that of its download.
        if self.name != self.path.display().to_string() {
            return Ok(self.provenance.as_ref().and_then(Provenance::published_sha256).map(Version::Named));
        }
        let failed = |error| Fault::io(&self.name, &error);
        // Nodes may each hold their own copy at one path. Only Linux tells them apart so simply.
        let machine = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let (metadata, real) =
            (fs::metadata(&self.path).map_err(failed)?, fs::canonicalize(&self.path).map_err(failed)?);
        Ok(Some(Version::Dated {
            modified: self
                .stamp
                .modified
                .map(|time| time.duration_since(UNIX_EPOCH).unwrap_or_else(|it| it.duration())),
            path: format!("{machine}{}", std::path::absolute(&self.path).map_err(failed)?.display()),
            inode: inode(&metadata),
            aliases: [real.display().to_string()].into_iter().chain(number(&metadata)).collect(),
        }))
    }

    fn confirm_unchanged(&self) -> Result<()> {
        self.reopen().map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_shrinks_is_an_error() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(100).unwrap();
        let blob = open(file.path()).unwrap();
        blob.confirm_unchanged().unwrap();
        file.as_file().set_len(10).unwrap();
        assert!(blob.read_at(0, &mut [0; 100]).unwrap_err().message.contains("shrank"));
        assert_eq!(blob.confirm_unchanged().unwrap_err().code, Code::Changed);
    }
}
