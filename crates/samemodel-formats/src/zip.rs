//! Zip archives as named blobs.

use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use rawzip::{CompressionMethod, ReaderAt, ZipLocator};
use samemodel_base::bytes::{Blob, Bytes, Derivation, Inflated, Prefetch, Provenance};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use samemodel_tensor::model::scratch;

use crate::{ArchiveFormat, Format, Parsed, Signature};

pub(crate) const FORMAT: Format = Format {
    signature: Signature::Zip,
    recognises: |head| matches!(head, [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..]),
    read: |file, _| {
        let archive = Archive::open(file)?;
        let format = ArchiveFormat::all().find(|format| (format.recognises)(&archive));
        let parsed = (format.ok_or_else(|| Signature::Zip.refusal(file.name()))?.read)(&archive)?;
        Ok(Parsed { records: archive.into_checksummed_records(), ..parsed })
    },
};

const LOCAL_HEADER_BYTES: usize = 30;
/// A generous guess at a local header with its name and padding.
const USUAL_HEADER_BYTES: u64 = 512;
const SMALL_RECORD_BYTES: usize = 16 << 10;
const DIRECTORY_BUFFER_BYTES: usize = 256 << 10;
/// No deflate stream inflates to more than this many times its size.
const MOST_INFLATION: u64 = 1032;

pub struct Archive {
    file: Bytes,
    /// The first record's folder, with its slash, if it is in one.
    root: String,
    /// In the order of the directory.
    records: Vec<(Arc<str>, Bytes)>,
    by_name: HashMap<Arc<str>, usize>,
}

impl Archive {
    pub fn open(file: &Bytes) -> Result<Self> {
        Self::open_with(file, DIRECTORY_BUFFER_BYTES)
    }

    /// Reads the directory `buffer_bytes` at a time.
    pub fn open_with(file: &Bytes, buffer_bytes: usize) -> Result<Self> {
        let name = file.name();
        let reader = Reader { file, fault: OnceLock::new() };
        let mut buffer = vec![0; buffer_bytes];
        let directory = ZipLocator::new().locate_in_reader(&reader, &mut buffer, file.len());
        let directory = directory
            .map_err(|_| reader.fault_or(Fault::truncated(name, "its zip directory, which comes last, is missing")))?;

        let mut archive =
            Self { file: file.clone(), root: String::new(), records: Vec::new(), by_name: HashMap::default() };
        let unreadable = |error| reader.fault_or(Fault::damaged(name, format_args!("in its zip directory, {error}")));
        let mut entries = directory.entries(&mut buffer);
        while let Some(entry) = entries.next_entry().map_err(unreadable)? {
            if entry.is_dir() {
                continue;
            }
            let path: Arc<str> = String::from_utf8_lossy(entry.file_path().as_ref()).into();
            if archive.by_name.insert(path.clone(), archive.records.len()).is_some() {
                return Err(Fault::broken(
                    Code::DuplicateName,
                    format!("{name} holds two records named {path}. Save it again."),
                ));
            }
            limits::ENTRIES.check(name, archive.by_name.len() as u64)?;
            let record = record(file, &path, &entry)?;
            archive.records.push((path, record));
        }
        let first = archive.records.first().and_then(|(path, _)| path.split_once('/'));
        archive.root = first.map(|(folder, _)| format!("{folder}/")).unwrap_or_default();
        Ok(archive)
    }

    pub fn name(&self) -> &str {
        self.file.name()
    }

    /// A record by its path below the top folder that PyTorch gives its archives.
    pub fn get(&self, parts: &[&str]) -> Option<&Bytes> {
        let mut path = smallvec::SmallVec::<[u8; 128]>::from_slice(self.root.as_bytes());
        parts.iter().for_each(|part| path.extend_from_slice(part.as_bytes()));
        self.by_name.get(str::from_utf8(&path).ok()?).map(|&index| &self.records[index].1)
    }

    /// Every record by its whole path.
    pub fn records(&self) -> impl Iterator<Item = (&str, &Bytes)> {
        self.records.iter().map(|(path, record)| (&**path, record))
    }

    pub fn is_big_endian(&self) -> Result<bool> {
        match self.get(&["byteorder"]).map(|record| record.read_text()).transpose()?.as_deref() {
            None | Some("little") => Ok(false),
            Some("big") => Ok(true),
            Some(_) => Err(Fault::damaged(self.name(), "its byte order is neither little nor big")),
        }
    }

    pub fn into_checksummed_records(self) -> Vec<Bytes> {
        self.records.into_iter().map(|(_, record)| record).filter(|record| record.checksum().is_some()).collect()
    }
}

