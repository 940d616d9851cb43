//! Proves what can be proved of an architecture that is not known: which of its tensors hold the other side's values.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names;
use samemodel_tensor::measure::{Claim, Meter, Tolerance};
use samemodel_tensor::model::{Dtype, Metadata, Tensor};

use crate::pairing::matcher::{Link, Matcher};
use crate::pairing::slot::{Expected, Side};
use crate::report::{Finding, Step};

/// How many leading elements find the candidates.
const SAMPLE: u64 = 256;

/// Links those tensors, and sets the rest aside, since nothing says that they ought to be equal.
pub fn link(metadata: &Metadata, model_type: Option<&str>, matcher: &mut Matcher, meter: &Meter) -> Result<()> {
    let open = Side::BOTH.map(|side| {
        let tensors = matcher.free(side).filter_map(|(at, slot)| Some((at, slot.item.tensor()?)));
        tensors.filter(|(_, tensor)| tensor.is_readable() && tensor.dtype.float().is_some()).collect_vec()
    });
    let sample = |(_, it): &(usize, &Tensor)| (it.flattened().slice(0, 0, it.elements().min(SAMPLE)), Dtype::F32);
    let mut hashes = meter.unordered_hashes(&open.iter().flatten().map(sample).collect_vec())?.into_iter();
    let mut sources: HashMap<_, Vec<_>> = HashMap::default();
    for (&(at, tensor), hash) in open[Side::Source].iter().zip(hashes.by_ref()) {
        sources.entry((tensor.shape(), hash)).or_default().push((at, tensor));
    }
    let candidates = open[Side::Export].iter().zip(hashes);
    let pairs = candidates.filter_map(|(&to, hash)| Some([sources.get_mut(&(to.1.shape(), hash))?.pop()?, to]));
    let claim = |[from, to]: [(usize, &Tensor); 2]| {
        ([from.0, to.0], Claim::agrees(from.1.clone(), to.1.clone(), Tolerance::default()))
    };
    let (pairs, claims): (Vec<_>, Vec<_>) = pairs.map(claim).unzip();
    for ([source, export], _) in pairs.into_iter().zip(meter.prove(&claims)?).filter(|(_, holds)| *holds) {
        let expected = Ok(Expected::AsStored(matcher.slots[Side::Source][source].item));
        matcher.add(Link { sources: [source][..].into(), export, via: vec![Step::Rename], expected });
    }

    let rest = matcher.unlinked(Side::Export).map(|(_, slot)| slot.name).collect_vec();
    let but = if rest.is_empty() { String::new() } else { format!(", but not {}", names::summary(&rest)) };
    let of_type = model_type.map_or(String::new(), |name| format!(" for the model_type `{name}`"));
    let message = format!(
        "The architecture of {}, `{}`, is not known{of_type}, so neither are the names, layouts and settings that \
         llama.cpp wants. {} of the export's {} tensors were paired with the source's and compared{but}. To settle \
         it, run both with `samemodel parity`.",
        metadata.file,
        metadata.architecture().unwrap_or_default(),
        matcher.slots[Side::Export].len() - rest.len(),
        matcher.slots[Side::Export].len(),
    );
    matcher.findings.push(Finding::error(Code::UnknownArchitecture, message));
    for side in Side::BOTH {
        for at in matcher.unlinked(side).map(|(at, _)| at).collect_vec() {
            matcher.slots[side][at].ignored = true;
        }
    }
    Ok(())
}
