//! Joins the ONNX files of one model, such as its encoder and its decoder.

use std::sync::Arc;

use samemodel_base::bytes::Folder;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_tensor::measure::Meter;
use samemodel_tensor::model::graph::Graph;

use super::{Package, WeightSet};

impl Package {
    /// Each constant's name starts with its file's and a slash, since the files use the same names.
    pub(super) fn of_graphs(folder: &Folder, sets: &[WeightSet], meter: &Meter) -> Result<Self> {
        let (mut whole, mut parts) = (Self::default(), Vec::new());
        for set in sets {
            let mut part = Self::of_sets(folder, std::slice::from_ref(set), meter)?;
            let graph = part.model.graph.take().map(Arc::unwrap_or_clone);
            parts.extend(graph.map(|graph| Graph { name: set.stem.clone(), ..graph }));
            whole.absorb(&format!("{}/", set.stem), part);
        }
        if parts.len() < sets.len() {
            let message = format!("Some of the .onnx files in {} are not ONNX models.", folder.name());
            return Err(Fault::broken(Code::NotAModel, message));
        }
        let producer = parts.first().map(|part| part.producer.clone()).unwrap_or_default();
        whole.model.graph = Some(Arc::new(Graph { producer, parts, ..Graph::default() }));
        Ok(Self { formats: vec!["onnx"], ..whole })
    }
}
