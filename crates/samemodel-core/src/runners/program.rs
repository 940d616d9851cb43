//! An ONNX model that is ready to be given to an engine.

use std::sync::Arc;

use itertools::Itertools;
use samemodel_base::bytes::Bytes;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use samemodel_formats::onnx_dtype;
use samemodel_tensor::model::{Dtype, Model, Tensor};

use super::values;
use samemodel_tensor::model::graph::{Graph, ValueInfo};

/// Shorter constants are more likely scalars, shapes or scales than weights.
const FEWEST_WEIGHTS: u64 = 8;

#[derive(Clone)]
pub struct Program {
    pub graph: Arc<Graph>,
    file: Bytes,
    side_files: Vec<Bytes>,
    /// The precision by whose steps its weights are moved, if they are.
    dither: Option<Dtype>,
}

fn is_half(dtype: &Dtype) -> bool {
    matches!(dtype, Dtype::F16 | Dtype::Bf16)
}

impl Program {
    /// `None` unless `files` are one ONNX file and then its side files.
    pub fn of(model: &Model, files: &[Bytes]) -> Option<Self> {
        let (graph, (file, side_files)) = model.graph.clone().zip(files.split_first())?;
        let is_alone = graph.parts.is_empty() && side_files.len() == graph.side_files.len();
        is_alone.then(|| Self { graph, file: file.clone(), side_files: side_files.to_vec(), dither: None })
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

    /// `tensor`, rounded if the graph takes that input in half precision.
    pub fn as_input(&self, name: &str, tensor: &Tensor) -> Tensor {
        let half = self.input(name).and_then(ValueInfo::declared_dtype).filter(is_half);
        half.and_then(|dtype| tensor.cast(dtype)).unwrap_or_else(|| tensor.clone())
    }

    /// The narrowest 16-bit float among the graph's inputs, constants and casts.
    pub fn half_precision(&self) -> Option<Dtype> {
        let graphs = self.graph.with_inner();
        let stored = graphs.iter().flat_map(|it| it.constants()).filter_map(|(_, value)| Some(value.tensor()?.dtype));
        let casts = graphs.iter().flat_map(|it| &it.nodes).filter(|node| node.is("Cast"));
        let cast = casts.filter_map(|node| onnx_dtype(node.integer("to")?.try_into().ok()?));
        let given = self.graph.inputs.iter().filter_map(ValueInfo::declared_dtype);
        stored.chain(cast).chain(given).filter(is_half).max_by_key(|&dtype| dtype == Dtype::Bf16)
    }

    /// The same graph, with about half of its weights moved by one step of `precision`.
    pub fn dithered(&self, precision: Dtype) -> Self {
        Self { dither: Some(precision), ..self.clone() }
    }

    /// The initializers that an engine must use in place of the file's.
    pub(super) fn replacements(&self) -> impl Iterator<Item = Result<(&str, Tensor)>> {
        let weights = || self.graph.initializers.iter().filter_map(|it| Some((&*it.name, it.value.tensor()?)));
        let is_stored_so = self.dither.is_some()
            && weights().any(|(_, it)| Some(it.dtype) == self.dither && it.elements() >= FEWEST_WEIGHTS);
        // The last bit of the precision, as a byte of an element and a mask.
        let (dtype, byte, mask) = match self.dither {
            Some(half) if is_stored_so => (Some(half), 0, 1),
            Some(Dtype::F16) => (Some(Dtype::F32), 1, 1 << 5),
            other => (other.map(|_| Dtype::F32), 2, 1),
        };
        let moved = weights()
            .filter(move |(_, it)| Some(it.dtype) == dtype && it.is_readable() && it.elements() >= FEWEST_WEIGHTS);
        moved.map(move |(name, tensor)| {
            let (mut bytes, mut coins) =
                (values::bytes(name, tensor)?, blake3::Hasher::new().update(name.as_bytes()).finalize_xof());
            for run in bytes.chunks_mut(512 * tensor.dtype.width()) {
                let mut tossed = [0; 512];
                coins.fill(&mut tossed);
                for (element, coin) in run.chunks_mut(tensor.dtype.width()).zip(tossed) {
                    element[byte] ^= coin & mask;
                }
            }
            Ok((name, values::tensor(tensor.dtype, tensor.shape(), bytes)?))
        })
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
