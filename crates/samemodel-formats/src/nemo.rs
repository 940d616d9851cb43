//! NeMo's `.nemo`: a tar archive, gzipped in older releases, of a state dict, a config and any tokenizer.

use std::cell::OnceCell;
use std::io::{self, Read, Seek, SeekFrom};

use samemodel_base::bytes::{Bytes, Inflated, Slice};
use samemodel_base::fault::{Fault, Result};
use samemodel_base::limits;
use samemodel_tensor::model::Settings;

use crate::fields::Fields;
use crate::{Format, Parsed, Signature, settings, sniff};

pub(crate) const FORMAT: Format = Format {
    signature: Signature::Other("nemo"),
    recognises: |head| head.starts_with(GZIP) || head.get(257..262) == Some(b"ustar"),
    read: |file, _| read(file),
};

const GZIP: &[u8] = &[0x1f, 0x8b, 8];
/// Gzip records its length modulo 4 GiB, which settles it only while the rest is smaller than that.
const LONGEST_GZIP: u64 = 16 << 30;
/// The parts of a config that only training reads.
const FOR_TRAINING: [&str; 6] = ["train_ds", "validation_ds", "test_ds", "optim", "trainer", "nemo_version"];

fn read(file: &Bytes) -> Result<Parsed> {
    let archive = if file.read_array::<3>(0)? == GZIP { gunzipped(file)? } else { file.clone() };
    let (mut weights, mut config) = (None, Settings::new());
    for (path, member) in members(&archive)? {
        match path.trim_start_matches("./") {
            "model_weights.ckpt" => weights = Some(member),
            "model_config.yaml" => config.extend(lines_by_key(file.name(), &member.read_text()?)?),
            path if path.contains("model_weights") => {
                let advice = "its weights are sharded. Unpack it with tar, and give the folder model_weights.";
                return Err(Fault::unsupported(file.name(), advice));
            }
            path => drop(config.insert(without_hashes(path), settings::digest(&member)?)),
        }
    }
    let weights = weights.ok_or_else(|| Fault::damaged(file.name(), "it has no model_weights.ckpt"))?;
    // An archive within the archive could nest without end.
    if ![Signature::Zip, Signature::Pickle, Signature::Safetensors].contains(&sniff(&weights)?) {
        return Err(Fault::damaged(file.name(), "its model_weights.ckpt is no PyTorch file"));
    }
    let mut parsed = crate::read(&weights)?;
    parsed.model.framework_settings.insert("NeMo config".to_owned(), config);
    Ok(Parsed { format: "nemo", ..parsed })
}

fn gunzipped(file: &Bytes) -> Result<Bytes> {
    if file.len() > LONGEST_GZIP {
        return Err(Fault::unsupported(file.name(), "it is compressed, and over 16 GiB. Unpack it with gunzip."));
    }
    let head = file.read_vec(0, file.len().min(128 << 10), limits::HEADER_BYTES)?;
    let mut fields = Fields::new(file.name(), &head);
    let flags = fields.take(10)?[3];
    let extra = fields.integer(if flags & 4 != 0 { 2 } else { 0 })?;
    fields.take(extra)?;
    for _name_or_comment in 0..(flags & 0x18).count_ones() {
        while fields.integer(1)? != 0 {}
    }
    fields.take((flags & 2).into())?;
    let start = (head.len() - fields.rest.len()) as u64;
    let mut length = u32::from_le_bytes(file.read_array(file.len() - 4)?).into();
    // Deflate adds far less than a thousandth to what it cannot compress.
    while length + length / 1000 + (128 << 10) < file.len() {
        length += 1 << 32;
    }
    Ok(Inflated::blob(Slice::of(file, start, file.len() - start)?, length))
}

