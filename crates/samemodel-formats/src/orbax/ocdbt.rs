//! TensorStore's OCDBT: a B+tree of keys and values in a folder of files. Only its latest version is read.

use std::collections::BTreeMap;
use std::io::Read;

use ruzstd::decoding::StreamingDecoder;
use samemodel_base::bytes::{Bytes, Folder, Memory, Slice};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;

use crate::fields::Fields;

pub const MANIFEST: &str = "manifest.ocdbt";
const MANIFEST_MAGIC: [u8; 4] = [0x0c, 0xdb, 0x3a, 0x2a];
const NODE_MAGIC: [u8; 4] = [0x0c, 0xdb, 0x20, 0xde];

/// A data file's path, and how much of it goes before the paths that its nodes name.
type Path = (String, usize);

pub struct Database<'a> {
    folder: &'a Folder,
    pub values: BTreeMap<String, Bytes>,
    pub files: BTreeMap<String, Bytes>,
    /// Bytes of nodes, keys and paths so far. Nodes can be shared, and keys share their prefixes.
    spent: u64,
}

impl<'a> Database<'a> {
    pub fn open(folder: &'a Folder) -> Result<Self> {
        let mut database = Self { folder, values: BTreeMap::new(), files: BTreeMap::new(), spent: 0 };
        let manifest = database.file(MANIFEST)?;
        let body = database.body(&manifest, MANIFEST_MAGIC)?;
        let mut fields = Fields::new(manifest.name(), &body);
        let (_uuid, kind, _sizes) = (fields.take(16)?, fields.varint()?, fields.varints(2)?);
        if kind != 0 {
            return Err(Fault::unsupported(manifest.name(), "numbered manifests are not read."));
        }
        let (_arity, is_compressed) = (fields.take(1)?, fields.varint()? != 0);
        let _level = fields.take(if is_compressed { 4 } else { 0 })?;
        let paths = database.paths(&mut fields, "")?;
        let count = fields.varint()?;
        let (_generations, _heights) = (fields.varints(count)?, fields.take(count)?);
        let (path, offset, length) = places(&mut fields, count, &paths)?.pop().ok_or_else(|| fields.malformed())?;
        // An empty tree has no root.
        if offset != u64::MAX {
            database.add_node(path, offset, length, &[], 0)?;
        }
        Ok(database)
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.spent += bytes as u64 + 64;
        limits::CHUNK_TABLE_BYTES.check(&self.folder.name(), self.spent)
    }

    fn file(&mut self, path: &str) -> Result<Bytes> {
        if !self.files.contains_key(path) {
            let file = self.folder.open_if_present(path)?.ok_or_else(|| {
                let message = format!("{} has lost its data file {path}. Copy the whole folder.", self.folder.name());
                Fault::broken(Code::LostShard, message)
            })?;
            self.files.insert(path.to_owned(), file);
        }
        Ok(self.files[path].clone())
    }

    /// What lies between a header and a checksum, unpacked.
    fn body(&mut self, stored: &Bytes, magic: [u8; 4]) -> Result<Vec<u8>> {
        let bytes = stored.read_vec(0, stored.len(), limits::HEADER_BYTES)?;
        let checked = bytes.split_last_chunk().filter(|(rest, sum)| crc32c::crc32c(rest) == u32::from_le_bytes(**sum));
        let (checked, _) = checked.ok_or_else(|| Fault::damaged(stored.name(), "a node fails its checksum"))?;
        let (mut fields, mut body) = (Fields::new(stored.name(), checked), Vec::new());
        match (fields.take(4)? == magic, fields.integer(8)? == stored.len(), fields.varint()?, fields.varint()?) {
            (true, true, 0, 0) => body.extend(fields.rest),
            (true, true, 0, 1) => {
                let most = limits::HEADER_BYTES.most;
                let stream = StreamingDecoder::new_with_max_window_size(fields.rest, most);
                let mut stream = stream.map_err(|_| fields.malformed())?.take(most + 1);
                stream.read_to_end(&mut body).map_err(|_| fields.malformed())?;
            }
            (true, true, ..) => return Err(Fault::unsupported(stored.name(), "this version of OCDBT is not read.")),
            _ => return Err(fields.malformed()),
        }
        limits::HEADER_BYTES.check(stored.name(), body.len() as u64)?;
        self.spend(body.len()).map(|()| body)
    }

