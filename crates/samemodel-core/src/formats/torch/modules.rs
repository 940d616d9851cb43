//! Whole pickled modules, named as `state_dict()` would name them.

use super::flatten::Walker;
use crate::fault::Result;
use crate::formats::pickle::{Instance, Object};

impl Walker<'_> {
    /// Walks `instance` if it is an `nn.Module` or a TorchScript module, and says whether it was.
    pub(super) fn visit_module(&mut self, class: &str, instance: &Instance) -> Result<bool> {
        let Some(attributes) = instance.state.map(|state| self.mapping(state)).transpose()?.flatten() else {
            return Ok(false);
        };
        let has = |name| self.heap.field(&attributes, name).is_some();
        if has("_parameters") && has("_buffers") && has("_modules") {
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
        for table in ["_parameters", "_buffers", "_modules"] {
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
            // Private attributes are hooks and caches, which change with PyTorch's version.
            if let Some(name) = heap.text(name).filter(|name| !name.starts_with('_') && *name != "training") {
                self.incidental_child(name, value)?;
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
                _ if name == "training" || name == "_is_full_backward_hook" => {}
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
