//! Whole pickled modules, named as `state_dict()` would name them.

use samemodel_base::fault::Result;

use super::flatten::Walker;
use crate::pickle::{Instance, Object};

const TABLES: [&str; 3] = ["_parameters", "_buffers", "_modules"];

/// TorchScript numbers its classes anew in each export, and a wrapper's class says nothing of the model.
pub fn is_telling(class: &str) -> bool {
    !class.starts_with("__torch__") && !class.ends_with("DataParallel") && !class.ends_with(".OptimizedModule")
}

/// What every module has, and what changes with PyTorch's version.
fn is_bookkeeping(attribute: &str) -> bool {
    let is_private = attribute.starts_with('_');
    TABLES.contains(&attribute)
        || ["training", "_non_persistent_buffers_set", "_flat_weights", "_flat_weight_refs"].contains(&attribute)
        || is_private && attribute.contains("hook")
}

impl Walker<'_> {
    /// Walks `instance` if it is an `nn.Module` or a TorchScript module, and says whether it was.
    pub(super) fn visit_module(&mut self, class: &str, instance: &Instance) -> Result<bool> {
        let Some(attributes) = instance.state.map(|state| self.mapping(state)).transpose()?.flatten() else {
            return Ok(false);
        };
        if TABLES.iter().all(|table| self.heap.field(&attributes, table).is_some()) {
            self.holds_modules = true;
            self.visit_eager_module(&attributes)?;
        } else if class.starts_with("__torch__") {
            self.visit_script_module(&attributes)?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn visit_eager_module(&mut self, attributes: &[[Object; 2]]) -> Result<()> {
        let heap = self.heap;
        let transient = heap.field(attributes, "_non_persistent_buffers_set").and_then(|names| heap.set(names));
        let transient: foldhash::HashSet<_> =
            transient.unwrap_or_default().iter().map(|&name| self.key(name, 0)).collect::<Result<_>>()?;
        for table in TABLES {
            let members = heap.field(attributes, table).map(|members| self.mapping(members)).transpose()?.flatten();
            for [name, member] in members.unwrap_or_default().into_iter().filter(|[_, member]| *member != Object::None)
            {
                match self.key(name, 0)? {
                    name if table == "_modules" => self.submodule(&name, member)?,
                    name if transient.contains(&name) => self.incidental_child(name, member)?,
                    name => self.child(name, member)?,
                }
            }
        }
        for &[name, value] in attributes {
            match heap.text(name).filter(|name| !is_bookkeeping(name)) {
                // A quantised layer keeps its weights here.
                Some(name @ "_packed_params") => self.child(name, value)?,
                Some(name) => self.incidental_child(name, value)?,
                None => {}
            }
        }
        Ok(())
    }

    fn visit_script_module(&mut self, attributes: &[[Object; 2]]) -> Result<()> {
        for &[name, value] in attributes {
            let name = self.key(name, 0)?;
            match self.heap.call(value) {
                Some((class, _)) if class.starts_with("__torch__") => self.submodule(&name, value)?,
                Some((function, _)) if function.starts_with("torch._utils.") => self.child(name, value)?,
                _ if is_bookkeeping(&name) => {}
                _ => self.incidental_child(name, value)?,
            }
        }
        Ok(())
    }

    fn submodule(&mut self, name: &str, module: Object) -> Result<()> {
        self.under(name, |walker| {
            walker.place.continues_key = true;
            walker.visit(module)
        })
    }
}
