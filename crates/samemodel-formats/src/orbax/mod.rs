//! Orbax: a folder with a list of a tree's leaves, and a Zarr array for each, in an OCDBT store or in subfolders.

mod ocdbt;
mod zarr;

use std::cell::RefCell;
use std::sync::Arc;

use itertools::Itertools;
use ocdbt::Database;
use samemodel_base::bytes::Folder;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use samemodel_tensor::model::{Plain, Tensor, Value};
use serde_json::Value as Json;

use crate::tree::Tree;
use crate::{FolderFormat, Parsed, Role, json};

pub(crate) const FORMAT: FolderFormat = FolderFormat {
    name: "orbax",
    role: |name| match name {
        METADATA => Some(Role::Entry),
        ocdbt::MANIFEST | STRINGS | "_sharding" => Some(Role::Part),
        _ => None,
    },
    is_entry: |file, _| Ok(json::read(&**file).is_ok_and(|metadata| metadata["tree_metadata"].is_object())),
    read: |folder, _, _| read(folder),
    owns_subfolders: true,
    holds_all_state: true,
};

const METADATA: &str = "_METADATA";
const STRINGS: &str = "_strings.json";

fn read(folder: &Folder) -> Result<Parsed> {
    let name = folder.name();
    let file = folder.open_if_present(METADATA)?.ok_or_else(|| {
        Fault::unsupported(&name, "this store has no _METADATA. Give the folder that Orbax saved, in a recent release.")
    })?;
    let metadata = json::read(&*file)?;
    let malformed = || Fault::damaged(file.name(), "its list of leaves is malformed");
    let is_ocdbt = metadata["use_ocdbt"] == true || folder.open_if_present(ocdbt::MANIFEST)?.is_some();
    let database = is_ocdbt.then(|| Database::open(folder)).transpose()?;
    let strings_file = folder.open_if_present(STRINGS)?;
    let strings = strings_file.as_deref().map(json::read).transpose()?.unwrap_or_default();
    let is_dense = metadata["store_array_data_equal_to_fill_value"] == true;

    let files = RefCell::new([file.clone()].into_iter().chain(strings_file).collect_vec());
    let (mut tree, spools, mut chunks) = (Tree::new(&name), Arc::default(), 0);
    for leaf in metadata["tree_metadata"].as_object().ok_or_else(malformed)?.values() {
        let keys = leaf["key_metadata"].as_array().ok_or_else(malformed)?.iter().map(|key| &key["key"]);
        let path = keys.map(|key| key.as_str().map_or_else(|| key.to_string(), str::to_owned)).join(".");
        let get = |key: &str| match &database {
            Some(database) => Ok(database.values.get(&format!("{path}/{key}")).cloned()),
            None => {
                folder.open_if_present(&format!("{path}/{key}")).inspect(|it| files.borrow_mut().extend(it.clone()))
            }
        };
        let about = &leaf["value_metadata"];
        let value = match (about["value_type"].as_str().unwrap_or_default(), &strings[&path]) {
            ("None", _) => Value::Plain(Plain::None),
            ("Dict" | "List" | "Tuple" | "NamedTuple", _) => Value::Plain(Plain::symbol("empty")),
            (_, Json::String(text)) => Value::Plain(Plain::Text(text.as_str().into())),
            _ if about["skip_deserialize"] == true => Value::Tensor(Tensor::unread("it is in the file `checkpoint`")),
            _ => Value::Tensor(zarr::read(&path, &get, is_dense, &spools)?.ok_or_else(|| {
                Fault::broken(Code::LostShard, format!("{name} has lost the array {path}. Copy or save it again."))
            })?),
        };
        chunks += value.tensor().map_or(0, |tensor| tensor.pieces().count() as u64);
        limits::ENTRIES.check(&name, chunks)?;
        tree.add(path, value)?;
    }
    let side_files = files.into_inner().into_iter().chain(database.into_iter().flat_map(|it| it.files.into_values()));
    Parsed { side_files: side_files.collect(), ..Parsed::new(FORMAT.name, tree.into_model()) }.finished(&name, 0)
}
