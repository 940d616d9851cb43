//! Opens a GGUF model that is split across several files.

use samemodel_base::bytes::{Bytes, Folder};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_formats as formats;
use samemodel_formats::Parsed;
use samemodel_tensor::measure::Meter;
use samemodel_tensor::model::Datum;

use super::{Package, files, in_order};

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Split {
    /// Counted from 0.
    number: u64,
    count: u64,
    /// The tensor count of all the files together.
    tensors: Option<u64>,
}

impl Split {
    pub(super) fn of(parsed: &Parsed) -> Option<Self> {
        let stated = |key| parsed.model.metadata.as_ref()?.get(key).and_then(Datum::count);
        let count = stated("split.count").filter(|&count| count > 0)?;
        Some(Self { number: stated("split.no").unwrap_or(0), count, tensors: stated("split.tensors.count") })
    }
}

impl Package {
    /// The whole model of which `file` is one part. The others are found by its name, as llama.cpp finds them.
    pub(super) fn of_split(file: Bytes, parsed: Parsed, split: Split, folder: &Folder, meter: &Meter) -> Result<Self> {
        let own_name = file.name().to_owned();
        if split.number >= split.count || split.count > u16::MAX.into() {
            let detail = format!("split.no is {} and split.count is {}", split.number, split.count);
            return Err(Fault::damaged(&own_name, detail));
        }
        let numbers: Vec<_> = (0..split.count).filter(|&number| number != split.number).collect();
        let open = |&number: &u64| open_part(&own_name, split, number, folder);
        // Open one by one, so that a bogus count fails at the first missing file.
        let mut files = numbers.iter().map(open).collect::<Result<Vec<_>>>()?;
        let mut parts = in_order(&files, formats::read)?;
        files.insert(split.number as usize, file);
        parts.insert(split.number as usize, parsed);

        let misfit = |detail: String| {
            Fault::broken(
                Code::WrongShard,
                format!("{detail}. Take all the splits from one conversion, under its names."),
            )
        };
        for (number, (part, file)) in (0..).zip(parts.iter().zip(&files)) {
            if Split::of(part) != Some(Split { number, ..split }) {
                let (name, place) = (file.name(), number + 1);
                return Err(misfit(format!("{name} is not split {place} of the model that {own_name} belongs to")));
            }
        }
        let held = parts.iter().map(|part| part.model.items.len() as u64).sum::<u64>();
        let package = Self::join(files, parts, meter)?;
        let (distinct, stated) = (package.model.items.len() as u64, split.tensors.unwrap_or(held));
        if [held, distinct] != [stated; 2] {
            let detail = format!("The splits of {own_name} hold {held} tensors under {distinct} names, not {stated}");
            return Err(misfit(detail));
        }
        Ok(package)
    }
}

fn open_part(own_name: &str, split: Split, number: u64, folder: &Folder) -> Result<Bytes> {
    let count = split.count;
    let Some((stem, _)) = files::without_shard_number(files::stem_of_path(own_name)) else {
        let (place, ending) = (split.number + 1, format!("-{:05}-of-{count:05}.gguf", split.number + 1));
        let message = format!(
            "{own_name} is split {place} of {count}, and the others cannot be found unless its name ends in {ending}. \
             Give the splits their names back."
        );
        return Err(Fault::broken(Code::LostShard, message));
    };
    let extension = own_name.rsplit('.').next().unwrap_or_default();
    let name = format!("{stem}-{:05}-of-{count:05}.{extension}", number + 1);
    folder.open_if_present(&name)?.ok_or_else(|| {
        let message = format!("{own_name} has lost a split: {name} is missing. Download or copy all {count} files.");
        Fault::broken(Code::LostShard, message)
    })
}