fn record(file: &Bytes, path: &str, entry: &rawzip::ZipFileHeaderRecord) -> Result<Bytes> {
    let (header, stored, len) =
        (entry.local_header_offset(), entry.compressed_size_hint(), entry.uncompressed_size_hint());
    file.check_range(header, stored)?;
    let record =
        Arc::new(Record { file: file.clone(), header, len: stored, crc: entry.crc32(), start: OnceLock::new() });
    match entry.compression_method() {
        _ if entry.flags().is_encrypted() => Err(Fault::unsupported(file.name(), "it is encrypted. Unpack it first.")),
        CompressionMethod::STORE if stored == len => Ok(record),
        CompressionMethod::DEFLATE if len / MOST_INFLATION <= stored => Ok(Inflated::blob(record, len)),
        CompressionMethod::STORE | CompressionMethod::DEFLATE => {
            Err(Fault::damaged(file.name(), format_args!("the record {path} cannot be {len} bytes long")))
        }
        method => Err(Fault::unsupported(
            file.name(),
            format_args!("{path} is compressed with {method}. Zip it again with deflate or none."),
        )),
    }
}

/// Lets `rawzip` read a blob, and keeps a failed read from being taken for damage.
struct Reader<'a> {
    file: &'a Bytes,
    fault: OnceLock<Fault>,
}

impl Reader<'_> {
    fn fault_or(&self, otherwise: Fault) -> Fault {
        self.fault.get().cloned().unwrap_or(otherwise)
    }
}

impl ReaderAt for Reader<'_> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let count = self.file.len().saturating_sub(offset).min(buffer.len() as u64) as usize;
        if count > 0
            && let Err(fault) = self.file.read_at(offset, &mut buffer[..count])
        {
            return Err(io::Error::other(self.fault.get_or_init(|| fault).message.clone()));
        }
        Ok(count)
    }
}

/// Finding where the data starts costs a read, so it waits for the first use.
struct Record {
    file: Bytes,
    header: u64,
    len: u64,
    crc: u32,
    start: OnceLock<u64>,
}

impl Record {
    fn start(&self) -> Result<u64> {
        if let Some(&start) = self.start.get() {
            return Ok(start);
        }
        self.note_start(self.file.read_array(self.header)?)
    }

    /// For a tiny tensor, a second system call would cost more than all the rest.
    fn read_with_header(&self, buffer: &mut [u8]) -> Result<()> {
        let guess = (USUAL_HEADER_BYTES + buffer.len() as u64).min(self.file.len() - self.header);
        let mut both = scratch::buffer((guess as usize).max(LOCAL_HEADER_BYTES));
        self.file.read_at(self.header, &mut both)?;
        let start = self.note_start(std::array::from_fn(|at| both[at]))?;
        match both.get((start - self.header) as usize..).and_then(|data| data.get(..buffer.len())) {
            Some(data) => buffer.copy_from_slice(data),
            None => self.file.read_at(start, buffer)?,
        }
        Ok(())
    }

    fn note_start(&self, header: [u8; LOCAL_HEADER_BYTES]) -> Result<u64> {
        let [b'P', b'K', 3, 4, .., name_low, name_high, extra_low, extra_high] = header else {
            return Err(Fault::damaged(self.name(), format_args!("there is no zip record at byte {}", self.header)));
        };
        let variable = u64::from(u16::from_le_bytes([name_low, name_high]))
            + u64::from(u16::from_le_bytes([extra_low, extra_high]));
        Ok(*self.start.get_or_init(|| self.header + LOCAL_HEADER_BYTES as u64 + variable))
    }
}

impl Blob for Record {
    fn name(&self) -> &str {
        self.file.name()
    }

    fn len(&self) -> u64 {
        self.len
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        (self as &dyn Blob).check_range(offset, buffer.len() as u64)?;
        if self.start.get().is_none() && offset == 0 && buffer.len() <= SMALL_RECORD_BYTES {
            return self.read_with_header(buffer);
        }
        self.file.read_at(self.start()? + offset, buffer)
    }

    fn announce(&self, range: Range<u64>, prefetch: &mut Prefetch) {
        let (earliest, latest) = match self.start.get() {
            Some(&start) => (start, start),
            None => {
                let fixed_end = self.header + LOCAL_HEADER_BYTES as u64;
                self.file.announce(self.header..fixed_end, prefetch);
                (fixed_end, self.header + USUAL_HEADER_BYTES)
            }
        };
        self.file.announce(earliest + range.start..latest + range.end, prefetch);
    }

    fn provenance(&self) -> Option<Provenance> {
        Some(self.file.provenance()?.then(Derivation::Record(self.header)))
    }

    /// PyTorch writes 0 when checksums are switched off.
    fn checksum(&self) -> Option<u32> {
        (self.crc != 0).then_some(self.crc)
    }
}
