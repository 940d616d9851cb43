//! An ONNX model that is ready to be given to an engine.

use std::sync::Arc;

use itertools::Itertools;
use samemodel_base::bytes::Bytes;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use samemodel_tensor::model::Model;
use samemodel_tensor::model::graph::{Graph, ValueInfo};

pub struct Program {
    pub graph: Arc<Graph>,
    file: Bytes,
    side_files: Vec<Bytes>,
}

impl Program {
    /// `None` unless `files` are one ONNX file and then its side files.
    pub fn of(model: &Model, files: &[Bytes]) -> Option<Self> {
        let (graph, (file, side_files)) = model.graph.clone().zip(files.split_first())?;
        let is_alone = side_files.len() == graph.side_files.len();
        is_alone.then(|| Self { graph, file: file.clone(), side_files: side_files.to_vec() })
    }

    pub fn name(&self) -> &str {
        self.file.name()
    }

    pub fn input(&self, name: &str) -> Option<&ValueInfo> {
        self.graph.inputs.iter().find(|input| input.name == name)
    }

    pub fn output(&self, name: &str) -> Option<&ValueInfo> {
        self.graph.outputs.iter().find(|output| output.name == name)
    }

    pub fn output_names(&self) -> Vec<&str> {
        self.graph.outputs.iter().map(|output| output.name.as_str()).unique().collect()
    }

    /// What the graph expects, as a sentence.
    pub fn signature(&self) -> String {
        let inputs = Some(self.graph.required_inputs().join(", ")).filter(|inputs| !inputs.is_empty());
        let outputs = self.graph.outputs.iter().join(", ");
        format!("{} takes {} and gives {outputs}.", self.name(), inputs.as_deref().unwrap_or("nothing"))
    }

    /// The error for inputs or outputs that are not this graph's.
    pub fn misfit(&self, what: impl std::fmt::Display) -> Fault {
        Fault::error(Code::Misfit, format!("{what}. {}", self.signature()))
    }

    pub(super) fn read(&self) -> Result<Vec<u8>> {
        self.file.read_vec(0, self.file.len(), limits::ONNX_FILE_BYTES)
    }

    /// Each under the name by which the model knows it.
    pub(super) fn read_side_files(&self) -> Result<Vec<(&str, Vec<u8>)>> {
        let read = |file: &Bytes| file.read_vec(0, file.len(), limits::SIDE_FILE_BYTES);
        self.graph.side_files.iter().zip(&self.side_files).map(|(name, file)| Ok((&**name, read(file)?))).collect()
    }
}
