//! Decides whether a weight must be stored transposed, given how the graph multiplies by it.

use foldhash::HashMap;
use samemodel_base::fault::Result;
use samemodel_tensor::model::{Dims, Tensor, squeezed};

use super::directory::{ancestors, join, split};
use super::tracer::Tracer;
use super::wiring::InitializerUse;
use crate::mapping::term::Term;
use crate::pairing::slot::Slot;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    Kept,
    Transposed,
}

impl Layout {
    /// `term` in this layout, with the axes of length one that `shape` has, even if it is cut from that.
    pub fn apply(self, term: &Term, shape: &[u64]) -> Option<Term> {
        let term = if self == Self::Transposed { term.transposed()? } else { term.clone() };
        let mut lengths = squeezed(term.shape()).into_iter();
        let like: Dims =
            shape.iter().map(|&length| if length == 1 { 1 } else { lengths.next().unwrap_or(1) }).collect();
        Some(term.reshaped(&like).unwrap_or(term))
    }
}

/// The orientation of a checkpoint's square matrices, inferred from its non-square ones. Linear stores outputs first,
/// GPT-2's Conv1D inputs first.
#[derive(Default)]
pub struct Conventions {
    /// For a module with a non-square weight and a bias, and two of its ancestors: whether outputs come first, if they
    /// agree.
    outputs_first: HashMap<String, Option<bool>>,
}

impl Conventions {
    pub fn of(slots: &[Slot]) -> Self {
        let shapes: HashMap<_, _> = slots.iter().filter_map(|it| Some((it.name, it.item.tensor()?.shape()))).collect();
        let mut conventions = Self::default();
        for (name, shape) in &shapes {
            if let ((module, "weight"), [rows, columns]) = (split(name), shape)
                && let Some([outputs]) = shapes.get(&*join(module, "bias"))
                && (outputs == rows) != (outputs == columns)
            {
                for path in ancestors(module).take(3) {
                    let known = conventions.outputs_first.entry(path.to_owned()).or_insert(Some(outputs == rows));
                    *known = known.filter(|known| *known == (outputs == rows));
                }
            }
        }
        conventions
    }

    fn has_outputs_first(&self, module: &str, is_square: bool) -> Option<bool> {
        let mut known =
            ancestors(module).take(if is_square { 3 } else { 1 }).filter_map(|it| self.outputs_first.get(it));
        known.next().copied().unwrap_or(is_square.then_some(true))
    }
}

impl Tracer<'_, '_> {
    /// Whether the constant of `usage` has the shape of `holder`, transposed or not.
    pub fn fits(&self, usage: &InitializerUse, holder: usize) -> bool {
        self.stored(usage).zip(self.held(holder)).is_some_and(|(stored, held)| {
            squeezed(stored.shape()) == squeezed(held.shape())
                || held.shape().len() == 2 && stored.shape().iter().eq(held.shape().iter().rev())
        })
    }

    /// How `holder` must be stored for `usage` to compute what the model does. Values decide only if nothing else can.
    pub fn layout(&self, usage: &InitializerUse, holder: usize) -> Result<Layout> {
        let matrices = self.stored(usage).zip(self.held(holder)).filter(|(_, held)| held.shape().len() == 2);
        let Some((stored, held)) = matrices.filter(|(stored, _)| stored.shape().len() == 2) else {
            return Ok(Layout::Kept);
        };
        let when = |is_transposed| if is_transposed { Layout::Transposed } else { Layout::Kept };
        let reads = usage.reads_outputs_first();
        if let Some((reads, holds)) = reads.zip(self.holds_outputs_first(usage, holder, held)) {
            return Ok(when(reads != holds));
        }
        let keeps_its_name = self.same_name_slot(usage) == Some(holder);
        Ok(when(if held.shape()[0] == held.shape()[1] {
            !keeps_its_name
                && !self.agrees_as(holder, Layout::Kept, stored)?
                && self.agrees_as(holder, Layout::Transposed, stored)?
        } else {
            let may_turn = !keeps_its_name || reads == Some(false) && self.holder(holder).name.ends_with("weight");
            may_turn && stored.shape().iter().eq(held.shape().iter().rev())
        }))
    }

    /// Whether only its values show that the square `holder` belongs in `layout`.
    pub fn is_layout_open(&self, usage: &InitializerUse, holder: usize, layout: Layout) -> bool {
        let square =
            self.held(holder).filter(|held| matches!(held.shape(), [rows @ (2..), columns] if rows == columns));
        square.is_some_and(|held| {
            self.same_name_slot(usage) != Some(holder)
                && match usage.reads_outputs_first() {
                    Some(_) => self.holds_outputs_first(usage, holder, held).is_none(),
                    None => layout == Layout::Transposed,
                }
        })
    }

    fn holds_outputs_first(&self, usage: &InitializerUse, holder: usize, held: &Tensor) -> Option<bool> {
        if let Some(wiring) = self.other_wiring {
            return wiring.uses_of(holder).find_map(InitializerUse::reads_outputs_first);
        }
        let name = self.holder(holder).name;
        // Code outside a layer may reuse that layer's weight, transposed or not.
        let is_borrowed = self.is_spoken_for(holder)
            && !self.linked.contains_key(&(usage.constant, holder))
            && !self.conventional(usage).contains(&holder);
        let (is_weight, is_square) = (name.ends_with("weight"), held.shape()[0] == held.shape()[1]);
        match usage.made_from() {
            _ if is_borrowed => None,
            _ if is_weight && self.operators(usage).turns() => usage.reads_outputs_first().map(|it| !it),
            Some((_, "aten.linear.default")) if is_weight || is_square => Some(true),
            _ if !is_weight => None,
            Some(("transformers.pytorch_utils.Conv1D", _)) => Some(false),
            Some((_, op)) if op.contains("mm.") || op.contains("matmul") => None,
            _ => self.conventions.has_outputs_first(split(name).0, is_square),
        }
    }
}
