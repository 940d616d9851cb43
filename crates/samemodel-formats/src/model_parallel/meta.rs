//! Meta's Llama releases: a `consolidated.NN.pth` for each tensor-parallel rank, and `params.json`.

use itertools::Itertools;
use samemodel_base::bytes::Folder;
use samemodel_base::fault::Result;
use samemodel_base::{limits, names};
use samemodel_tensor::model::{Item, Model, Value};

use super::{Split, join};
use crate::shards::contradiction;
use crate::{FolderFormat, Parsed, Role, in_order, json, open_ranks, settings};

pub(crate) const FORMAT: FolderFormat = FolderFormat {
    name: "consolidated",
    role: |name| rank_of(name).map(|_| Role::Share),
    is_entry: |_, _| Ok(false),
    read: |folder, names, _| read(folder, names),
    owns_subfolders: false,
    holds_all_state: false,
};

const PARAMS: &str = "params.json";

fn rank_of(name: &str) -> Option<u64> {
    let number = name.strip_prefix("consolidated.")?.strip_suffix(".pth")?;
    number.parse().ok().filter(|rank| format!("{rank:02}") == number)
}

fn read(folder: &Folder, names: &[String]) -> Result<Parsed> {
    let name = folder.name();
    let first = crate::read(&folder.open(&names[0])?)?;
    let shape = |ending| first.model.tensors().find(|(it, _)| names::ends_with(it, ending)).map(|(_, it)| it.shape());
    let params_file = folder.open_if_present(PARAMS)?;
    let params = params_file.as_deref().map(json::read).transpose()?.unwrap_or_default();
    // The queries are as wide as the model, unless the size of a head is given.
    let (width, ranks) = match shape("attention.wq.weight") {
        Some(&[rows, width]) => {
            let stated = params["head_dim"].as_u64().zip(params["n_heads"].as_u64());
            let whole = stated.map_or(width, |(size, heads)| size.saturating_mul(heads));
            (Some(width), whole.checked_div(rows).filter(|ranks| ranks * rows == whole && *ranks > 0))
        }
        _ => (None, None),
    };
    let present = names.iter().filter_map(|name| rank_of(name)).max().unwrap_or(0).saturating_add(1);
    let count = ranks.unwrap_or(present);
    limits::RANKS.check(&name, count)?;
    if present > count {
        return Err(contradiction(&name, format_args!("it has {present} ranks, whose shapes are those of {count}")));
    }
    let mut files = open_ranks(folder, &(0..count).map(|rank| format!("consolidated.{rank:02}.pth")).collect_vec())?;
    // Llama 2 splits its embedding by columns, and Llama 3 by rows.
    let embedding =
        Split::Along(usize::from(shape("tok_embeddings.weight").and_then(|it| it.get(1).copied()) != width));
    let split_of = |name: &str| match name.rsplit('.').collect_vec()[..] {
        ["weight", "wq" | "wk" | "wv" | "w1" | "w3" | "output", ..] => Split::Along(0),
        ["weight", "wo" | "w2", ..] => Split::Along(1),
        ["weight", "tok_embeddings"] if width.is_some() => embedding,
        ["freqs", ..] => Split::Replicated,
        ["weight", module, ..] if module.ends_with("norm") => Split::Replicated,
        _ => Split::Unknown,
    };
    let mut parsed = if count == 1 {
        first
    } else {
        let ranks = in_order(&files, crate::read)?;
        let states = ranks.iter().map(|rank| rank.model.tensors().collect()).collect_vec();
        let items =
            join(&name, &states, split_of)?.into_iter().map(|(it, whole)| Item::new(it.into(), Value::Tensor(whole)));
        let model = Model { hides_ties: true, ..Model::of(items.collect()) };
        Parsed { records: ranks.into_iter().flat_map(|rank| rank.records).collect(), ..Parsed::new(FORMAT.name, model) }
    };
    if ranks.is_none() {
        parsed.note_uncounted_ranks(folder, files.len());
    }
    if let Some(file) = params_file {
        parsed.model.framework_settings.insert(PARAMS.to_owned(), settings::flatten(file.name(), &params)?);
        files.push(file);
    }
    Ok(Parsed { side_files: files, ..parsed })
}