    /// Strings that each share a prefix with the one before. With `has_lengths`, each comes with one more length.
    fn strings(&mut self, fields: &mut Fields, has_lengths: bool) -> Result<Vec<(Vec<u8>, usize)>> {
        let count = fields.varint()?;
        limits::ENTRIES.check(&self.folder.name(), count)?;
        let (shared, own) = (fields.varints(count.saturating_sub(1))?, fields.varints(count)?);
        let mut lengths = fields.varints(if has_lengths { count } else { 0 })?.into_iter();
        let mut strings: Vec<(Vec<u8>, usize)> = Vec::new();
        for (shared, own) in [0].into_iter().chain(shared).zip(own) {
            let prefix = strings.last().map_or(&[][..], |(last, _)| last).get(..shared as usize);
            let string = [prefix.ok_or_else(|| fields.malformed())?, fields.take(own)?].concat();
            let length = lengths.next().unwrap_or(0) as usize;
            if length > string.len() {
                return Err(fields.malformed());
            }
            self.spend(string.len())?;
            strings.push((string, length));
        }
        Ok(strings)
    }

    fn paths(&mut self, fields: &mut Fields, base: &str) -> Result<Vec<Path>> {
        let strings = self.strings(fields, true)?;
        self.spend(strings.len() * base.len())?;
        let path = |(path, length): (Vec<u8>, usize)| {
            let path = str::from_utf8(&path).ok().filter(|path| path.is_char_boundary(length));
            Ok((format!("{base}{}", path.ok_or_else(|| fields.malformed())?), base.len() + length))
        };
        strings.into_iter().map(path).collect()
    }

    fn add_node(&mut self, (path, base): &Path, offset: u64, length: u64, prefix: &[u8], depth: u64) -> Result<()> {
        let stored = Slice::of(&self.file(path)?, offset, length)?;
        limits::NESTING.check(stored.name(), depth)?;
        let body = self.body(&stored, NODE_MAGIC)?;
        let mut fields = Fields::new(stored.name(), &body);
        let is_leaf = fields.integer(1)? == 0;
        let paths = self.paths(&mut fields, &path[..*base])?;
        let keys = self.strings(&mut fields, !is_leaf)?;
        let count = keys.len() as u64;
        self.spend(keys.len() * prefix.len())?;
        if !is_leaf {
            for ((key, shared), (path, offset, length)) in keys.iter().zip(places(&mut fields, count, &paths)?) {
                self.add_node(path, offset, length, &[prefix, &key[..*shared]].concat(), depth + 1)?;
            }
            return Ok(());
        }
        let (lengths, kinds) = (fields.varints(count)?, fields.varints(count)?);
        let outside = kinds.iter().filter(|&&kind| kind != 0).count() as u64;
        let mut places = fields.varints(outside)?.into_iter().zip(fields.varints(outside)?);
        for ((key, _), length, kind) in itertools::izip!(keys, lengths, kinds) {
            let value = match (kind != 0).then(|| places.next()).flatten() {
                Some((file, offset)) => {
                    let (path, _) = paths.get(file as usize).ok_or_else(|| fields.malformed())?;
                    Slice::of(&self.file(path)?, offset, length)?
                }
                None => Memory::blob(stored.name(), fields.take(length)?.to_vec()),
            };
            self.values.insert(String::from_utf8_lossy(&[prefix, &key].concat()).into_owned(), value);
        }
        limits::ENTRIES.check(stored.name(), self.values.len() as u64)
    }
}

/// The file, the offset and the length of each of `count` nodes.
fn places<'p>(fields: &mut Fields, count: u64, paths: &'p [Path]) -> Result<Vec<(&'p Path, u64, u64)>> {
    let columns = itertools::izip!(fields.varints(count)?, fields.varints(count)?, fields.varints(count)?);
    let place =
        |(file, offset, length)| Ok((paths.get(file as usize).ok_or_else(|| fields.malformed())?, offset, length));
    columns.map(place).collect()
}
