//! Chooses the model in a folder that holds only ONNX files.

use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;

use super::{Layout, file_names};
use crate::package::WeightSet;

impl Layout {
    /// Chooses `model.onnx`, its variant, or the only graph there is.
    pub(super) fn choose_graph(&mut self, variant: Option<&str>) -> Result<()> {
        let mut graphs = Vec::new();
        for (at, component) in self.components.iter().enumerate() {
            let listing = component.folder.list()?;
            let is_graph = |name: &&str| !name.starts_with('.') && name.to_ascii_lowercase().ends_with(".onnx");
            graphs.extend(file_names(&listing).filter(is_graph).map(|name| (at, WeightSet::graph(name))));
        }
        let path = |(at, set): &(usize, WeightSet)| format!("{}{}", self.components[*at].path, set.files[0]);
        let is_usual = |(_, set): &&(usize, WeightSet)| set.stem == "model";
        let usual =
            |variant| graphs.iter().filter(is_usual).filter(|it| it.1.variant.as_deref() == variant).exactly_one().ok();
        let (at, chosen) = match (&graphs[..], usual(variant).or_else(|| usual(None))) {
            ([], _) => return Ok(()),
            ([only], _) => only.clone(),
            (_, Some(chosen)) if graphs.iter().all(|it| is_usual(&it)) => chosen.clone(),
            _ => {
                let (folder, paths) = (self.root.name(), names::first_few(&graphs.iter().map(path).collect_vec()));
                let message = format!("{folder} holds several ONNX models: {paths}. Give the path of one.");
                return Err(Fault::error(Code::SeveralGraphs, message));
            }
        };
        self.elsewhere.extend(graphs.iter().filter(|(place, set)| (*place, set) != (at, &chosen)).map(path));
        self.components[at].chosen = vec![chosen];
        Ok(())
    }
}
