//! Reads shard indexes, and checks them against the shards.

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use samemodel_base::bytes::{Bytes, Folder};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_formats::{Parsed, Signature, json};

use crate::report::Finding;

const ADVICE: &str = "The index is stale or a shard is from another version: save the model again";

pub struct Index {
    name: String,
    /// Each tensor's name, and its index in `shards`.
    places: Vec<(String, usize)>,
    pub shards: Vec<String>,
    pub metadata: serde_json::Value,
}

impl Index {
    pub fn read(file: &Bytes) -> Result<Self> {
        let name = file.name().to_owned();
        let document = json::read(&**file)?;
        let table = document["weight_map"].as_object().ok_or_else(|| Signature::Json.refusal(&name))?;
        let shard_of = |(tensor, shard): (&'_ String, &'_ serde_json::Value)| match shard.as_str() {
            Some(shard) => Ok((tensor.clone(), shard.to_owned())),
            None => Err(Fault::damaged(&name, format_args!("weight_map gives no file name for {tensor}"))),
        };
        let listed: Vec<_> = table.iter().map(shard_of).collect::<Result<_>>()?;
        let shards: Vec<_> = listed.iter().map(|(_, shard)| shard).unique().sorted().cloned().collect();
        let places =
            listed.into_iter().map(|(tensor, shard)| (tensor, shards.partition_point(|it| *it < shard))).collect();
        Ok(Self { name, places, shards, metadata: document["metadata"].clone() })
    }

    pub fn open_shards(&self, folder: &Folder) -> Result<Vec<Bytes>> {
        let opened = super::in_order(&self.shards, |shard| folder.open_if_present(shard))?;
        let lost: Vec<_> = self
            .shards
            .iter()
            .zip(&opened)
            .filter(|(_, file)| file.is_none())
            .map(|(shard, _)| shard.as_str())
            .collect();
        if !lost.is_empty() {
            let (index, lost) = (&self.name, names::first_few(&lost));
            let message = format!(
                "{index} lists shards that are missing: {lost}. Download them or, if the index is stale, save the \
                 model again."
            );
            return Err(Fault::broken(Code::LostShard, message));
        }
        Ok(opened.into_iter().flatten().collect())
    }

    /// The names that are not in the shard that the index gives, each with its error.
    pub fn lacking(&self, shards: &[Parsed]) -> Vec<(String, Fault)> {
        let mut held: HashSet<(&str, usize)> = HashSet::default();
        for (shard, Parsed { model, .. }) in shards.iter().enumerate() {
            held.extend(model.items.iter().map(|item| (item.name.as_str(), shard)));
            held.extend(model.declared_ties.iter().map(|tie| (tie.dropped.as_str(), shard)));
        }
        let containers: HashSet<_> =
            shards.iter().flat_map(|it| &it.model.items).map(|item| item.container()).collect();
        let is_held = |(tensor, shard): &(String, usize)| {
            held.contains(&(tensor.as_str(), *shard)) || containers.contains(tensor.as_str())
        };
        let fault = |(tensor, shard): &(String, usize)| {
            let message =
                format!("{} puts {tensor} in {}, which does not hold it. {ADVICE}.", self.name, self.shards[*shard]);
            (tensor.clone(), Fault::broken(Code::StaleIndex, message))
        };
        self.places.iter().filter(|place| !is_held(place)).map(fault).collect()
    }

    /// Loaders read every tensor of every listed shard, so one that the index omits is only a warning.
    pub fn unlisted(&self, shards: &[Parsed]) -> Option<Finding> {
        let listed: HashMap<_, _> = self.places.iter().map(|(tensor, shard)| (tensor.as_str(), shard)).collect();
        let stored = shards.iter().flat_map(|shard| shard.model.tensors()).map(|(name, _)| name);
        let unlisted: Vec<_> = stored.filter(|name| !listed.contains_key(name)).collect();
        let message =
            format!("{} does not list {}, which its shards hold. {ADVICE}.", self.name, names::summary(&unlisted));
        (!unlisted.is_empty()).then(|| Finding::warning(Code::Unlisted, message))
    }
}