fn members(archive: &Bytes) -> Result<Vec<(String, Bytes)>> {
    let fault = OnceCell::new();
    let failed = |error: io::Error| {
        fault.get().cloned().unwrap_or_else(|| Fault::damaged(archive.name(), format_args!("in its tar, {error}")))
    };
    let mut tar = tar::Archive::new(Headers { archive, position: 0, spent: 0, fault: &fault });
    let mut members = Vec::new();
    for entry in tar.entries_with_seek().map_err(failed)? {
        let entry = entry.map_err(failed)?;
        if !entry.header().entry_type().is_dir() {
            let member = Slice::of(archive, entry.raw_file_position(), entry.size())?;
            members.push((String::from_utf8_lossy(&entry.path_bytes()).into_owned(), member));
        }
    }
    Ok(members)
}

/// Lets `tar` read a blob's headers, and keeps a failed read from being taken for damage.
struct Headers<'a> {
    archive: &'a Bytes,
    position: u64,
    spent: u64,
    fault: &'a OnceCell<Fault>,
}

impl Read for Headers<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.spent += buffer.len() as u64;
        let read = limits::HEADER_BYTES.check(self.archive.name(), self.spent);
        if let Err(fault) = read.and_then(|()| self.archive.read_at(self.position, buffer)) {
            return Err(io::Error::other(self.fault.get_or_init(|| fault).code.as_str()));
        }
        self.position += buffer.len() as u64;
        Ok(buffer.len())
    }
}

impl Seek for Headers<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(distance) = to else { return Err(io::ErrorKind::Unsupported.into()) };
        self.position = self.position.saturating_add_signed(distance);
        Ok(self.position)
    }
}

/// The lines of block-style YAML, each under the path that its indentation gives it.
fn lines_by_key(file: &str, yaml: &str) -> Result<Settings> {
    let (mut settings, mut parents) = (Settings::new(), Vec::<(usize, String)>::new());
    let mut paths = crate::tree::Tree::new(file);
    for line in yaml.lines().filter(|line| !line.trim().is_empty() && !line.trim_start().starts_with('#')) {
        let (text, indent) = (line.trim(), line.len() - line.trim_start().len());
        let is_member = text.starts_with('-');
        // The members of a list may be indented as far as its key. All that is below them belongs to the list.
        parents.retain(|(outer, _)| *outer < indent + usize::from(is_member));
        let parent = parents.last().map_or("", |(_, path)| path.as_str());
        let is_in_list = is_member || settings.contains_key(parent);
        let (path, value) = match text.split_once(':').filter(|_| !is_in_list) {
            Some((key, value)) => (paths.path(parent, key, parents.len() as u64)?, value.trim()),
            None => (paths.path("", parent, 0)?, text),
        };
        if !value.is_empty() {
            let known = settings.entry(path.clone()).or_default();
            *known += if known.is_empty() { "" } else { " " };
            *known += &without_hashes(value);
        }
        limits::ENTRIES.check(file, settings.len() as u64)?;
        parents.extend((!is_in_list).then_some((indent, path)));
    }
    settings.retain(|path, _| !FOR_TRAINING.contains(&path.split('.').next().unwrap_or_default()));
    Ok(settings)
}

/// Each save puts a new random number before the name of a tokenizer's file.
fn without_hashes(text: &str) -> String {
    let (scheme, name) = text.split_at(if text.starts_with("nemo:") { 5 } else { 0 });
    let is_hash = |hash: &str| hash.len() == 32 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
    scheme.to_owned() + name.split_once('_').filter(|(hash, _)| is_hash(hash)).map_or(name, |(_, name)| name)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_stays_whole_under_its_key() {
        let yaml = "a:\n  b: 1\n  c:\n  - d: 2\n    e: 3\n  - d: 4\n  f: x\noptim:\n  lr: 1\ng: null\n";
        let settings = super::lines_by_key("", yaml).unwrap();
        let lines: Vec<_> = settings.iter().map(|(key, value)| format!("{key}={value}")).collect();
        assert_eq!(lines, ["a.b=1", "a.c=- d: 2 e: 3 - d: 4", "a.f=x", "g=null"]);
    }
}
