//! Support for the Python package's export of a live module and its verification.

use std::path::Path;

use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_tensor::model::{Region, Tensor};

use super::CompareOptions;
use super::comparer::Comparer;
use crate::judge;
use crate::package::{Package, Selection};
use crate::pairing::{self, Pair, Work};
use crate::report::{Finding, Gate, Report, Severity, Verdict};

/// The values that a file holds for one tensor of a module.
pub struct Weight {
    /// The module's name for it.
    pub name: String,
    tensor: Tensor,
}

impl Weight {
    /// The stored dtype, spelled as in reports.
    pub fn dtype(&self) -> &'static str {
        self.tensor.dtype.name()
    }

    /// The size of its elements.
    pub fn byte_len(&self) -> u64 {
        self.tensor.byte_len()
    }

    /// Fills `out`, which has [`Weight::byte_len`] bytes, row-major and little-endian.
    pub fn read(&self, out: &mut [u8]) -> std::result::Result<(), String> {
        self.tensor.read(&Region::whole(self.tensor.shape()), out).map_err(|fault| fault.message)
    }
}

fn open(location: &Path, role: &str, comparer: &Comparer, report: &mut Report) -> Result<Package> {
    let selection = Selection { variant: comparer.options.variant.as_deref(), ..Selection::default() };
    let package = super::open_with(&comparer.locator, &comparer.options.live, location, &selection, &comparer.meter)?;
    super::introduce(&package, role, location, report);
    Ok(package)
}

/// Pairs `file` with `module` as `compare` would. The report fails unless each tensor has a partner of its shape.
pub fn weights_for(file: &Path, module: &Path, options: &CompareOptions) -> (Report, Vec<Weight>) {
    let mut weights = Vec::new();
    let report = super::run("compare", Verdict::Sound, Gate::default(), |report| {
        let comparer = Comparer::new(options)?;
        let (file, module) = (open(file, "source", &comparer, report)?, open(module, "export", &comparer, report)?);
        let mut plan =
            pairing::plan([&file.model, &module.model], &comparer.policy([&file, &module]), &comparer.meter)?;
        plan.pairs.retain(|pair| match weight_of(pair) {
            Some(weight) => {
                weights.push(weight);
                false
            }
            None => true,
        });
        let mut judgement = judge::judge(&plan.pairs, &file.model, options.tolerance()?, &comparer.meter)?;
        report.entries.append(&mut judgement.entries);
        report.findings.extend(judgement.findings.into_iter().chain(plan.findings));
        Ok(())
    });
    (report, weights)
}

fn weight_of(pair: &Pair) -> Option<Weight> {
    let Work::Compare { expected, actual, .. } = &pair.work else { return None };
    let (tensor, name) = (expected.value().tensor()?, pair.export?.to_owned());
    tensor.lines_up_with(actual.tensor()?).then(|| Weight { name, tensor: tensor.clone() })
}

/// The names of the inputs that an ONNX model needs, and of its outputs.
pub fn graph_names(model: &Path, options: &CompareOptions) -> (Report, [Vec<String>; 2]) {
    let mut names = <[Vec<String>; 2]>::default();
    let report = super::run("parity", Verdict::Sound, Gate::default(), |report| {
        let package = open(model, "export", &Comparer::new(options)?, report)?;
        let refusal = || Fault::error(Code::Usage, format!("{} is not an ONNX model.", report.inputs[0].location));
        let graph = package.model.graph.ok_or_else(refusal)?;
        names[0].extend(graph.required_inputs().map(|input| input.name.clone()));
        names[1].extend(graph.outputs.iter().map(|output| output.name.clone()));
        Ok(())
    });
    (report, names)
}

/// Merges the reports of the export steps that ran. The checks ran in `staged`, but the report shows `destination`.
/// `loading` is the comparison of the weights file with the module.
pub fn join(loading: Option<&Report>, steps: &[&Report], [staged, destination]: [&str; 2]) -> Report {
    let moved = |text: &mut String| *text = text.replace(staged, destination);
    let all = || loading.iter().chain(steps);
    // A pattern is passed to every comparison, but may be meant for only one of them.
    let stands = |finding: &&Finding| {
        finding.code != Code::UnusedPattern || all().all(|it| it.command != "compare" || it.findings.contains(finding))
    };
    super::run("export_onnx", Verdict::Identical, Gate::default(), |report| {
        report.findings.extend(loading.map(|Report { counts, inputs, verdict, .. }| {
            let (tensors, file) = (names::counted(counts.compared, "tensor"), &inputs[0].location);
            Finding::note(
                Code::Loaded,
                format!("Loaded {tensors} from {file}, and compared the module with it: {verdict}."),
            )
        }));
        for finding in all().flat_map(|step| &step.findings).filter(stands) {
            if !report.findings.contains(finding) {
                report.findings.push(finding.clone());
            }
        }
        for step in steps {
            if step.command != "parity" {
                report.inputs.clone_from(&step.inputs);
            }
            report.entries.extend_from_slice(&step.entries);
            report.engine.clone_from(&step.engine);
            report.scope.absorb(&step.scope);
        }
        // Drop the note that recommends `parity`, since this report includes its results.
        report.findings.retain(|finding| finding.code != Code::Graph || finding.severity != Severity::Note);
        report.findings.iter_mut().for_each(|finding| moved(&mut finding.message));
        for input in &mut report.inputs {
            input.files.iter_mut().chain([&mut input.location]).for_each(moved);
        }
        Ok(())
    })
}
