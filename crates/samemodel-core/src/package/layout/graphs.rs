//! Chooses the model in a folder that holds only ONNX files.

use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;

use super::{Layout, file_names};
use crate::package::WeightSet;

/// The files into which optimum cuts one model. A longer name comes before the one that it starts with.
const PARTS: [&str; 4] = ["encoder_model", "decoder_model_merged", "decoder_model", "decoder_with_past_model"];

fn weight_set(file: &str) -> WeightSet {
    let mut set = WeightSet::graph(file);
    let part = PARTS.iter().find_map(|part| {
        let rest = set.stem.strip_prefix(part)?;
        let variant = rest.strip_prefix(['_', '.']).map(str::to_owned);
        (variant.is_some() || rest.is_empty()).then(|| ((*part).to_owned(), variant))
    });
    if let Some(part) = part {
        (set.stem, set.variant) = part;
    }
    set
}

impl Layout {
    /// Chooses `model.onnx`, or an encoder and its decoders, or a variant of those, or the only graph there is.
    pub(super) fn choose_graph(&mut self, variant: Option<&str>) -> Result<()> {
        let mut graphs = Vec::new();
        for (at, component) in self.components.iter().enumerate() {
            let listing = component.folder.list()?;
            let is_graph = |name: &&str| !name.starts_with('.') && name.to_ascii_lowercase().ends_with(".onnx");
            graphs.extend(file_names(&listing).filter(is_graph).sorted().map(|name| (at, weight_set(name))));
        }
        let path = |(at, set): &(usize, WeightSet)| format!("{}{}", self.components[*at].path, set.files[0]);
        let are_usual = graphs.iter().all(|(_, set)| set.stem == "model" || PARTS.contains(&&*set.stem));
        let usual = |variant| {
            let chosen = graphs.iter().filter(|(_, set)| are_usual && set.variant.as_deref() == variant).collect_vec();
            let is_one_model =
                chosen.iter().map(|(at, _)| at).all_equal() && chosen.iter().map(|(_, set)| &set.stem).all_unique();
            (is_one_model && !chosen.is_empty()).then_some(chosen)
        };
        let chosen = match (&graphs[..], usual(variant).or_else(|| usual(None))) {
            ([], _) => return Ok(()),
            ([only], _) => vec![only],
            (_, Some(chosen)) => chosen,
            _ => {
                let (folder, paths) = (self.root.name(), names::first_few(&graphs.iter().map(path).collect_vec()));
                let message = format!("{folder} holds several ONNX models: {paths}. Give the path of one.");
                return Err(Fault::error(Code::SeveralGraphs, message));
            }
        };
        self.elsewhere.extend(graphs.iter().filter(|graph| !chosen.contains(graph)).map(path));
        self.components[chosen[0].0].chosen = chosen.iter().map(|(_, set)| set.clone()).collect();
        Ok(())
    }
}
