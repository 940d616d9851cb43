//! The values of one seeded input, chosen by its dtype, its name and what the graph does with it.

use foldhash::HashSet;
use half::{bf16, f16};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use samemodel_tensor::model::graph::Graph;
use samemodel_tensor::model::{Class, Dtype, Tensor, checked_product};

use crate::runners::values;

/// Integers stay below this when nothing is known of their use. It suits the narrowest dtype.
const USUAL_BOUND: u64 = 100;
const KEEP_VALUES: [&str; 7] = ["Reshape", "Cast", "Identity", "Squeeze", "Unsqueeze", "Flatten", "Transpose"];

pub struct Request<'a> {
    pub name: &'a str,
    pub shape: &'a [u64],
    pub dtypes: [Option<Dtype>; 2],
    pub table_rows: Option<u64>,
    pub length: u64,
    pub is_mild: bool,
    pub round: u64,
    pub seed: u64,
}

/// The rows of the smallest table in which the graph looks this input up.
pub fn table_rows(graph: &Graph, input: &str) -> Option<u64> {
    let (mut ids, mut rows) = (HashSet::from_iter([input]), Vec::new());
    for node in &graph.nodes {
        match &node.inputs[..] {
            [table, indices] if node.is("Gather") && ids.contains(&**indices) => {
                let table = graph.constants().find(|(name, _)| name == table).and_then(|(_, value)| value.tensor());
                rows.extend(table.and_then(|table| table.shape().first().copied()));
            }
            [data, ..] if KEEP_VALUES.contains(&&*node.op) && ids.contains(&**data) => {
                ids.extend(node.outputs.iter().map(String::as_str));
            }
            _ => {}
        }
    }
    rows.into_iter().filter(|&rows| rows > 0).min()
}

/// SplitMix64, written out so that no dependency's update can change the inputs.
struct Random(u64);

impl Random {
    /// From 0 up to but not including 1.
    fn uniform(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Bell-shaped with variance 1, from arithmetic that is exact everywhere.
    fn bell(&mut self) -> f64 {
        (self.uniform() + self.uniform() + self.uniform() - 1.5) * 2.0
    }
}

impl Request<'_> {
    pub fn tensors(&self) -> Result<[Tensor; 2]> {
        let refusal =
            || Fault::error(Code::NoInputs, format!("No values can be made up for {}. Pass --inputs.", self.name));
        let [Some(one), Some(other)] = self.dtypes else { return Err(refusal()) };
        let count = checked_product(self.shape).unwrap_or(u64::MAX);
        limits::INPUT_BYTES.check(self.name, count.saturating_mul(8))?;
        let mut numbers = self.numbers([one, other], count);
        if one != other && one.float().is_some() && other.float().is_some() {
            // A grid that every float dtype holds exactly.
            numbers.iter_mut().for_each(|number| *number = (*number * 64.0).ceil() / 64.0);
        }
        let tensor = |dtype| values::tensor(dtype, self.shape, encode(&numbers, dtype).ok_or_else(refusal)?);
        Ok([tensor(one)?, tensor(other)?])
    }

    fn numbers(&self, dtypes: [Dtype; 2], count: u64) -> Vec<f64> {
        let (name, mut random) = (self.name.to_lowercase(), Random(self.seed));
        let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
        let is_float = dtypes.iter().all(|dtype| dtype.float().is_some());
        let width = self.shape.last().copied().unwrap_or(1);
        let bound = match self.table_rows {
            _ if dtypes.contains(&Dtype::Bool) => 2,
            Some(rows) if self.is_mild => rows.min(2),
            Some(rows) if dtypes.iter().all(|dtype| dtype.width() >= 4) => rows,
            _ if has(&["type", "segment"]) => 2 - u64::from(self.is_mild),
            _ if self.is_mild => 2,
            _ if dtypes == [Dtype::U8; 2] => 256,
            _ => USUAL_BOUND,
        };
        // Later rounds pad more and start later, so that a batch of one shows an input that is ignored.
        let shift = if self.is_mild { 0 } else { self.round };
        let number = |at: u64| match (at / width, at % width) {
            // Each row has more padding than the last, and none is all padding.
            (row, column) if has(&["mask"]) => f64::from(column == 0 || column + (row + shift) % width < width),
            _ if is_float && self.is_mild => 1.0 - random.uniform(),
            _ if is_float => random.bell(),
            (_, column) if has(&["position"]) => (column + shift) as f64,
            _ if has(&["len"]) => self.length.saturating_sub(if self.is_mild { 0 } else { at }).max(1) as f64,
            // The last row of a table is the first to be lost.
            (0, 0) if count > 1 => (bound - 1) as f64,
            _ => (random.uniform() * bound as f64).floor(),
        };
        (0..count).map(number).collect()
    }
}

fn encode(numbers: &[f64], dtype: Dtype) -> Option<Vec<u8>> {
    Some(match (dtype, dtype.class()) {
        (Dtype::F64, _) => values::encode(numbers, f64::to_le_bytes),
        (Dtype::F32, _) => values::encode(numbers, |it| (it as f32).to_le_bytes()),
        (Dtype::F16, _) => values::encode(numbers, |it| f16::from_f64(it).to_le_bytes()),
        (Dtype::Bf16, _) => values::encode(numbers, |it| bf16::from_f64(it).to_le_bytes()),
        (_, Class::Bool | Class::Signed | Class::Unsigned) => {
            numbers.iter().flat_map(|&it| (it as u64).to_le_bytes().into_iter().take(dtype.width())).collect()
        }
        _ => return None,
    })
}
