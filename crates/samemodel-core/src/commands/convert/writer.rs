//! Writes files into the staging folder.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use itertools::Itertools;
use samemodel_base::bytes::Bytes;
use samemodel_base::fault::Result;
use samemodel_formats::safetensors;
use samemodel_tensor::measure::Meter;
use samemodel_tensor::model::{Dtype, Tensor};
use serde_json::json;

use super::staging::Staging;
use crate::options::ConvertOptions;

pub type Named = (String, Tensor);

pub struct Writer<'a> {
    staging: &'a Staging<'a>,
    pub dtype: Option<Dtype>,
    max_shard_size: u64,
    written: Vec<PathBuf>,
}

impl<'a> Writer<'a> {
    pub fn new(staging: &'a Staging, options: &ConvertOptions) -> Self {
        let dtype = options.dtype.map(|it| it.dtype());
        Self { staging, dtype, max_shard_size: options.max_shard_size, written: Vec::new() }
    }

    pub fn is_one_file(&self) -> bool {
        self.staging.out.extension().is_some_and(|extension| extension == "safetensors")
    }

    pub fn root(&self) -> PathBuf {
        self.staging.path()
    }

    /// `name` is empty for the output itself.
    fn create(&mut self, name: &str) -> Result<File> {
        let path = if name.is_empty() { self.root() } else { self.root().join(name) };
        let file = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create_new(&path));
        self.written.push(path);
        file.map_err(|error| self.staging.failure(&error))
    }

    fn write(&mut self, name: &str, head: &[u8], tensors: &[&Tensor], meter: &Meter) -> Result<()> {
        let file = Mutex::new(self.create(name)?);
        let write_at = |offset: u64, bytes: &[u8]| {
            let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
            let written = file.seek(SeekFrom::Start(offset)).and_then(|_| file.write_all(bytes));
            written.map_err(|error| self.staging.failure(&error))
        };
        write_at(0, head)?;
        meter.copy(tensors, &|offset, bytes| write_at(head.len() as u64 + offset, bytes))
    }

    pub fn write_json(&mut self, name: &str, json: &serde_json::Value, meter: &Meter) -> Result<()> {
        self.write(name, format!("{json:#}\n").as_bytes(), &[], meter)
    }

    pub fn copy(&mut self, name: &str, file: &Bytes, meter: &Meter) -> Result<()> {
        self.write(name, &[], &[&Tensor::of_bytes(file)?], meter)
    }

    /// Eight-bit floats are codes, and stay as they are.
    fn cast(&self, tensor: &Tensor) -> Tensor {
        self.dtype.filter(|_| tensor.dtype.width() > 1).and_then(|it| tensor.cast(it)).unwrap_or_else(|| tensor.clone())
    }

    pub fn write_file(
        &mut self,
        name: &str,
        tensors: &[Named],
        metadata: BTreeMap<String, String>,
        meter: &Meter,
    ) -> Result<()> {
        // The widest come first, so that each is aligned.
        let cast = tensors.iter().map(|(name, tensor)| (name.as_str(), self.cast(tensor)));
        let cast = cast.sorted_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype.width())).collect_vec();
        let tensors = cast.iter().map(|(_, tensor)| tensor).collect_vec();
        self.write(name, &safetensors::header(&cast, &metadata)?, &tensors, meter)
    }

    /// Writes `STEM.safetensors`, or shards and their index, as transformers does.
    pub fn write_shards(
        &mut self,
        stem: &str,
        may_shard: bool,
        tensors: &[Named],
        metadata: BTreeMap<String, String>,
        meter: &Meter,
    ) -> Result<()> {
        let (mut shards, mut filled, mut total) = (Vec::<Vec<Named>>::new(), 0, 0);
        for named in tensors {
            let size = self.cast(&named.1).byte_len();
            (filled, total) = (filled + size, total + size);
            match shards.last_mut() {
                Some(shard) if filled <= self.max_shard_size || !may_shard => shard.push(named.clone()),
                _ => {
                    shards.push(vec![named.clone()]);
                    filled = size;
                }
            }
        }
        if let [only] = &shards[..] {
            return self.write_file(&format!("{stem}.safetensors"), only, metadata, meter);
        }
        let mut weight_map = BTreeMap::new();
        for (shard, number) in shards.iter().zip(1..) {
            let path = format!("{stem}-{number:05}-of-{:05}.safetensors", shards.len());
            self.write_file(&path, shard, metadata.clone(), meter)?;
            weight_map.extend(shard.iter().map(|(name, _)| (name, path.rsplit('/').next().map(str::to_owned))));
        }
        let index = json!({"metadata": {"total_size": total}, "weight_map": weight_map});
        self.write_json(&format!("{stem}.safetensors.index.json"), &index, meter)
    }

    /// A network file system may report a full disk only here, and a power cut must not leave a name without data.
    pub fn flush(&self) -> Result<()> {
        let flush = |path| File::options().write(true).open(path)?.sync_all();
        self.written.iter().try_for_each(flush).map_err(|error| self.staging.failure(&error))
    }
}
