//! Which way round a weight must be stored, given how the graph multiplies by it.

use foldhash::HashMap;

use super::directory::{ancestors, join, split};
use super::tracer::Tracer;
use super::wiring::Site;
use crate::fault::Result;
use crate::model::{Dims, Tensor, squeezed};
use crate::pairing::slot::Slot;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    Kept,
    Transposed,
}

impl Layout {
    /// `tensor` in this layout, with the axes of length one that `shape` has, even if it is cut from that.
    pub fn apply(self, tensor: &Tensor, shape: &[u64]) -> Tensor {
        let tensor = if self == Self::Transposed { tensor.transposed() } else { tensor.clone() };
        let mut lengths = squeezed(tensor.shape()).into_iter();
        let like: Dims =
            shape.iter().map(|&length| if length == 1 { 1 } else { lengths.next().unwrap_or(1) }).collect();
        tensor.with_unit_axes(&like).unwrap_or(tensor)
    }
}

/// What a checkpoint's oblong matrices say of its square ones. Linear stores outputs first, GPT-2's Conv1D inputs first.
#[derive(Default)]
pub struct Conventions {
    /// For a module with an oblong weight and a bias, and the two around it: whether outputs come first, if they agree.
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
    /// Whether the constant of `site` has the shape of `holder`, either way round.
    pub fn fits(&self, site: &Site, holder: usize) -> bool {
        self.stored(site).zip(self.held(holder)).is_some_and(|(stored, held)| {
            squeezed(stored.shape()) == squeezed(held.shape())
                || held.shape().len() == 2 && stored.shape().iter().eq(held.shape().iter().rev())
        })
    }

    /// How `holder` must be stored for `site` to compute what the model does. Values decide only if nothing else can.
    pub fn layout(&self, site: &Site, holder: usize) -> Result<Layout> {
        let matrices = self.stored(site).zip(self.held(holder)).filter(|(_, held)| held.shape().len() == 2);
        let Some((stored, held)) = matrices.filter(|(stored, _)| stored.shape().len() == 2) else {
            return Ok(Layout::Kept);
        };
        let when = |is_transposed| if is_transposed { Layout::Transposed } else { Layout::Kept };
        let reads = site.reads_outputs_first();
        if let Some((reads, holds)) = reads.zip(self.holds_outputs_first(site, holder, held)) {
            return Ok(when(reads != holds));
        }
        let keeps_its_name = self.namesake(site) == Some(holder);
        Ok(when(if held.shape()[0] == held.shape()[1] {
            !keeps_its_name && !self.agrees(held.clone(), stored)? && self.agrees(held.transposed(), stored)?
        } else {
            let may_turn = !keeps_its_name || reads == Some(false) && self.holder(holder).name.ends_with("weight");
            may_turn && stored.shape().iter().eq(held.shape().iter().rev())
        }))
    }

    /// Whether nothing but its values says that the square `holder` belongs in `layout`.
    pub fn is_layout_open(&self, site: &Site, holder: usize, layout: Layout) -> bool {
        let square =
            self.held(holder).filter(|held| matches!(held.shape(), [rows @ (2..), columns] if rows == columns));
        square.is_some_and(|held| {
            self.namesake(site) != Some(holder)
                && match site.reads_outputs_first() {
                    Some(_) => self.holds_outputs_first(site, holder, held).is_none(),
                    None => layout == Layout::Transposed,
                }
        })
    }

    fn holds_outputs_first(&self, site: &Site, holder: usize, held: &Tensor) -> Option<bool> {
        if let Some(wiring) = self.other_wiring {
            return wiring.sites_of(holder).find_map(Site::reads_outputs_first);
        }
        let name = self.holder(holder).name;
        // Code outside a layer may use that layer's weight a second time, either way round.
        let is_borrowed = self.is_spoken_for(holder)
            && !self.linked.contains_key(&(site.constant, holder))
            && !self.conventional(site).contains(&holder);
        let (is_weight, is_square) = (name.ends_with("weight"), held.shape()[0] == held.shape()[1]);
        match site.made_from() {
            _ if is_borrowed => None,
            Some((_, "aten.linear.default")) if is_weight || is_square => Some(true),
            _ if !is_weight => None,
            Some(("transformers.pytorch_utils.Conv1D", _)) => Some(false),
            Some((_, op)) if op.contains("mm.") || op.contains("matmul") => None,
            _ => self.conventions.has_outputs_first(split(name).0, is_square),
        }
    }
}
