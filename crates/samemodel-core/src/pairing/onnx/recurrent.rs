//! Traces LSTM, GRU and RNN weights, which ONNX stacks by direction and stores in another gate order.

use foldhash::HashMap;
use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_tensor::model::graph::Attribute;

use super::directory::{join, split};
use super::tracer::Tracer;
use super::wiring::InitializerUse;
use crate::mapping::Op;
use crate::mapping::term::Term;
use crate::report::Step;

/// For each gate of the operator, its index in PyTorch's order.
fn gates(usage: &InitializerUse) -> Option<&'static [u64]> {
    match &*usage.node.op {
        "LSTM" => Some(&[0, 3, 1, 2]),
        "GRU" => Some(&[1, 0, 2]),
        "RNN" => Some(&[0]),
        _ => None,
    }
}

/// For the operator's inputs W, R and B, the parameters that each joins.
const PARAMETERS: [&[&str]; 3] = [&["weight_ih"], &["weight_hh"], &["bias_ih", "bias_hh"]];

impl Tracer<'_, '_> {
    pub fn follow_recurrent(&mut self) -> Result<()> {
        let slots = &self.matcher.slots[self.side.other()];
        let layer_of = |name| {
            let (module, key) = split(name);
            Some((module, key.strip_prefix("weight_ih_l")?.parse::<usize>().ok()?))
        };
        let layers = slots.iter().filter_map(|slot| layer_of(slot.name)).sorted().collect_vec();
        let mut calls: HashMap<&str, usize> = HashMap::default();
        for at in self.untraced() {
            let usage = self.usage(at);
            let Some(stored) = self.stored(usage).filter(|_| gates(usage).is_some() && usage.input == 1) else {
                continue;
            };
            let first = usage.module.as_ref().and_then(|module| self.directory.find(module, "weight_ih_l0").next());
            let mut layer = first.and_then(|first| {
                // A module's layers are its nodes in order, again for each call.
                let module = split(self.holder(first).name).0;
                let (count, earlier) =
                    (layers.iter().filter(|(it, _)| *it == module).count(), calls.entry(module).or_default());
                *earlier += 1;
                Some((module, (*earlier - 1).checked_rem(count)?))
            });
            let by_origin = self.origins(usage).first().and_then(|it| layer_of(self.holder(it.inputs[0]).name));
            layer = layer.or(by_origin);
            let is_named = layer.is_some();
            for &candidate in &layers {
                if let Some(made) = layer.is_none().then(|| self.repacked(usage, candidate)).flatten() {
                    layer = self.agrees(made.tensor, stored)?.then_some(candidate);
                }
            }
            let Some(layer) = layer else { continue };
            for at in (1..=3).filter_map(|input| self.wiring.beside(at, input)) {
                let Some(made) = self.repacked(self.usage(at), layer) else { continue };
                let (holder, node) = (made.inputs[0], usage.node);
                self.by_content.extend((!is_named && usage.input == self.usage(at).input).then_some((at, holder)));
                self.link_derived(at, made);
                if node.is("GRU") && !matches!(node.attribute("linear_before_reset"), Some(Attribute::Int(1))) {
                    let reason = format!("{node} lacks linear_before_reset = 1, so it is not PyTorch's GRU");
                    self.put(at, &[holder], Vec::new(), Err(reason));
                }
            }
        }
        Ok(())
    }

    fn repacked(&self, usage: &InitializerUse, (module, layer): (&str, usize)) -> Option<Term> {
        let (gates, mut directions) = (gates(usage)?, Vec::new());
        let count = *self.stored(usage)?.shape().first()?;
        for direction in ["", "_reverse"].into_iter().take(count as usize) {
            let mut parts = Vec::new();
            for parameter in PARAMETERS[usage.input - 1] {
                let held = self.term(*self.places.get(&*join(module, &format!("{parameter}_l{layer}{direction}")))?)?;
                let rows = held.shape().first().filter(|&rows| rows % gates.len() as u64 == 0)? / gates.len() as u64;
                parts.extend(gates.iter().filter_map(|gate| held.slice(0, gate * rows, rows)));
            }
            directions.push(Term::apply(&Op::Concatenate { axis: 0 }, &parts)?);
        }
        let stacked = Term::apply(&Op::Stack { axis: 0 }, &directions)?.named(Step::Permute);
        Some(if stacked.inputs.len() > 1 { stacked.named(Step::Concat) } else { stacked })
    }
}
