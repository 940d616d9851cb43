//! Reads test cases from a file of recorded inputs and outputs, and validates them against the graph.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_base::progress::Progress;
use samemodel_tensor::measure::{Claim, Meter};
use samemodel_tensor::model::graph::Dim;
use samemodel_tensor::model::{Item, Tensor};

use super::{ParityOptions, outputs};
use crate::package::Package;
use crate::report::Finding;
use crate::runners::{Feed, Program, values};

const LAYOUT: &str = "Name its tensors input.NAME and output.NAME, or CASE.input.NAME and CASE.output.NAME";

pub struct Case {
    pub name: String,
    pub inputs: Feed,
    pub outputs: Vec<(String, Tensor)>,
}

/// The parsed name of a recorded tensor.
struct Place<'a> {
    case: &'a str,
    is_input: bool,
    name: &'a str,
}

impl<'a> Place<'a> {
    /// Case and value names may themselves contain `input`, so prefer the parse that matches a name in the graph.
    fn of(key: &'a str, program: &Program, allows_bare: bool) -> Option<Self> {
        let starts = std::iter::once(0).chain(key.match_indices('.').map(|(at, _)| at + 1));
        let marked = starts.filter_map(|start| {
            let (marker, name) = key[start..].split_once('.')?;
            let case = &key[..start.saturating_sub(1)];
            ["input", "output"].contains(&marker).then_some(Self { case, is_input: marker == "input", name })
        });
        let bare = allows_bare.then_some(Self { case: "", is_input: true, name: key });
        marked.chain(bare).find_or_first(|place| {
            if place.is_input { program.input(place.name).is_some() } else { program.output(place.name).is_some() }
        })
    }
}

/// Without `needs_outputs`, inputs may also be stored under their bare names.
pub fn read(package: &Package, program: &Program, needs_outputs: bool) -> Result<Vec<Case>> {
    let file = package.files.first().map_or("The recording", |file| file.name());
    let mut placed: Vec<(Place, &Item)> = Vec::new();
    for item in &package.model.items {
        match Place::of(&item.name, program, !needs_outputs && item.tensor().is_some()) {
            Some(place) => placed.push((place, item)),
            None if item.tensor().is_none() => {}
            None => {
                return Err(program.misfit(format_args!("{file} is no recording: it holds {}. {LAYOUT}", item.name)));
            }
        }
    }
    let mut cases = Vec::new();
    for members in names::group_by(placed, |(place, _)| place.case) {
        let mut case = Case { name: members[0].0.case.to_owned(), inputs: Vec::new(), outputs: Vec::new() };
        for (place, item) in members {
            let Some(tensor) = item.tensor() else {
                return Err(program.misfit(format_args!("{} in {file} is not a tensor", item.name)));
            };
            if !place.is_input {
                // Copy, so that two outputs that share a storage are not treated as tied.
                let copy = values::tensor(tensor.dtype, tensor.shape(), values::bytes(&item.name, tensor)?)?;
                case.outputs.push((place.name.to_owned(), copy));
            } else if program.input(place.name).is_some_and(|input| input.admits(&program.as_input(place.name, tensor)))
            {
                case.inputs.push((place.name.to_owned(), tensor.clone()));
            } else {
                let (name, dtype, shape) = (&item.name, tensor.dtype, tensor.shape());
                return Err(program.misfit(format_args!("{name} in {file}, {dtype} {shape:?}, fits no input")));
            }
        }
        require_whole(&case, file, program, needs_outputs)?;
        cases.push(case);
    }
    if cases.is_empty() {
        return Err(program.misfit(format_args!("{file} holds no tensor")));
    }
    if needs_outputs {
        require_steady(&cases, file)?;
    }
    Ok(cases)
}

/// A reference that answers one input in two ways proves nothing of any export.
fn require_steady(cases: &[Case], file: &str) -> Result<()> {
    let meter = Meter::new(Progress::default());
    let mut first_with: HashMap<_, &Case> = HashMap::default();
    for case in cases {
        let inputs = case.inputs.iter().sorted_by_key(|(name, _)| name).collect_vec();
        let hashes = meter.hashes(&inputs.iter().map(|(_, tensor)| tensor).collect_vec())?;
        let key = inputs.into_iter().map(|(name, tensor)| (name, tensor.shape())).zip(hashes).collect_vec();
        let first = *first_with.entry(key).or_insert(case);
        let both = first
            .outputs
            .iter()
            .cartesian_product(&case.outputs)
            .filter(|(a, b)| a.0 == b.0 && first.name != case.name);
        for ((name, earlier), (_, later)) in both {
            let tolerance = outputs::tolerance(&ParityOptions::default(), [earlier.dtype, later.dtype]);
            if meter.prove(&[Claim::agrees(earlier.clone(), later.clone(), tolerance)])? == [false] {
                let message = format!(
                    "Cases {} and {} of {file} have the same inputs, but another {name}. Record the model in eval \
                     mode: in training mode, dropout and BatchNorm change its answers.",
                    first.name, case.name
                );
                return Err(Fault::error(Code::Unsteady, message));
            }
        }
    }
    Ok(())
}

fn require_whole(case: &Case, file: &str, program: &Program, needs_outputs: bool) -> Result<()> {
    let subject = if case.name.is_empty() { file.to_owned() } else { format!("Case {} of {file}", case.name) };
    let is_given = |wanted: &str| case.inputs.iter().any(|(name, _)| name == wanted);
    if let Some(input) = program.graph.required_inputs().find(|input| !is_given(&input.name)) {
        return Err(program.misfit(format_args!("{subject} lacks input.{}", input.name)));
    }
    if needs_outputs && case.outputs.iter().all(|(name, _)| program.output(name).is_none()) {
        return Err(program.misfit(format_args!("{subject} holds no output of the model. {LAYOUT}")));
    }
    Ok(())
}

/// Cases that all have one size cannot reveal a hard-coded dimension.
pub fn note_on_sizes(cases: &[Case], program: &Program) -> Option<Finding> {
    let mut unvaried = Vec::new();
    for input in program.graph.required_inputs() {
        let given = || cases.iter().flat_map(|case| &case.inputs).filter(|(name, _)| *name == input.name);
        let dims = input.declared_shape().unwrap_or_default().iter().enumerate();
        let dynamic = dims.filter(|(_, dim)| !matches!(dim, Dim::Fixed(_))).map(|(at, _)| at);
        let axes = dynamic.filter(|&at| given().map(|(_, tensor)| tensor.shape()[at]).all_equal());
        unvaried.extend(axes.map(|at| format!("axis {at} of {}", input.name)));
    }
    let message = format!(
        "The recording has only one size of {}. Add a case of another size to show that none is baked in.",
        names::first_few(&unvaried)
    );
    (!unvaried.is_empty()).then(|| Finding::note(Code::OneSize, message))
}
